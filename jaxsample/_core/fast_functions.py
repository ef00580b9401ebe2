"""Users' functions with their slow elementary functions swapped for those that vectorise.

On a CPU, XLA's sines take four fifths of a car's dynamics, and its `erf_inv` half of a normal draw.
"""

import copy
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxsample._core.elementary import cos, erf_inv, sin
from jaxsample._core.functions import TracedFunction
from jaxsample._core.platform import on_cpu

Tree = TypeVar("Tree")

_SWAPS = {
    jax.lax.sin_p: jax.jit(sin),
    jax.lax.cos_p: jax.jit(cos),
    jax.lax.erf_inv_p: jax.jit(erf_inv),
}
_ENTERED = ("jit", "scan", "cond", "while")


def with_fast_functions(functions: Tree) -> Tree:
    """Swap them in every traced function of a pytree.

    Call it inside a compiled program, where it costs nothing on later calls.
    """

    def swap(node: Any) -> Any:
        if not isinstance(node, TracedFunction):
            return node
        program = copy.copy(node.program)
        program.jaxpr = _swapped(program.jaxpr)
        return node.replace(program=program)

    if not on_cpu():
        return functions
    return jax.tree.map(swap, functions, is_leaf=lambda node: isinstance(node, TracedFunction))


def _swapped(value: Any) -> Any:
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[_swapped_equation(equation) for equation in value.eqns])
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=_swapped(value.jaxpr))
    return tuple(map(_swapped, value)) if type(value) is tuple else value


def _swapped_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name in _ENTERED:
        return equation.replace(params={k: _swapped(v) for k, v in equation.params.items()})
    if equation.primitive not in _SWAPS:
        return equation
    operand: Any = equation.invars[0].aval
    if operand.dtype != np.float32:
        return equation
    (call,) = jax.make_jaxpr(_SWAPS[equation.primitive])(operand).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
