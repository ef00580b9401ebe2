"""What HMC learns in warm-up: step size, trajectory length and metric."""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsample._core.numerics.namespace import cond, namespace_of
from jaxsample._core.struct import Struct, static
from jaxsample.mcmc._flat import FlatState, Matrix
from jaxsample.mcmc._tuning.history import WarmupHistory
from jaxsample.mcmc._tuning.metric import Metric, choose_kind, identity_metric, refitted
from jaxsample.mcmc._tuning.step_size import SEARCH_SHARE, adapt_step_size, learning_rate
from jaxsample.mcmc._tuning.trajectory import HMCInfo, TrajectoryTuning

_STEP_JITTER = 0.2
_LENGTH_JITTER = 0.3
_SEARCH_LEAPFROG_STEPS = 6
_SEARCH_STEP_SIZE = 4.0
_MOST_SMALL_STEPS, _SMALLEST_STEP = 0.25, 0.02
_LAST_LAG, _LAST_REFIT = 0.65, 0.8
# Divergences count once the chains have settled. At this rate they halve the allowed rejections.
_SETTLED_SHARE, _WORRYING_DIVERGENCE = 0.5, 0.001
# A refit is due whenever warm-up has grown by one part in this many.
_REFIT_SPACING = 12


class HMCTuning(Struct):
    """`step_size` is a time in the whitened space of `metric`."""

    step_size: Float[Array, " chain"]
    num_leapfrog_steps: Float[Array, ""]
    metric: Metric
    trajectory: TrajectoryTuning
    history: WarmupHistory
    next_refit: Array
    divergence_rate: Float[Array, ""]
    max_leapfrog_steps: int = static()

    @classmethod
    def initial(cls, flat: Matrix, kind: str | None, max_leapfrog_steps: int) -> Self:
        xp = namespace_of(flat)
        (dimension, num_chains), dtype = flat.shape, flat.dtype
        metric = identity_metric(
            kind or choose_kind(dimension, has_gradients=True), dimension, dtype, xp
        )
        return cls(
            step_size=xp.full(num_chains, 0.5 * dimension**-0.25, dtype),
            num_leapfrog_steps=xp.ones((), dtype),
            metric=metric,
            trajectory=TrajectoryTuning.initial(flat),
            history=WarmupHistory.empty(flat, metric, has_gradients=True),
            next_refit=xp.zeros((), np.int32),
            divergence_rate=xp.zeros((), dtype),
            max_leapfrog_steps=max_leapfrog_steps,
        )

    @property
    def diverges(self) -> bool:
        """On the host: whether so many steps do that warm-up has begun to shorten them."""
        return float(self.divergence_rate) > _WORRYING_DIVERGENCE / 2

    def jittered_step(self, uniform: Float[Array, " chain"]) -> Float[Array, " chain"]:
        """Near `step_size`, but a few steps are far smaller: more of them where chains diverge.

        Those let chains in and out of narrow regions. So the draws hold such a region at about its
        true share, and the share of divergences measures what is at stake.
        """
        share = jnp.clip(0.1 * self.divergence_rate / _WORRYING_DIVERGENCE, 0.01, _MOST_SMALL_STEPS)
        usual = 1 + _STEP_JITTER * (2 * (uniform - share) / (1 - share) - 1)
        small = jnp.exp(math.log(_SMALLEST_STEP) * uniform / share)
        return self.step_size * jnp.where(uniform < share, small, usual)

    def jittered_count(self, uniform: Float[Array, ""]) -> Array:
        """A varying length keeps every direction from resonating with the trajectory."""
        spread = jnp.maximum(2 * _LENGTH_JITTER * self.num_leapfrog_steps, 1)
        count = jnp.round(self.num_leapfrog_steps + spread * (uniform - 0.5))
        return jnp.clip(count, 1, self.max_leapfrog_steps).astype(np.int32)

    def learn(
        self,
        state: FlatState,
        gradient: Matrix,
        info: HMCInfo,
        progress: Array,
        target: float | Array,
    ) -> Self:
        """All but the metric, after one step."""
        flat = state.flat
        searching = progress < SEARCH_SHARE
        rate = learning_rate(progress, flat.shape[1]).astype(flat.dtype)
        trajectory = self.trajectory.learn(flat, info, self.metric, jnp.where(searching, 0, rate))
        sizes, divergence_rate = self._next_step_size(state, info, progress, rate, target)
        longest = jnp.where(searching, _SEARCH_STEP_SIZE, trajectory.length)
        step_size, mean_size = (jnp.minimum(size, longest) for size in sizes)

        # The count grows slowly, so that a passing drop of the step size wastes few gradients.
        most = jnp.where(searching, _SEARCH_LEAPFROG_STEPS, 1.2 * self.num_leapfrog_steps + 0.5)
        most = jnp.minimum(most, self.max_leapfrog_steps)
        count = jnp.clip(trajectory.length / mean_size, 1, most)

        return self.replace(
            step_size=step_size,
            num_leapfrog_steps=count,
            trajectory=trajectory,
            history=self.history.record(flat, gradient),
            divergence_rate=divergence_rate,
        )

    def refit_if_due(self, progress: Array) -> Self:
        """The metric, after `learn`. It runs on NumPy too."""
        history = self.history

        def refit() -> tuple[Metric, TrajectoryTuning, Array]:
            evidence = history.evidence(self.metric, progress < SEARCH_SHARE)
            metric = refitted(self.metric, evidence)
            next_refit = history.num_steps + 1 + history.num_steps // _REFIT_SPACING
            return metric, self.trajectory.reorient(metric.whiten(evidence.draws)), next_refit

        metric, trajectory, next_refit = cond(
            (history.num_steps >= self.next_refit) & (progress < _LAST_REFIT),
            refit,
            lambda: (self.metric, self.trajectory, self.next_refit),
        )
        return self.replace(metric=metric, trajectory=trajectory, next_refit=next_refit)

    def steps_to_refit(self, progress: float) -> float:
        """On the host: how many more steps pass before one can be due."""
        if progress >= _LAST_REFIT:
            return math.inf
        return max(int(self.next_refit - self.history.num_steps), 1)

    def _next_step_size(
        self, state: FlatState, info: HMCInfo, progress: Array, rate: Array, target: float | Array
    ) -> tuple[tuple[Array, Array], Array]:
        # No step size helps a trajectory that ends outside the support; only a shorter length does.
        rejection = jnp.where(info.outside, 0, 1 - info.acceptance)
        rounding = jnp.abs(state.log_density) * np.finfo(state.log_density.dtype).eps
        rounding = jnp.minimum(rounding, 0.5).astype(rate.dtype)
        means = jnp.stack([rejection, info.outside, info.diverged, rounding]).mean(1)
        rejected, outside, diverged, rounding = means
        diverged = jnp.where(progress < _SETTLED_SHARE, 0, diverged)
        divergence_rate = self.divergence_rate + 0.1 * rate * (diverged - self.divergence_rate)
        allowed = (1 - target) / jnp.minimum(1 + divergence_rate / _WORRYING_DIVERGENCE, 10)
        # Nor does any step size remove the rejections that rounding of a large density causes.
        allowed += rounding
        # Rejections grow about as the square of the step size.
        shared = 0.5 * rate * jnp.maximum(1 - rejected / (1 - 0.99 * outside) / allowed, -2)
        own = 1.5 * (info.acceptance - 0.8)
        sizes, mean = adapt_step_size(self.step_size, own, shared, progress)
        # A chain that searching has left in a narrow place would never move at the shared size.
        lag = self.step_size / self.step_size.mean() * jnp.where(rejection > 0.99, 0.5, 1.5)
        may_lag = (progress >= SEARCH_SHARE) & (progress < _LAST_LAG)
        return (sizes * jnp.where(may_lag, jnp.minimum(lag, 1), 1), mean), divergence_rate
