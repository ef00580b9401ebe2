"""The mean of a function over points that are independent, or come in independent replicates."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxsample._core.numerics.moments import RunningMoments, rounding_error, standard_error
from jaxsample._core.report.problems import Problem
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample.direct._shared import Watched, num_watched
from jaxsample.estimate._integrand import Integrand
from jaxsample.estimate._result import Estimate
from jaxsample.estimate._stream import Tolerance, first_of
from jaxsample.estimate._verdict import (
    blanked_if_invalid,
    never_varied,
    tail_problems,
    tail_shape,
    value_problems,
)
from jaxsample.estimate._watch import first_draws, no_draws, of_first_device

_ADVICE = "Change variables to flatten it, or use importance."


class BlockPlan(Struct):
    """Each block holds `width` points of every replicate. A pass gives each `points` of them.

    With one replicate the points are independent, and their own spread gives the error.
    """

    replicates: int = static()
    points: int = static()
    width: int = static()
    passes: int = static(default=1)
    # The points so far are balanced after any power of two of blocks, not only after a pass.
    is_nested: bool = static(default=False)

    @property
    def blocks_per_pass(self) -> int:
        return -(-self.points // self.width)

    @property
    def num_samples(self) -> int:
        return self.replicates * self.points * self.passes

    def count_in(self, block: Array) -> Array:
        is_last = block % self.blocks_per_pass == self.blocks_per_pass - 1
        return jnp.where(is_last, (self.points - 1) % self.width + 1, self.width)

    def is_balanced(self, num_blocks: Array) -> Array:
        is_power = self.is_nested & (num_blocks & (num_blocks - 1) == 0)
        return (num_blocks > 0) & (
            (self.replicates == 1) | is_power | (num_blocks % self.blocks_per_pass == 0)
        )


class Source(Protocol):
    """Where the points come from. The mean is multiplied by `volume`."""

    @property
    def volume(self) -> Array | float: ...

    @property
    def resolution(self) -> Array | float:
        """How far rounding may move the whole region, as a share of its width."""

    @property
    def sample(self) -> TracedFunction | None:
        """The user's, if the points are its draws."""

    def points(self, key: Array, plan: BlockPlan, block: Array) -> PyTree:
        """One block, replicate after replicate along the last axis."""

    def problems(self, moments: RunningMoments, stderr: Array) -> tuple[Problem, ...]:
        """Given the moments of all of f's values, and the error of their mean times `volume`."""


class State(Struct):
    moments: RunningMoments
    largest: Array
    num_blocks: Array
    draws: PyTree

    def combined(self) -> "State":
        num_blocks = self.num_blocks.sum(dtype=np.int32)
        return State(
            self.moments.combined(), self.largest.max(-1), num_blocks, of_first_device(self.draws)
        )


class Average(Struct):
    key: Array
    f: Integrand
    source: Source
    plan: BlockPlan
    tolerance: Tolerance | None

    @property
    def num_blocks(self) -> int:
        return self.plan.passes * self.plan.blocks_per_pass

    @property
    def may_stop_early(self) -> bool:
        return self.tolerance is not None

    def start(self) -> State:
        shape = (self.f.size, self.plan.replicates)
        largest = jnp.zeros((*shape, self.plan.width), self.f.dtype)
        draws = None
        if self.source.sample is not None:
            count = num_watched(self.plan.num_samples, self.plan.width)
            draws = no_draws(self.source.sample.output, 1, count)
        moments = RunningMoments.empty(shape, self.f.dtype)
        return State(moments, largest, jnp.zeros((), np.int32), draws)

    def add(self, state: State, block: Array) -> State:
        plan = self.plan
        points = self.source.points(self.key, plan, block)
        values = self.f(points, -1).reshape(state.largest.shape)
        weights = draws = None
        if state.draws is not None:
            draws = first_draws(jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), points), state.draws)
        if plan.points % plan.width:
            weights = first_of(plan.width, plan.count_in(block), values.dtype)
            values = jnp.where(weights > 0, values, 0)
        largest = jnp.maximum(state.largest, jnp.abs(lax.stop_gradient(values)))
        moments = state.moments.merged(RunningMoments.of(values, weights))
        return State(moments, largest, state.num_blocks + 1, draws)

    def is_done(self, state: State) -> Array:
        assert self.tolerance is not None
        value, stderr, _ = self._estimate(state)
        is_settled = self.tolerance.is_met(value, stderr) | jnp.isnan(value).any()
        return self.plan.is_balanced(state.num_blocks) & is_settled

    def finish(self, state: State) -> tuple[Estimate, Watched | None]:
        value, stderr, share = self._estimate(state)
        largest = state.largest.reshape(self.f.size, -1)
        count = state.moments.mass[0].sum() if self.may_stop_early else float(self.plan.num_samples)
        k = tail_shape(largest, self.plan.num_samples)
        every, sample = state.moments.pooled(), self.source.sample
        may_vary = self.f.may_vary() if sample is None else self.f.may_vary(sample)
        is_constant = every.is_constant & may_vary & (self.source.volume != 0)
        checks = (
            *self.source.problems(every, stderr),
            *value_problems(value, stderr, largest.max(1), self.f.label),
            *never_varied(is_constant, every.mean == 0, ~self.f.is_discrete, self.f.label),
            *tail_problems(k, share, count, self.f.label, _ADVICE),
            *(() if self.tolerance is None else self.tolerance.problems(value, stderr)),
        )
        estimate = Estimate(
            checks, self.f.unflatten(value), self.f.unflatten(stderr), jnp.asarray(count)
        )
        watched = (
            None if sample is None else Watched(state.draws, jnp.ones(1), sample, self.f, stderr)
        )
        return blanked_if_invalid(estimate), watched

    def _estimate(self, state: State) -> tuple[Float[Array, " output"], Array, Array]:
        """The value, its standard error, and the share of the variance that one draw gives."""
        moments, every = state.moments, state.moments.pooled()
        if self.plan.replicates == 1:
            sampling = standard_error(every.sd, every.mass)
        else:
            sampling = standard_error(moments.of_means().sd, self.plan.replicates)
            # Every replicate can miss the same sliver beside a step, and then they all agree.
            sliver = jnp.where(_has_plateau(state.largest), 2 * every.peak / every.mass, 0)
            sampling = jnp.hypot(sampling, sliver)
        rounding = rounding_error(every) + self.source.resolution * every.sd
        stderr = lax.stop_gradient(self.source.volume * jnp.hypot(sampling, rounding))
        share = jnp.where(sampling > rounding, every.peak_share, 0)
        return self.source.volume * every.mean, stderr, share


def _has_plateau(largest: Float[Array, "output replicate lane"]) -> Array:
    """Whether f takes its largest size, or zero, on a whole region, as an indicator does."""
    is_level = (largest == largest.max((1, 2), keepdims=True)) | (largest == 0)
    return is_level.mean((1, 2)) > 0.25
