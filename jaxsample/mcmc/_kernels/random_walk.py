"""Random-walk Metropolis."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_arrays, is_concrete, is_positive
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.fusion import materialize
from jaxsample.mcmc._flat import FlatState, Layout, flatten, require_real
from jaxsample.mcmc._kernel import (
    Info,
    Kernel,
    LogDensity,
    accept_or_reject,
    log_densities,
)
from jaxsample.mcmc._tuning.history import WarmupHistory
from jaxsample.mcmc._tuning.metric import Metric, choose_kind, identity_metric, refitted
from jaxsample.mcmc._tuning.step_size import SEARCH_SHARE, adapt_step_size, learning_rate

_BAD_SCALE = "scale must be positive and finite."
_LAST_REFIT = 0.85


class RandomWalkTuning(Struct):
    """A proposal is `step_size * metric.push(normal noise)`."""

    step_size: Float[Array, " chain"]
    metric: Metric
    history: WarmupHistory
    next_refit: Array


class RandomWalk(Kernel):
    """Normal proposals around the present position. It needs no gradient.

    Attributes:
        scale: the proposal's sd in unconstrained space, used as it is: one number, or a pytree
            shaped like the position. With None, scale and covariance are tuned across chains,
            toward an acceptance of 0.234 + 0.21 / dimension (Gelman, Roberts and Gilks, 1996).
    """

    scale: PyTree = None
    is_memoryless = True

    def __post_init__(self) -> None:
        scale = as_arrays("scale", self.scale)
        leaves = map(np.asarray, jax.tree.leaves(scale))
        if is_concrete(scale) and not all(is_positive(s).all() for s in leaves):
            raise ValueError(f"{_BAD_SCALE} Got {self.scale}.")

    def prepare(self, target: TracedFunction, position: PyTree) -> Self:
        require_real("RandomWalk", position)
        return self

    def default_warmup(self, dimension: int, num_chains: int) -> int:
        return 600 + 200 * dimension

    def init(self, target: LogDensity, positions: PyTree) -> FlatState:
        return FlatState(flatten(positions), log_densities(target, positions), Layout.of(positions))

    def init_tuning(self, state: FlatState) -> RandomWalkTuning | Metric:
        if self.scale is not None:
            return Metric(self._flat_scale(state))
        (dimension, num_chains), dtype = state.flat.shape, state.flat.dtype
        metric = identity_metric(choose_kind(dimension, has_gradients=False), dimension, dtype)
        # A chain needs about `dimension` steps to get anywhere.
        history = WarmupHistory.empty(state.flat, metric, has_gradients=False, stride=dimension + 2)
        return RandomWalkTuning(
            step_size=jnp.full(num_chains, 2.38 / dimension**0.5, dtype),
            metric=metric,
            history=history,
            next_refit=jnp.asarray(2 * history.stride, np.int32),
        )

    def noise(self, key: Array, state: FlatState) -> Array:
        dimension, num_chains = state.flat.shape
        return random.bits(key, (dimension + 1, num_chains), state.flat.dtype)

    def move(
        self, noise: Array, target: LogDensity, state: FlatState, tuning: Any
    ) -> tuple[FlatState, Info]:
        # Made from its bits only here, the noise fuses with a step of fixed scale.
        normal, uniform = random.bits_to_normal(noise[:-1]), random.bits_to_uniform(noise[-1])
        if self.scale is None:
            # A dense metric reads each row many times.
            flat = state.flat + tuning.step_size * tuning.metric.push(materialize(normal))
        else:
            flat = state.flat + tuning.push(normal)
        log_density = log_densities(target, state.layout.unflatten(flat))
        proposal = FlatState(flat, log_density, state.layout)
        log_ratio = log_density - state.log_density
        state, acceptance = accept_or_reject(uniform, log_ratio, proposal, state)
        return state, Info(acceptance, None)

    def adapt(self, tuning: Any, state: FlatState, info: Info, progress: Array) -> Any:
        if self.scale is not None:
            return tuning
        dimension, num_chains = state.flat.shape
        excess = info.acceptance - (0.234 + 0.21 / dimension)
        rate = learning_rate(progress, num_chains)
        step_size, _ = adapt_step_size(tuning.step_size, excess / 2, rate * excess.mean(), progress)
        history = tuning.history.record(state.flat, None)
        steps = history.num_steps
        due = (steps >= tuning.next_refit) & (progress < _LAST_REFIT)
        metric = lax.cond(
            due,
            lambda: refitted(
                tuning.metric, history.evidence(tuning.metric, progress < SEARCH_SHARE)
            ),
            lambda: tuning.metric,
        )
        next_refit = jnp.where(due, steps + history.stride + steps // 32, tuning.next_refit)
        return RandomWalkTuning(step_size, metric, history, next_refit)

    def refresh(self, tuning: Any) -> Any:
        if self.scale is not None:
            return tuning
        return tuning.replace(next_refit=jnp.zeros_like(tuning.next_refit))

    def check(self, state: FlatState) -> tuple[Problem, ...]:
        if self.scale is None:
            return ()
        scale = self._flat_scale(state)
        return (invalid(~is_positive(scale).all(), _BAD_SCALE),)

    def _flat_scale(self, state: FlatState) -> Float[Array, " dimension"]:
        position = jax.tree.map(lambda leaf: leaf[..., 0], state.position)
        scale = jnp.asarray(self.scale) if isinstance(position, jax.Array) else self.scale
        try:
            scales = jax.tree.map(
                lambda s, leaf: jnp.broadcast_to(s, leaf.shape)[..., None],
                jax.tree.broadcast(scale, position),
                position,
            )
        except ValueError as error:
            raise ValueError(
                f"scale must be one number, or shaped like the position, "
                f"{jax.tree.map(jnp.shape, position)}; got {jax.tree.map(jnp.shape, scale)}."
            ) from error
        return flatten(scales)[:, 0].astype(state.flat.dtype)
