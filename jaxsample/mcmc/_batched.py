"""The one way from a log density of one position to its values at all chains."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxsample._core.batches import map_batches
from jaxsample._core.distributions import nan_as_impossible
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.batch_last import over_last_axis
from jaxsample._core.xla.fast_functions import with_fast_logaddexp
from jaxsample.targets import Target

LogDensity = Callable[[PyTree], Array]
Values = Float[Array, " chain"]


class BatchedTarget(Struct):
    """`function(position, condition)` over chains. NaN counts as -inf.

    Attributes:
        conditions: what differs from chain to chain, ending in the chain axis; or None.
        batch_size: how many chains go through it at a time; None for all.
        is_traced: whether `function` holds traced programs alone, and so can be an argument of
            `jit`. A Python function would keep the old value of a global there.
    """

    function: Callable[[PyTree, PyTree], Array]
    conditions: PyTree = None
    batch_size: int | None = static(default=None)
    is_traced: bool = static(default=False)

    @staticmethod
    def of(target: LogDensity, batch_size: int | None = None) -> "BatchedTarget":
        """One that is batched already is returned as it is."""
        if isinstance(target, BatchedTarget):
            return target
        return BatchedTarget(_Unconditional(target), None, batch_size, _is_traced(target))

    def __call__(self, position: PyTree) -> Array:
        if self.conditions is not None:
            raise TypeError(
                "Inside Gibbs, each chain has a target of its own. Evaluate it with "
                "js.mcmc.log_densities(target, positions), or the kernel's init."
            )
        return self.function(position, None)

    def value(self, positions: PyTree) -> Values:
        function = with_fast_logaddexp(self.function)
        return nan_as_impossible(map_chains(function, self.batch_size, positions, self.conditions))

    def value_and_grad(self, positions: PyTree) -> tuple[Values, PyTree]:
        # Through `jit`, it is differentiated once for all its uses.
        return (_shared_value_and_grad if self.is_traced else _value_and_grad)(self, positions)

    def given(self, rest: PyTree, join: Callable[[PyTree, PyTree], PyTree]) -> "BatchedTarget":
        """The target of one part of the positions, where `join(rest, part)` is a whole one."""
        function = _Given(self.function, join)
        return self.replace(function=function, conditions=(rest, self.conditions))

    def tempered(
        self, power: Array, reference: LogDensity, reference_power: Array | float = 1.0
    ) -> "BatchedTarget":
        """`power` times this log density, plus `reference_power` times the reference's."""
        function = _Tempered(reference, self.function, reference_power, power)
        return self.replace(function=function, is_traced=self.is_traced and _is_traced(reference))

    def for_chains(self, chains: slice) -> "BatchedTarget":
        return self.replace(conditions=jax.tree.map(lambda x: x[..., chains], self.conditions))


def map_chains(function: Callable[..., PyTree], batch_size: int | None, *batches: PyTree) -> PyTree:
    """`jax.vmap(function, -1, -1)(*batches)`, for at most `batch_size` chains at a time."""
    if batch_size is None:
        return over_last_axis(function, *batches)
    rows = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), batches)
    outputs = map_batches(jax.vmap(function), rows, batch_size)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), outputs)


def _is_traced(function: LogDensity) -> bool:
    return isinstance(function, TracedFunction | Target)


def _value_and_grad(target: BatchedTarget, positions: PyTree) -> tuple[Values, PyTree]:
    function = jax.value_and_grad(with_fast_logaddexp(target.function))
    values, gradients = map_chains(function, target.batch_size, positions, target.conditions)
    return nan_as_impossible(values), gradients


_shared_value_and_grad = jax.jit(_value_and_grad)


class _Unconditional(Struct):
    target: LogDensity

    def __call__(self, position: PyTree, condition: None) -> Array:
        return self.target(position)


class _Given(Struct):
    function: Callable[[PyTree, PyTree], Array]
    join: Callable[[PyTree, PyTree], PyTree]

    def __call__(self, part: PyTree, condition: tuple[PyTree, PyTree]) -> Array:
        rest, own = condition
        return self.function(self.join(rest, part), own)


class _Tempered(Struct):
    reference: LogDensity
    function: Callable[[PyTree, PyTree], Array]
    reference_power: Array | float
    power: Array

    def __call__(self, position: PyTree, condition: Any) -> Array:
        base, own = self.reference(position), self.function(position, condition)
        base = jnp.where(self.reference_power == 0, 0, self.reference_power * base)
        return (base + self.power * own).astype(own.dtype)
