"""Whether a traced function visibly jumps as its argument changes.

It goes by the operations alone, so it gives the same answer under `jit`. Where it cannot tell, as
for two branches that may or may not meet, it says no.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxsample._core.tracing.functions import TracedFunction

_CALLS = ("checkpoint", "closed_call", "jit", "remat2")
_ROUNDINGS = ("ceil", "floor", "round", "sign")
# Tests that almost never change, straight-through tricks, and what may hide a jump that cancels.
_INCONCLUSIVE = (
    *("eq", "ne", "is_finite", "stop_gradient"),
    *("bitcast_convert_type", "rem", "scan", "while"),
)
_SUMS = (
    *("add", "sub", "neg", "reduce_sum"),
    *("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"),
)
_PRODUCTS = ("div", "dot_general", "mul")


class Dependence(enum.Enum):
    """How a value depends on the argument."""

    NONE = enum.auto()
    CONTINUOUS = enum.auto()
    PIECEWISE_CONSTANT = enum.auto()
    # The sum of the two before.
    JUMPS = enum.auto()
    UNKNOWN = enum.auto()
    # Chosen against infinity or NaN, as by a test of the support, which no draw should fail.
    GUARDED = enum.auto()


def dependences(function: TracedFunction) -> set[Dependence]:
    """Those of its outputs that depend on its arguments."""
    jaxpr, num_captured = function.program.jaxpr, len(function.captured)
    arguments = [Dependence.CONTINUOUS] * (len(jaxpr.invars) - num_captured)
    return set(_outputs(jaxpr, [Dependence.NONE] * num_captured + arguments)) - {Dependence.NONE}


def _outputs(jaxpr: Jaxpr, inputs: Sequence[Dependence]) -> list[Dependence]:
    known: dict[Any, Dependence] = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def read(var: Any) -> Dependence:
        if isinstance(var, Literal):
            is_finite = not _is_real(var) or np.isfinite(var.val).all()
            return Dependence.NONE if is_finite else Dependence.GUARDED
        return known.get(var, Dependence.NONE)

    for equation in jaxpr.eqns:
        operands, name = list(map(read, equation.invars)), equation.primitive.name
        inner = list(jaxprs_in_params(equation.params))
        if name in _CALLS:
            results = _outputs(inner[0], operands)
        elif name == "cond":
            branches = zip(*(_outputs(branch, operands[1:]) for branch in inner), strict=True)
            results = [_combined({operands[0], *choices}) for choices in branches]
        else:
            results = [_result(equation, operands, var) for var in equation.outvars]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _result(equation: JaxprEqn, operands: Sequence[Dependence], output: Any) -> Dependence:
    name = equation.primitive.name
    varying = [kind for kind in operands if kind is not Dependence.NONE]
    if not varying or Dependence.GUARDED in varying:
        return _combined(set(varying))
    has_own_derivative = name.startswith("custom_") and set(varying) != {Dependence.CONTINUOUS}
    is_of_reals = any(map(_is_real, equation.invars))
    if has_own_derivative or (name in _INCONCLUSIVE and is_of_reals):
        return Dependence.UNKNOWN
    if name in _ROUNDINGS or (is_of_reals and not _is_real(output)):
        return Dependence.PIECEWISE_CONSTANT
    if name in _SUMS or (name in _PRODUCTS and len(varying) == 1):
        # Two jumps might cancel, as they do in linear interpolation.
        others = [kind for kind in varying if kind is not Dependence.CONTINUOUS]
        is_mixed = others == [Dependence.PIECEWISE_CONSTANT] and len(varying) > 1
        if is_mixed or others == [Dependence.JUMPS]:
            return Dependence.JUMPS
    return _combined(set(varying))


def _combined(operands: set[Dependence]) -> Dependence:
    """Of any continuous function of the operands."""
    varying = operands - {Dependence.NONE}
    if Dependence.GUARDED in varying:
        return Dependence.GUARDED
    if len(varying) > 1 or Dependence.JUMPS in varying:
        return Dependence.UNKNOWN
    return next(iter(varying), Dependence.NONE)


def _is_real(var: Any) -> bool:
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact)
