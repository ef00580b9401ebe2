"""Users' functions with their slow elementary functions swapped for those that vectorise.

On a CPU, XLA's sines take four fifths of a car's dynamics, and its `erf_inv` half of a normal draw.
"""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxsample._core.platform import on_cpu
from jaxsample._core.tracing.fingerprint import equations_of, fingerprint, operations_of
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.switch import MAY_REWRITE
from jaxsample._core.xla.vectorised import cos, erf_inv, logaddexp, sin

Choice = Callable[[JaxprEqn], Callable[..., Any] | None]

_SWAPS = {
    jax.lax.sin_p: jax.jit(sin),
    jax.lax.cos_p: jax.jit(cos),
    jax.lax.erf_inv_p: jax.jit(erf_inv),
}
_LOGADDEXP = jax.jit(logaddexp)
_ENTERED = ("jit", "scan", "cond", "while")


def with_fast_functions[Tree](functions: Tree) -> Tree:
    """Swap them in every traced function of a pytree.

    Call it inside a compiled program, where it costs nothing on later calls.
    """
    return _with_swaps(functions, _elementary)


def with_fast_logaddexp[Tree](functions: Tree) -> Tree:
    """The same for `logaddexp` alone, as in `softplus` and `log_sigmoid`. It loses no digits."""
    return _with_swaps(functions, _logaddexp)


def _elementary(equation: JaxprEqn) -> Callable[..., Any] | None:
    return _SWAPS.get(equation.primitive)


def _logaddexp(equation: JaxprEqn) -> Callable[..., Any] | None:
    """Known by what it computes, as any function may bear the name."""
    if equation.primitive.name != "custom_jvp_call" or len(equation.invars) != 2:
        return None
    inner = equation.params["call_jaxpr"]
    if "log1p" not in operations_of(inner.jaxpr) or inner.jaxpr.debug_info.func_name != "logaddexp":
        return None
    known = equations_of(jax.make_jaxpr(jnp.logaddexp)(*inner.in_avals).jaxpr)
    is_same = any(
        fingerprint(each.params.get("call_jaxpr")) == fingerprint(inner) for each in known
    )
    return _LOGADDEXP if is_same else None


def _with_swaps[Tree](functions: Tree, choose: Choice) -> Tree:
    def swap(node: Any) -> Any:
        if not isinstance(node, TracedFunction):
            return node
        program = copy.copy(node.program)
        program.jaxpr = _swapped(program.jaxpr, choose)
        return node.replace(program=program)

    if not (MAY_REWRITE and on_cpu()):
        return functions
    return jax.tree.map(swap, functions, is_leaf=lambda node: isinstance(node, TracedFunction))


def _swapped(value: Any, choose: Choice) -> Any:
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[_swapped_equation(each, choose) for each in value.eqns])
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_swapped(value.jaxpr, choose))
    return tuple(_swapped(each, choose) for each in value) if type(value) is tuple else value


def _swapped_equation(equation: JaxprEqn, choose: Choice) -> JaxprEqn:
    if equation.primitive.name in _ENTERED:
        return equation.replace(params={k: _swapped(v, choose) for k, v in equation.params.items()})
    operands: list[Any] = [atom.aval for atom in equation.invars]
    if any(getattr(operand, "dtype", None) != np.float32 for operand in operands):
        return equation
    if (faster := choose(equation)) is None:
        return equation
    (call,) = jax.make_jaxpr(faster)(*operands).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
