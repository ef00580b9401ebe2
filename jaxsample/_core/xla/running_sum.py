"""Running sums of integers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Integer

from jaxsample._core.platform import on_cpu
from jaxsample._core.trees import read_row, write_row

# With twelve, XLA no longer compiles the loop as one, and it is a hundred times slower.
_AT_A_TIME = 8


def running_sum(values: Integer[Array, " n"]) -> Integer[Array, " n"]:
    """`cumsum` that wraps around. On a CPU, a plain loop is five times faster than XLA's own."""
    if on_cpu() and not isinstance(values, np.ndarray):
        return _by_loop(values)
    return values.cumsum(dtype=values.dtype)


@jax.custom_batching.custom_vmap
def _by_loop(values: Array) -> Array:
    """In place, so that no second array is cleared and filled."""

    def add(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, rows = carry
        sums = list(itertools.accumulate(read_row(rows, turn), initial=total))[1:]
        return sums[-1], write_row(rows, turn, jnp.stack(sums))

    if not len(values):
        return values
    rows = jnp.pad(values, (0, -len(values) % _AT_A_TIME)).reshape(-1, _AT_A_TIME)
    _, rows = lax.fori_loop(0, len(rows), add, (jnp.zeros_like(values, shape=()), rows))
    return rows.ravel()[: len(values)]


@_by_loop.def_vmap
def _rows_end_to_end(size: int, is_mapped: list[bool], rows: Array) -> tuple[Array, bool]:
    """XLA compiles the loop as one only while it adds single numbers."""
    sums = _by_loop(rows.ravel()).reshape(rows.shape)
    return sums - (sums[..., :1] - rows[..., :1]), is_mapped[0]
