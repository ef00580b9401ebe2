"""Where chains start."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.trees import dimension_of, tree_where
from jaxsample.mcmc._checks.superchains import count_starts
from jaxsample.mcmc._flat import Layout, flatten
from jaxsample.mcmc._kernel import Kernel, LogDensity
from jaxsample.mcmc._tuning.stragglers import copy_chain

# Each try's radius: first the usual one, then ever smaller and larger ones, then `init` itself.
_RADII = np.array(
    [2.0] * 8 + [r for k in range(1, 25) for r in (2 * 0.5**k, 2.0, 2 * 1.3**k)] + [0.0]
)
NUM_TRIES = len(_RADII)


def scatter(
    key: Array, kernel: Kernel, target: LogDensity, centre: PyTree, num_chains: int, redraws: bool
) -> Any:
    """The kernel's state at starts around `centre`, redrawn where the density is zero or NaN.

    Without `redraws`, it is the first try alone, which compiles sooner.
    """
    is_lone = kernel.num_groups(dimension_of(centre), num_chains) == num_chains
    num_starts = count_starts(num_chains) if is_lone else num_chains
    leaves, structure = jax.tree.flatten(centre)
    real = [leaf[..., None] for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def state_at(attempt: Array) -> Any:
        moved = []
        if real:
            flat = flatten(real)
            shape = (len(flat), num_starts)
            offsets = 2 * random.uniform(random.fold_in(key, attempt), shape, flat.dtype) - 1
            radius = jnp.asarray(_RADII, flat.dtype)[attempt]
            if not is_lone:
                # Far from zero the offsets would round away, and an ensemble could never spread.
                radius *= jnp.maximum(1, 32 * np.finfo(flat.dtype).eps * abs(flat))
            if num_starts < num_chains:
                offsets = offsets[:, jnp.arange(num_chains) % num_starts]
            moved = Layout.of(real).unflatten(flat + radius * offsets)
        positions = [
            moved.pop(0)
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            else jnp.broadcast_to(leaf[..., None], (*leaf.shape, num_chains))
            for leaf in leaves
        ]
        return kernel.init(target, jax.tree.unflatten(structure, positions))

    def redraw(search: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        attempt, lacking, state = search
        state = tree_where(lacking, state_at(attempt), state)
        return attempt + 1, state.log_density == -jnp.inf, state

    first = jnp.zeros((), np.int32)
    if not redraws:
        return state_at(first)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(state_at, first))
    _, lacking, state = lax.while_loop(
        lambda search: (search[0] < NUM_TRIES) & search[1].any(),
        redraw,
        (first, jnp.ones(num_chains, bool), blank),
    )
    return copy_chain(state, jnp.argmin(lacking), lacking)
