"""Step sizes that reach a target acceptance rate."""

import jax.numpy as jnp
from jaxtyping import Array, Float

# Until this share of warm-up, each chain finds its own step size, so that none is left stuck
# where the target is steep. From then on all share one.
SEARCH_SHARE = 0.37
_LIMIT = 1e10


def adapt_step_size(
    step_size: Float[Array, " chain"],
    own_change: Float[Array, " chain"],
    shared_change: Float[Array, ""],
    progress: Array,
) -> tuple[Float[Array, " chain"], Float[Array, ""]]:
    """Apply changes of the logarithm: each chain's own while searching, then the shared one.

    It also gives the new mean, found so that it does not wait for the shared change to be pooled.
    """
    own, shared = step_size * jnp.exp(own_change), step_size.mean() * jnp.exp(shared_change)
    sizes, mean = (
        jnp.clip(jnp.where(progress < SEARCH_SHARE, early, shared), 1 / _LIMIT, _LIMIT)
        for early in (own, own.mean())
    )
    return sizes.astype(step_size.dtype), mean.astype(step_size.dtype)


def learning_rate(progress: Array, num_chains: int) -> Array:
    """Falls toward the end of warm-up, and further when few chains make each step noisy."""
    final = min(0.3, 0.012 * num_chains**0.5)
    return final + (min(1.0, 10 * final) - final) * jnp.maximum(1 - progress / 0.9, 0)
