"""Users' functions with their sines and cosines swapped for those that vectorise.

In a pendulum's or a car's dynamics on a CPU, XLA's own take four fifths of the time.
"""

import copy
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxsample._core.elementary import cos, sin
from jaxsample._core.functions import TracedFunction
from jaxsample._core.platform import on_cpu

Tree = TypeVar("Tree")

_SWAPS = {jax.lax.sin_p: jax.jit(sin), jax.lax.cos_p: jax.jit(cos)}
_ENTERED = ("jit", "scan", "cond", "while")


def with_fast_sines(functions: Tree) -> Tree:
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
    angle: Any = equation.invars[0].aval
    if angle.dtype != np.float32:
        return equation
    (call,) = jax.make_jaxpr(_SWAPS[equation.primitive])(angle).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
