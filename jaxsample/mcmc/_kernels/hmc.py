"""Hamiltonian Monte Carlo with all chains in lock step."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_count, is_concrete
from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import NOT_DIFFERENTIABLE, TracedFunction
from jaxsample.mcmc._batched import BatchedTarget
from jaxsample.mcmc._flat import FlatState, Layout, Matrix, flatten, require_real
from jaxsample.mcmc._kernel import Kernel, LogDensity, accept_or_reject
from jaxsample.mcmc._tuning.hmc import HMCTuning
from jaxsample.mcmc._tuning.metric import KINDS
from jaxsample.mcmc._tuning.trajectory import HMCInfo

_DIVERGENT_ENERGY = 1000.0
_BAD_ACCEPTANCE = "target_acceptance must lie strictly between 0 and 1."
_NO_GRADIENT_FIX = "Or use kernel=js.mcmc.RandomWalk(), which needs no gradient."


class HMCState(FlatState):
    gradient: Matrix


class HMCNoise(Struct):
    momentum: Matrix
    accept: Float[Array, " chain"]
    step_jitter: Float[Array, " chain"]
    length_jitter: Float[Array, ""]


class HMC(Kernel):
    """Metropolis-adjusted HMC (Neal, 2011). Every chain takes the same number of leapfrog steps.

    Step size, trajectory length and metric are learned across chains in warm-up, then frozen.

    Attributes:
        target_acceptance: the mean acceptance to aim for. It is raised while chains diverge.
        metric: "dense", "low_rank" or "diagonal". None chooses by the dimension.
        max_leapfrog_steps: the most gradients in one step.
    """

    target_acceptance: float | Array = 0.85
    metric: str | None = static(default=None)
    max_leapfrog_steps: int = static(default=1024)
    is_memoryless = True

    def __post_init__(self) -> None:
        if is_concrete(self.target_acceptance) and not 0 < self.target_acceptance < 1:
            raise ValueError(f"{_BAD_ACCEPTANCE} Got {self.target_acceptance}.")
        if self.metric not in (None, *KINDS):
            raise ValueError(f"metric must be None or one of {KINDS}; got {self.metric!r}.")
        as_count("max_leapfrog_steps", self.max_leapfrog_steps)

    def prepare(self, target: TracedFunction, position: PyTree) -> Self:
        require_real("HMC", position)
        return self

    def default_warmup(self, dimension: int, num_chains: int) -> int:
        # Fewer chains learn less from each step, and pay less for it.
        return 160 * min(max(32 // num_chains, 1), 4)

    def init(self, target: LogDensity, positions: PyTree) -> HMCState:
        log_density, gradient = _value_and_gradient(target, positions)
        return HMCState(flatten(positions), log_density, Layout.of(positions), gradient)

    def rescale(
        self, target: LogDensity, state: HMCState, base: LogDensity, factor: Array
    ) -> HMCState:
        log_density, gradient = jax.tree.map(
            lambda old, fixed: (fixed + factor * (old - fixed)).astype(old.dtype),
            (state.log_density, state.gradient),
            _value_and_gradient(base, state.position),
        )
        return state.replace(log_density=log_density, gradient=gradient)

    def init_tuning(self, state: HMCState) -> HMCTuning:
        return HMCTuning.initial(state.flat, self.metric, self.max_leapfrog_steps)

    def noise(self, key: Array, state: HMCState) -> HMCNoise:
        dimension, num_chains = state.flat.shape
        bits = random.bits(key, (dimension + 3, num_chains), state.flat.dtype)
        accept, step_jitter, length_jitter = random.bits_to_uniform(bits[dimension:])
        return HMCNoise(
            random.bits_to_normal(bits[:dimension]), accept, step_jitter, length_jitter[0]
        )

    def move(
        self, noise: HMCNoise, target: LogDensity, state: HMCState, tuning: HMCTuning
    ) -> tuple[HMCState, HMCInfo]:
        metric = tuning.metric
        step = tuning.jittered_step(noise.step_jitter)
        num_steps = tuning.jittered_count(noise.length_jitter)

        def leapfrog(_: Array, phase: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
            position, momentum = phase
            position += step * metric.push(momentum)
            # Only the last point needs the density itself, so XLA drops it here.
            _, gradient = _value_and_gradient(target, state.layout.unflatten(position))
            return position, momentum + step * metric.pull(_force(gradient))

        momentum = noise.momentum + step / 2 * metric.pull(_force(state.gradient))
        position, momentum = lax.fori_loop(1, num_steps, leapfrog, (state.flat, momentum))
        position += step * metric.push(momentum)
        log_density, gradient = _value_and_gradient(target, state.layout.unflatten(position))
        momentum += step / 2 * metric.pull(_force(gradient))

        kinetic_gain = jnp.sum(momentum**2 - noise.momentum**2, axis=0) / 2
        log_ratio = log_density - state.log_density - kinetic_gain
        # Stepping over the edge of the support is an ordinary rejection, not a divergence.
        exploded = ~(kinetic_gain < _DIVERGENT_ENERGY)
        outside = (log_density == -jnp.inf) & ~exploded
        diverged = ~(log_ratio > -_DIVERGENT_ENERGY) & ~outside
        # An overflow at the end of a wild trajectory is not a real pole.
        log_ratio = jnp.where(exploded & (log_density == jnp.inf), -jnp.inf, log_ratio)

        proposal = HMCState(position, log_density, state.layout, gradient)
        new_state, acceptance = accept_or_reject(noise.accept, log_ratio, proposal, state)
        acceptance = acceptance.astype(position.dtype)
        info = HMCInfo(
            acceptance, diverged, outside, state.flat, position, momentum, step * num_steps
        )
        return new_state, info

    def adapt(
        self, tuning: HMCTuning, state: HMCState, info: HMCInfo, progress: Array
    ) -> HMCTuning:
        return self.learn(tuning, state, info, progress).refit_if_due(progress)

    def learn(
        self, tuning: HMCTuning, state: HMCState, info: HMCInfo, progress: Array
    ) -> HMCTuning:
        """The light part of `adapt`, which every step takes."""
        return tuning.learn(state, _force(state.gradient), info, progress, self.target_acceptance)

    def refresh(self, tuning: HMCTuning) -> HMCTuning:
        return tuning.replace(next_refit=0 * tuning.next_refit)

    def check(self, state: HMCState) -> tuple[Problem, ...]:
        xp = namespace_of(state.flat)
        usable = xp.isfinite(state.log_density)
        # One point proves nothing: it may be a kink, which a trajectory coasts off.
        is_spread = xp.any(usable & (state.flat != state.flat[:, :1]))
        broken = xp.all(xp.isnan(state.gradient) | ~usable, axis=1).any() & is_spread
        target = xp.asarray(self.target_acceptance)
        return (
            invalid(~((target > 0) & (target < 1)), _BAD_ACCEPTANCE),
            invalid(
                broken,
                "The target's gradient is NaN at every start. The usual cause is a jnp.where "
                "whose unused branch is NaN or infinite: make that branch's input safe too. "
                + _NO_GRADIENT_FIX,
            ),
        )


def _value_and_gradient(
    target: LogDensity, positions: PyTree
) -> tuple[Float[Array, " chain"], Matrix]:
    try:
        log_density, gradient = BatchedTarget.of(target).value_and_grad(positions)
    except NOT_DIFFERENTIABLE as error:
        raise TypeError(
            f"HMC needs the target's gradient, and JAX cannot take it: {error}\n"
            f"Replace while_loop by scan, or give a callback a custom_vjp. {_NO_GRADIENT_FIX}"
        ) from error
    return log_density, flatten(gradient)


def _force(gradient: Matrix) -> Matrix:
    """Where there is no gradient a trajectory coasts; leapfrog is exact for any force field."""
    return jnp.where(jnp.isfinite(gradient), gradient, 0)
