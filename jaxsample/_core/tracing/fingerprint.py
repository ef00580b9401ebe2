"""A hashable value that two traced programs share only if they compute the same thing."""

import hashlib
import re
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxsample._core.arguments import is_key

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_IN_JAX = re.compile(r"\bjax/_src/(lax|nn|numpy|ops|scipy)/")
MATRIX_WORK = ("cholesky", "conv_general_dilated", "eigh", "lu", "qr", "svd")


class Opaque:
    """Compares by identity, and keeps its value alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self.value is other.value


def fingerprint(value: Any) -> Hashable:
    """Describe a jaxpr, or anything in one. What is not understood compares by identity."""
    if isinstance(value, ClosedJaxpr):
        return _program(value.jaxpr), fingerprint(value.consts)
    if isinstance(value, Jaxpr):
        return _program(value)
    if isinstance(value, tuple | list):
        return tuple(map(fingerprint, value))
    if isinstance(value, jax.core.Tracer):
        return Opaque(value)
    if isinstance(value, jax.Array) and is_key(value):
        return value.dtype, fingerprint(jax.random.key_data(value))
    if isinstance(value, float | np.generic) or (
        hasattr(value, "__array__") and not isinstance(value, type)
    ):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    return as_hashable(value)


def as_hashable(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return Opaque(value)
    return value


def has_custom_derivatives(jaxpr: Jaxpr) -> bool:
    """Whether the program holds derivative rules that its fingerprint leaves out."""
    return any(
        equation.primitive.name in _CUSTOM_DERIVATIVES and _rule_of_jax(equation) is None
        for equation in equations_of(jaxpr)
    )


def _rule_of_jax(equation: JaxprEqn) -> str | None:
    """Where its derivative rule is written, if that is one of JAX's own, which capture nothing."""
    about = getattr(equation.params.get("jvp_jaxpr_fun"), "debug_info", None)
    source = getattr(about, "func_src_info", "")
    return source if _IN_JAX.search(source) else None


def has_custom_vjp_closure(jaxpr: Jaxpr) -> bool:
    """Whether a function with a `custom_vjp` reads arrays that are not its arguments."""
    return any(
        equation.primitive.name == "custom_vjp_call" and equation.params["num_consts"]
        for equation in equations_of(jaxpr)
    )


def has_matrix_work(jaxpr: Jaxpr) -> bool:
    """Whether it factorises a matrix, or multiplies two into a third, as a network does."""

    def is_product(equation: JaxprEqn) -> bool:
        return len(getattr(equation.outvars[0].aval, "shape", ())) > 1

    return any(
        is_product(equation)
        if equation.primitive.name == "dot_general"
        else equation.primitive.name in MATRIX_WORK
        for equation in equations_of(jaxpr)
    )


def literals_of(jaxpr: Jaxpr) -> list[float]:
    """The different numbers that are written into the program, in order."""
    return literals_in(equations_of(jaxpr))


def literals_in(equations: Iterator[JaxprEqn]) -> list[float]:
    atoms = (atom for equation in equations for atom in equation.invars)
    values = [np.asarray(atom.val) for atom in atoms if isinstance(atom, Literal)]
    return np.unique([float(x) for x in values if not x.ndim and x.dtype.kind in "fiu"]).tolist()


def operations_of(jaxpr: Jaxpr) -> list[str]:
    return [equation.primitive.name for equation in equations_of(jaxpr)]


def equations_of(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_of(inner)


def bind_equation(equation: JaxprEqn, *arrays: Any) -> list[Any]:
    """Its outputs for these inputs."""
    primitive = equation.primitive
    outputs = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def _program(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return var.aval, fingerprint(var.val)
        return var.aval, numbers.setdefault(var, len(numbers))

    def equation(eqn: JaxprEqn) -> Hashable:
        params = eqn.params
        if eqn.primitive.name in _CUSTOM_DERIVATIVES:
            # The rules are closures, new at each trace.
            params = {k: v for k, v in params.items() if isinstance(v, Jaxpr | ClosedJaxpr)}
            params["rule"] = _rule_of_jax(eqn)
        settings = tuple((name, fingerprint(params[name])) for name in sorted(params))
        return eqn.primitive, settings, tuple(map(atom, (*eqn.invars, *eqn.outvars)))

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))
