"""A log density with each mixture in it cut down to one component, to suggest where modes are.

Away from a narrow component, `logsumexp` and `logaddexp` round it away, and no slope leads to it.
Both begin by taking the largest term, which is where the others are masked here. A wrong guess at
what is a mixture does no harm, as the results only serve as starts on the true density.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.tracing.fingerprint import bind_equation, operations_of
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample.mcmc._batched import BatchedTarget
from jaxsample.mcmc._kernel import LogDensity

_MASKED = -1e30
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class _Value(NamedTuple):
    """`depth` is how many mixtures deep it is, or -1 if it does not depend on the position."""

    array: Any
    depth: int


def by_component(target: LogDensity, position: PyTree, count: int) -> BatchedTarget | None:
    """A target for `count` chains, each with its own components. None if it has no mixture."""
    traced, depths = trace_function("target", target, position), []
    jax.eval_shape(lambda x: depths.append(_whole(traced, x, jnp.int32(0)).depth), position)
    if depths[0] < 1:
        return None
    choices = jnp.arange(count, dtype=np.int32)
    function, batch_size = Partial(_log_density, traced), BatchedTarget.of(target).batch_size
    return BatchedTarget(function, choices, batch_size, is_traced=True)


def _log_density(target: TracedFunction, position: PyTree, choice: Array) -> Array:
    return _whole(target, position, choice).array


def _whole(target: TracedFunction, position: PyTree, choice: Array) -> _Value:
    inputs = [_Value(array, -1) for array in target.captured]
    inputs += [_Value(leaf, 0) for leaf in jax.tree.leaves(position)]
    return _evaluate(target.program.jaxpr, inputs, choice)[0]


def _evaluate(jaxpr: Jaxpr, inputs: list[_Value], choice: Array) -> list[_Value]:
    values: dict[Any, _Value] = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> _Value:
        return _Value(atom.val, -1) if isinstance(atom, Literal) else values[atom]

    for index, equation in enumerate(jaxpr.eqns):
        terms = list(map(read, equation.invars))
        depth = max((term.depth for term in terms), default=-1)
        masks = _masks(jaxpr.eqns[index : index + 3], terms, choice >> min(max(depth, 0), 8))
        for atom, term, is_kept in zip(equation.invars, terms, masks, strict=False):
            values[atom] = _Value(jnp.where(is_kept, term.array, _MASKED), depth + 1)
        outputs = _outputs(equation, list(map(read, equation.invars)), choice)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _masks(equations: list[JaxprEqn], terms: list[_Value], choice: Array) -> list[Array]:
    """Which part of each operand to keep, if the first equation begins a mixture."""
    first, names = equations[0], [each.primitive.name for each in equations]
    if names[0] not in ("max", "reduce_max") or any(term.depth < 0 for term in terms):
        return []
    if not jnp.issubdtype(terms[0].array.dtype, jnp.floating):
        return []
    if names[0] == "max":
        return [choice % 2 == 0, choice % 2 == 1]
    # A softmax also takes the largest term, but does not ask whether that is finite.
    if "is_finite" not in names or len(first.params["axes"]) != 1:
        return []
    shape, (axis,) = terms[0].array.shape, first.params["axes"]
    return [lax.broadcasted_iota(np.int32, shape, axis) == choice % shape[axis]]


def _outputs(equation: JaxprEqn, operands: list[_Value], choice: Array) -> list[_Value]:
    depth = max((operand.depth for operand in operands), default=-1)
    inner = equation.params.get(_CALLS.get(equation.primitive.name, ""))
    if inner is not None and {"max", "reduce_max"} & set(operations_of(inner.jaxpr)):
        return _evaluate(inner.jaxpr, [_Value(c, -1) for c in inner.consts] + operands, choice)
    return [
        _Value(array, depth)
        for array in bind_equation(equation, *(each.array for each in operands))
    ]
