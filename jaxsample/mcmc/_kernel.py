"""The protocol that every kernel follows. Kernels act on all chains at once, and every leaf of a
position, a state or an info ends in the chain axis."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxsample._core.arguments import as_key
from jaxsample._core.functions import TracedFunction, one_of, require_scalar, trace_function
from jaxsample._core.platform import tuned_jit
from jaxsample._core.problems import Problem
from jaxsample._core.struct import Struct

LogDensity = Callable[[PyTree], Array]
AnyState = TypeVar("AnyState")


class State(Struct):
    """What chains carry from step to step. Any pytree with these two attributes will do."""

    position: PyTree
    log_density: Float[Array, " chain"]


class Info(Struct):
    """What one step reports. `diverged` is None for kernels that cannot diverge."""

    acceptance: Float[Array, " chain"]
    diverged: Bool[Array, " chain"] | None


class Kernel(Struct):
    """Base class of kernels. A subclass lists its settings as fields and writes `noise` and `move`.

    `target` is always a log density of one unconstrained position.
    """

    def prepare(self, target: TracedFunction, position: PyTree) -> Self:
        """Refuse a target that does not suit, and trace the user's functions for one position."""
        return self

    def default_warmup(self, dimension: int, num_chains: int) -> int:
        """How many warm-up steps to take when the user does not say."""
        return 1000

    def init(self, target: LogDensity, positions: PyTree) -> Any:
        """The state at `positions`. Call it again when the target changes."""
        return State(positions, log_densities(target, positions))

    def init_tuning(self, state: Any) -> Any:
        """What `adapt` learns. It is kept apart from the state, so that it survives `init`."""
        return None

    def noise(self, key: Array, state: Any) -> PyTree:
        """One step's random numbers, or just keys. It may read only the shapes of `state`."""
        raise NotImplementedError

    def move(self, noise: Any, target: LogDensity, state: Any, tuning: Any) -> tuple[Any, Info]:
        """One transition, which leaves the target invariant."""
        raise NotImplementedError

    def adapt(self, tuning: Any, state: Any, info: Any, progress: Array) -> Any:
        """Learn from all chains after a warm-up step; `progress` rises to 1 at the last."""
        return tuning

    def check(self, state: Any) -> tuple[Problem, ...]:
        """Problems with the first state, and with settings that were traced."""
        return ()

    def step(self, key: Array, target: LogDensity, state: Any, tuning: Any) -> tuple[Any, Info]:
        """`move` after `noise`, for users' own loops."""
        position = one_of(state.position)
        traced = trace_function("target", target, position)
        require_scalar("target", traced)
        return _step(as_key(key), self.prepare(traced, position), traced, state, tuning)


def log_densities(target: LogDensity, positions: PyTree) -> Float[Array, " chain"]:
    """The log density of each chain, with NaN counted as -inf."""
    return nan_as_impossible(jax.vmap(target, in_axes=-1)(positions))


def nan_as_impossible(log_density: Array) -> Array:
    return jnp.where(jnp.isnan(log_density), -jnp.inf, log_density)


def accept_or_reject(
    uniform: Float[Array, " chain"],
    log_ratio: Float[Array, " chain"],
    proposal: AnyState,
    state: AnyState,
) -> tuple[AnyState, Float[Array, " chain"]]:
    """The Metropolis rule: each chain's next state, and its probability of accepting."""
    acceptance = jnp.exp(jnp.minimum(nan_as_impossible(log_ratio), 0))
    # The barrier stops XLA from evaluating the density again for every leaf.
    acceptance = jax.lax.optimization_barrier(acceptance)
    accepted = uniform < acceptance
    return jax.tree.map(lambda new, old: jnp.where(accepted, new, old), proposal, state), acceptance


@tuned_jit()
def _step(
    key: Array, kernel: Kernel, target: TracedFunction, state: Any, tuning: Any
) -> tuple[Any, Info]:
    return kernel.move(kernel.noise(key, state), target, state, tuning)
