"""Running sums of integers."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Integer

from jaxsample._core.platform import on_cpu


def running_sum(values: Integer[Array, " n"]) -> Integer[Array, " n"]:
    """`cumsum` that wraps around. On a CPU, a plain loop is five times faster than XLA's own."""
    return _by_loop(values) if on_cpu() else jnp.cumsum(values, dtype=values.dtype)


@jax.custom_batching.custom_vmap
def _by_loop(values: Array) -> Array:
    def add(total: Array, value: Array) -> tuple[Array, Array]:
        return total + value, total + value

    return lax.scan(add, jnp.zeros_like(values, shape=()), values, unroll=8)[1]


@_by_loop.def_vmap
def _rows_end_to_end(size: int, is_mapped: list[bool], rows: Array) -> tuple[Array, bool]:
    """XLA compiles the loop as one only while it adds single numbers."""
    sums = _by_loop(rows.ravel()).reshape(rows.shape)
    return sums - (sums[..., :1] - rows[..., :1]), is_mapped[0]
