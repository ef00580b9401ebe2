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
) -> Float[Array, " chain"]:
    """Apply changes of the logarithm: each chain's own while searching, then the shared one."""
    own, shared = step_size * jnp.exp(own_change), step_size.mean() * jnp.exp(shared_change)
    updated = jnp.where(progress < SEARCH_SHARE, own, shared)
    return jnp.clip(updated, 1 / _LIMIT, _LIMIT).astype(step_size.dtype)


def learning_rate(progress: Array, num_chains: int) -> Array:
    """Falls toward the end of warm-up, and further when few chains make each step noisy."""
    final = min(0.3, 0.012 * num_chains**0.5)
    return final + (min(1.0, 10 * final) - final) * jnp.maximum(1 - progress / 0.9, 0)
