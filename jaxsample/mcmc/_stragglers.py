"""Superchains, and where chains that have fallen far behind start again."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

NUM_SUPERCHAINS = 16
_MOST_INTERVALS_BEHIND = 2


def superchains_of(num_chains: int) -> np.ndarray | None:
    """Each scattered chain's superchain, whose start it shares; None if chains are too few."""
    return np.arange(num_chains) % NUM_SUPERCHAINS if num_chains >= 2 * NUM_SUPERCHAINS else None


def restart_stragglers(state: Any, earlier: Float[Array, " chain"]) -> Any:
    """Move chains out of regions whose mass is negligible, onto better chains."""
    good, stuck = stragglers(state, earlier)
    return take_chains(state, jnp.where(stuck, _donors(good), jnp.arange(good.size)))


def stragglers(state: Any, earlier: Float[Array, " chain"]) -> tuple[Array, Array]:
    """Which chains are near the best, and which should leave where they are.

    A region is left only if it would hold under e**-25 of the mass even were it 150 times wider
    in every dimension, and a chain only if it has hardly climbed since its `earlier` log density.
    Any other chain stays, as its disagreement is evidence of a second mode.
    """
    dimension = sum(leaf[..., 0].size for leaf in jax.tree.leaves(state.position))
    deficit = state.log_density.max() - state.log_density
    good = deficit <= 25 + 5 * dimension
    stuck = ~good & (deficit > _MOST_INTERVALS_BEHIND * (state.log_density - earlier))
    return good, stuck


def _donors(good: Bool[Array, " chain"]) -> Int[Array, " chain"]:
    """One good chain per superchain, its own if it has one, so that superchains stay unmixed."""
    groups = start_groups(good.size)
    index = np.arange(groups.max() + 1)
    members = (index[:, None] == groups) & good
    own, has_good = members.argmax(1), members.any(1)
    distance = jnp.where(has_good, (index - index[:, None]) % len(index), len(index))
    return own[distance.argmin(1)][groups]


def start_groups(num_chains: int) -> np.ndarray:
    superchains = superchains_of(num_chains)
    return np.arange(num_chains) if superchains is None else superchains


def take_chains(state: Any, chains: Int[Array, " chain"]) -> Any:
    def take(leaf: Array) -> Array:
        # A gather along the last axis would make XLA keep the state transposed all through warm-up.
        rows = jnp.arange(0, leaf.size, chains.size)[:, None]
        return leaf.ravel().at[rows + chains].get(mode="promise_in_bounds").reshape(leaf.shape)

    return jax.tree.map(take, state)
