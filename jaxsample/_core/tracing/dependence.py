"""Which elements of a function's output can depend on its arguments, read from its program."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Array, PyTree

from jaxsample._core.tracing.fingerprint import bind_equation
from jaxsample._core.tracing.functions import TracedFunction

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_REARRANGING = {
    "broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "split", "squeeze", "stack",
    "transpose", "unstack",
}  # fmt: skip
_ELEMENTWISE = {
    "abs", "add", "convert_element_type", "copy", "cos", "div", "exp", "integer_pow", "log", "max",
    "min", "mul", "neg", "pow", "select_n", "sin", "sqrt", "square", "sub",
}  # fmt: skip


class _Varying(NamedTuple):
    """Stands for a value that depends on the arguments. With no mask, all of it may."""

    mask: Array | None = None


def may_vary(*functions: TracedFunction) -> PyTree:
    """Masks like the output of the functions, each applied to the output of the one before.

    A false element is certainly constant. What is not understood is taken to vary.
    """
    first = functions[0]
    values: list[Any] = [_Varying()] * (len(first.program.jaxpr.invars) - len(first.captured))
    for function in functions:
        values = _run(function.program.jaxpr, [*jax.lax.stop_gradient(function.captured), *values])
    shapes, structure = jax.tree.flatten(functions[-1].output)
    return jax.tree.unflatten(structure, map(_mask_of, values, shapes))


def reads_arguments(function: TracedFunction) -> PyTree:
    """For each leaf of its output, whether it may depend on them. Nothing is evaluated."""
    jaxpr = function.program.jaxpr
    flags = _among(reached_from(jaxpr, jaxpr.invars[len(function.captured) :]), jaxpr.outvars)
    return jax.tree.unflatten(function.program.output_structure, flags)


def reached_from(jaxpr: Jaxpr, inputs: Iterable[Var]) -> set[Var]:
    """Those inputs, and all the variables that may depend on them."""
    reached = set(inputs)
    for equation in jaxpr.eqns:
        flags = _among(reached, equation.invars)
        if not any(flags):
            continue
        outputs: Iterable[Var] = equation.outvars
        if name := _CALLS.get(equation.primitive.name):
            inner = equation.params[name].jaxpr
            inside = reached_from(inner, itertools.compress(inner.invars, flags))
            outputs = itertools.compress(outputs, _among(inside, inner.outvars))
        reached.update(outputs)
    return reached


def _among(variables: set[Var], atoms: Sequence[Any]) -> list[bool]:
    return [isinstance(atom, Var) and atom in variables for atom in atoms]


def _run(jaxpr: Any, arguments: Sequence[Any], consts: Sequence[Any] = ()) -> list[Any]:
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        outputs = _apply(equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name, outputs = equation.primitive.name, [var.aval for var in equation.outvars]
    if name in _CALLS:
        inner = equation.params[_CALLS[name]]
        return _run(inner.jaxpr, inputs, inner.consts)
    fixed = [value for value in inputs if not isinstance(value, _Varying)]
    is_pure = not equation.effects and all(isinstance(x, jax.core.ShapedArray) for x in outputs)
    if is_pure and len(fixed) == len(inputs):
        return bind_equation(equation, *inputs)
    is_whole = [isinstance(value, _Varying) and value.mask is None for value in inputs]
    if name in _ELEMENTWISE and ((name == "mul" and fixed) or not any(is_whole)):
        masks = (_mask_of(value, outputs[0]) for value in inputs)
        mask = functools.reduce(jnp.logical_or, masks)
        return [_Varying(mask & (fixed[0] != 0) if name == "mul" and fixed else mask)]
    if name in _REARRANGING and not all(is_whole):
        parts = list(map(_mask_of, inputs, (atom.aval for atom in equation.invars)))
        return [_Varying(mask) for mask in bind_equation(equation, *parts)]
    return [_Varying()] * len(outputs)


def _mask_of(value: Any, like: Any) -> Array:
    if not isinstance(value, _Varying):
        return jnp.zeros(like.shape, bool)
    return jnp.broadcast_to(True if value.mask is None else value.mask, like.shape)
