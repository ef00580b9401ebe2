"""Where chains that have fallen far behind start again."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsample._core.numerics.namespace import namespace_of, while_loop
from jaxsample._core.trees import tree_where
from jaxsample.mcmc._checks.superchains import count_starts

_MOST_INTERVALS_BEHIND = 2
# With a gradient, a region is taken to be at most e to this power wider in each dimension.
_MOST_LOG_WIDTH = 12


def restart_stragglers(state: Any, earlier: Float[Array, " chain"]) -> Any:
    """Move chains out of regions whose mass is negligible, onto better chains."""
    return copy_better_chains(state, *stragglers(state, earlier))


def copy_better_chains(state: Any, good: Any, stuck: Any) -> Any:
    """Each superchain has one donor, its own if it has a good chain, so that they stay unmixed."""
    xp = namespace_of(good)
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

    A region is left only if it would hold under e**-25 of the mass even were it 150 times wider
    in every dimension, and if no gradient shows it to be wider still. Any other chain stays, as its
    disagreement is evidence of a second mode.
    """
    dimension = sum(leaf[..., 0].size for leaf in jax.tree.leaves(state.position))
    good = state.log_density.max() - state.log_density <= 25 + 5 * dimension
    stuck = ~good & has_stalled(state, earlier)
    if getattr(state, "gradient", None) is not None:
        stuck &= log_mass_gaps(state)[0] > 0
    return good, stuck


def has_stalled(state: Any, earlier: Any) -> Any:
    """Whether each chain has hardly climbed toward the best since its `earlier` log density."""
    deficit = state.log_density.max() - state.log_density
    return deficit > _MOST_INTERVALS_BEHIND * (state.log_density - earlier)


def margin(dimension: int) -> float:
    """The log of a ratio of masses that is negligible, even for modes that are far from normal."""
    return 20 + dimension / 2


def log_mass_gaps(state: Any) -> tuple[Any, Any]:
    """How far each region's log mass may be past the `margin`; and the chains near the best.

    A slope is about 1 / width.
    """
    xp, size = namespace_of(state.log_density), state.log_density.size
    slopes = abs(xp.concatenate([x.reshape(-1, size) for x in jax.tree.leaves(state.gradient)]))
    gaps = state.log_density.max() - state.log_density - margin(len(slopes))
    good = gaps <= 0
    usual = xp.where(good, slopes, 0).sum(1, keepdims=True) / good.sum(dtype=slopes.dtype)
    return gaps - xp.clip(xp.nan_to_num(xp.log(usual / slopes)), 0, _MOST_LOG_WIDTH).sum(0), good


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
