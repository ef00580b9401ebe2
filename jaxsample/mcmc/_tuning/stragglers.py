"""Where chains that have fallen far behind start again."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxsample._core.numerics.namespace import namespace_of, while_loop
from jaxsample._core.trees import tree_where
from jaxsample.mcmc._checks.superchains import count_starts

_MOST_INTERVALS_BEHIND = 2
# The log of a negligible ratio of masses.
_NEGLIGIBLE = 12
# The log of how much wider a region may be in each dimension: without gradients, and with them.
_LOG_WIDTH_UNSEEN, _MOST_LOG_WIDTH = 5, 12


def restart_stragglers(state: Any, earlier: Float[Array, " chain"]) -> Any:
    """Move chains out of regions whose mass is negligible, onto better chains.

    Each superchain has one donor, its own if it has a good chain, so that they stay unmixed.
    """
    xp = namespace_of(earlier)
    good, stuck = stragglers(state, earlier)
    num_starts = count_starts(good.size)
    superchains = xp.arange(good.size) % num_starts

    def restart_one_superchain(at: tuple[Any, Array]) -> tuple[Any, Array]:
        state, stuck = at
        distance = (superchains - stuck.argmax()) % num_starts
        donor, moved = xp.where(good, distance, num_starts).argmin(), stuck & (distance == 0)
        return copy_chain(state, donor, moved), stuck & ~moved

    return while_loop(lambda at: at[1].any(), restart_one_superchain, (state, stuck))[0]


def stragglers(state: Any, earlier: Float[Array, " chain"]) -> tuple[Array, Array]:
    """Which chains are near the best, and which should leave where they are.

    A chain leaves only a region of negligible mass, and only if it has hardly climbed since its
    `earlier` log density. Any other stays, as its disagreement is evidence of a second mode.
    """
    dimension = sum(leaf[..., 0].size for leaf in jax.tree.leaves(state.position))
    deficit = state.log_density.max() - state.log_density
    if (gradient := getattr(state, "gradient", None)) is None:
        good = deficit <= 25 + _LOG_WIDTH_UNSEEN * dimension
        is_negligible = ~good
    else:
        # One more for each dimension allows for correlations, which gradients do not show.
        good = deficit <= _NEGLIGIBLE + dimension
        is_negligible = ~(deficit - _log_volumes(gradient, good) <= _NEGLIGIBLE + dimension)
    return good, is_negligible & (deficit > _MOST_INTERVALS_BEHIND * (state.log_density - earlier))


def _log_volumes(gradient: PyTree, good: Bool[Array, " chain"]) -> Float[Array, " chain"]:
    """Of each chain's region over the good chains', erring high. A slope is about 1 / width."""
    xp = namespace_of(good)
    slopes = abs(xp.concatenate([x.reshape(-1, good.size) for x in jax.tree.leaves(gradient)]))
    usual = xp.where(good, slopes, 0).sum(1, keepdims=True) / good.sum(dtype=slopes.dtype)
    return xp.clip(xp.nan_to_num(xp.log(usual / slopes)), 0, _MOST_LOG_WIDTH).sum(0)


def copy_chain(state: Any, donor: Int[Array, ""], onto: Bool[Array, " chain"]) -> Any:
    xp = namespace_of(onto)
    is_donor = xp.arange(onto.size) == donor

    def of_donor(leaf: Array) -> Array:
        # As a sum, it leaves the layout alone, and only the donor passes between devices.
        zero = xp.zeros_like(leaf, shape=())
        return xp.where(is_donor, leaf, zero).sum(-1, leaf.dtype, keepdims=True)

    return tree_where(onto, jax.tree.map(of_donor, state), state)


def take_chains(state: Any, chains: Int[Array, " chain"]) -> Any:
    def take(leaf: Array) -> Array:
        # A gather along the last axis would make XLA keep the state transposed all through warm-up.
        rows = jnp.arange(0, leaf.size, chains.size)[:, None]
        return leaf.ravel().at[rows + chains].get(mode="promise_in_bounds").reshape(leaf.shape)

    return jax.tree.map(take, state)
