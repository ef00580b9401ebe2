"""Where chains start, and where stragglers start again."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxsample import random
from jaxsample.mcmc._flat import Layout, flatten
from jaxsample.mcmc._kernel import Kernel, LogDensity

NUM_SUPERCHAINS = 16
# Each try's radius: first the usual one, then ever smaller and larger ones, then `init` itself.
_RADII = np.array(
    [2.0] * 8 + [r for k in range(1, 25) for r in (2 * 0.5**k, 2.0, 2 * 1.3**k)] + [0.0]
)
NUM_TRIES = len(_RADII)
_MOST_INTERVALS_BEHIND = 2


def superchains_of(num_chains: int) -> np.ndarray | None:
    """Each scattered chain's superchain, whose start it shares; None if chains are too few."""
    return np.arange(num_chains) % NUM_SUPERCHAINS if num_chains >= 2 * NUM_SUPERCHAINS else None


def scatter(key: Array, kernel: Kernel, target: LogDensity, centre: PyTree, num_chains: int) -> Any:
    """The kernel's state at starts around `centre`, redrawn where the density is zero or NaN."""
    groups = _groups(num_chains)
    leaves, structure = jax.tree.flatten(centre)
    real = [leaf[..., None] for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def state_at(attempt: Array) -> Any:
        moved = []
        if real:
            flat = flatten(real)
            shape = (len(flat), int(groups.max()) + 1)
            offsets = 2 * random.uniform(random.fold_in(key, attempt), shape, flat.dtype) - 1
            radius = jnp.asarray(_RADII, flat.dtype)[attempt]
            moved = Layout.of(real).unflatten(flat + radius * offsets[:, groups])
        positions = [
            moved.pop(0)
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            else jnp.broadcast_to(leaf[..., None], (*leaf.shape, num_chains))
            for leaf in leaves
        ]
        return kernel.init(target, jax.tree.unflatten(structure, positions))

    def redraw(search: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        attempt, lacking, state = search
        state = jax.tree.map(lambda a, b: jnp.where(lacking, a, b), state_at(attempt), state)
        return attempt + 1, state.log_density == -jnp.inf, state

    first = jnp.zeros((), np.int32)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(state_at, first))
    _, lacking, state = lax.while_loop(
        lambda search: (search[0] < NUM_TRIES) & search[1].any(),
        redraw,
        (first, jnp.ones(num_chains, bool), blank),
    )
    return _take(state, jnp.where(lacking, jnp.argmin(lacking), jnp.arange(num_chains)))


def restart_stragglers(state: Any, earlier: Float[Array, " chain"]) -> Any:
    """Move chains out of regions whose mass is negligible, onto better chains.

    A region is left only if it would hold under e**-25 of the mass even were it 150 times wider
    in every dimension, and a chain only if it has hardly climbed since its `earlier` log density.
    Any other chain stays, as its disagreement is evidence of a second mode.
    """
    dimension = sum(leaf[..., 0].size for leaf in jax.tree.leaves(state.position))
    deficit = state.log_density.max() - state.log_density
    good = deficit <= 25 + 5 * dimension
    stuck = ~good & (deficit > _MOST_INTERVALS_BEHIND * (state.log_density - earlier))
    return _take(state, jnp.where(stuck, _donors(good), jnp.arange(good.size)))


def _donors(good: Bool[Array, " chain"]) -> Int[Array, " chain"]:
    """One good chain per superchain, its own if it has one, so that superchains stay unmixed."""
    groups = _groups(good.size)
    index = np.arange(groups.max() + 1)
    members = (index[:, None] == groups) & good
    own, has_good = members.argmax(1), members.any(1)
    distance = jnp.where(has_good, (index - index[:, None]) % len(index), len(index))
    return own[distance.argmin(1)][groups]


def _groups(num_chains: int) -> np.ndarray:
    superchains = superchains_of(num_chains)
    return np.arange(num_chains) if superchains is None else superchains


def _take(state: Any, chains: Int[Array, " chain"]) -> Any:
    def take(leaf: Array) -> Array:
        # A gather along the last axis would make XLA keep the state transposed all through warm-up.
        rows = jnp.arange(0, leaf.size, chains.size)[:, None]
        return leaf.ravel().at[rows + chains].get(mode="promise_in_bounds").reshape(leaf.shape)

    return jax.tree.map(take, state)
