"""One point in each cell of a grid, or in each slice of every axis."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt32

from jaxsample import random
from jaxsample._core.arguments import as_count, as_key, as_wide_dtype
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random._shared import fused_bits, high_word

MOST_POINTS = 2**28
# Two points meet in a round with even odds, so any pair stays related once in 2**24 shuffles.
_SHUFFLE_ROUNDS = 24


def stratified(
    key: Array, num_points: int | Sequence[int], dim: int | None = None, dtype: DTypeLike = float
) -> Array:
    """One uniform point in each cell of a grid, shaped points x dim, in the order of the cells.

    Args:
        num_points: a number m**dim, or the number of cells along each axis.
        dim: 1 unless it is given, or follows from `num_points`.
    """
    if isinstance(num_points, Sequence):
        cells = tuple(as_count("Each size in num_points", size) for size in num_points)
        if dim not in (None, len(cells)) or not cells:
            raise ValueError(f"num_points must give one size for each axis; got {cells}.")
    else:
        count, dim = as_count("num_points", num_points), as_count("dim", 1 if dim is None else dim)
        cells = (min(grid_within(count, dim)),) * dim
        if math.prod(cells) != count:
            raise ValueError(
                f"num_points must be a whole number to the power {dim}, such as "
                f"{math.prod(cells)} or {(cells[0] + 1) ** dim}; got {count}. Or give the cells "
                "along each axis, or use latin_hypercube, which takes any number."
            )
    as_count("num_points", math.prod(cells), maximum=MOST_POINTS)
    return _stratified(as_key(key), cells, as_wide_dtype(dtype))


def latin_hypercube(key: Array, num_points: int, dim: int = 1, dtype: DTypeLike = float) -> Array:
    """Points x dim, with one point in each of the `num_points` slices of every axis.

    McKay, Beckman and Conover (1979).
    """
    count = as_count("num_points", num_points, maximum=MOST_POINTS)
    return _latin_hypercube(as_key(key), count, as_count("dim", dim), as_wide_dtype(dtype))


def grid_within(num_points: int, dim: int) -> tuple[int, ...]:
    """The cells along each axis of a nearly cubic grid, with over half of `num_points` cells."""
    side = round(num_points ** (1 / dim))
    side -= side**dim > num_points
    longer = 0
    while (side + 1) ** (longer + 1) * side ** (dim - longer - 1) <= num_points:
        longer += 1
    return (side + 1,) * longer + (side,) * (dim - longer)


def grid_points(
    noise: Array, cells: tuple[int, ...], index: UInt32[Array, " n"]
) -> Float[Array, "dim *copies n"]:
    """The points of the cells `index`, from random words shaped like the result."""
    # Dividing by one constant at a time vectorises.
    along = [
        lax.rem(lax.div(index, np.uint32(math.prod(cells[axis + 1 :]))), np.uint32(size))
        for axis, size in enumerate(cells)
        if size > 1
    ]
    lines = materialize(jnp.stack([0 * index, *along]))
    sizes = np.array(cells).reshape(-1, *[1] * (noise.ndim - 1))
    line_of_axis = np.cumsum(sizes > 1) * (sizes.ravel() > 1)
    return _inside(lines[line_of_axis].reshape(*sizes.shape[:-1], -1), sizes, noise)


def hypercube_points(
    key: Array, noise: Array, count: int, index: UInt32[Array, " n"]
) -> Float[Array, "*axes n"]:
    """Points `index` of the hypercubes that `key` decides, from words shaped like the result."""
    return _inside(_shuffled(key, index, count, noise.shape[:-1]), np.array(count), noise)


@tuned_jit(static_argnums=(1, 2))
def _stratified(key: Array, cells: tuple[int, ...], dtype: np.dtype) -> Array:
    count = math.prod(cells)
    return grid_points(
        fused_bits(key, (len(cells), count), dtype), cells, lax.iota(np.uint32, count)
    ).T


@tuned_jit(static_argnums=(1, 2, 3))
def _latin_hypercube(key: Array, count: int, dim: int, dtype: np.dtype) -> Array:
    order_key, noise_key = random.split(key)
    noise = fused_bits(noise_key, (dim, count), dtype)
    return hypercube_points(order_key, noise, count, lax.iota(np.uint32, count)).T


def _inside(cell: Array, size: np.ndarray, noise: Array) -> Array:
    """A uniform point from `cell / size` to `(cell + 1) / size`, which rounding cannot leave."""
    if noise.dtype == np.uint64:
        point = (cell + random.bits_to_uniform(noise)) / size.astype(float)
        return jnp.minimum(point, jnp.nextafter((cell + 1) / size.astype(float), 0))
    # In units of 2**-32. The start is at most 2 short, from the 64-bit reciprocal of the size.
    reciprocal = np.uint64(2**64 - 1) // size.astype(np.uint64)
    halves = (reciprocal >> 32).astype(np.uint32), reciprocal.astype(np.uint32)
    cell, noise, width, rest = jnp.broadcast_arrays(cell, noise, *halves)
    first = cell * width + high_word(cell, rest) + 2
    exact = first + high_word(noise, width - 2)
    point = jnp.minimum(exact.astype(np.float32), 2.0**32 - 256)
    rounded = point.astype(np.uint32)
    inward = (rounded < first).astype(np.int32) - (rounded > first + width - 3)
    point = lax.bitcast_convert_type(lax.bitcast_convert_type(point, np.int32) + inward, np.float32)
    return jnp.minimum(point * 2.0**-32, 1 - 2.0**-24)


def _shuffled(key: Array, index: Array, count: int, shape: tuple[int, ...]) -> Array:
    """Where random permutations send `index`, without storing them.

    The swap-or-not shuffle of Hoang, Morris and Rogaway (2012): each round pairs x with k - x,
    and tosses one coin for each pair.
    """
    pivot_key, salt_key = random.split(key)
    pivots = random.integers(pivot_key, 0, count, (_SHUFFLE_ROUNDS + 1, *shape, 1)).astype(
        np.uint32
    )
    salts = random.bits(salt_key, (_SHUFFLE_ROUNDS, 2, *shape, 1), np.float32)

    pivots, salts = materialize((pivots, salts))

    def partner(pivot: Array, x: Array) -> Array:
        return pivot - x + jnp.where(pivot < x, np.uint32(count), 0)

    def swap_or_not(x: Array, secrets: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, (multiplier, offset) = secrets
        other = partner(pivot, x)
        coin = jnp.maximum(x, other) * (multiplier | 1) + offset
        coin = (coin ^ (coin >> 16)) * np.uint32(0x9E3779B1)
        return jnp.where(coin >> 31 == 1, other, x), None

    # The first reflection alone makes each point's place exactly uniform.
    start = partner(pivots[0], jnp.minimum(index, count - 1))
    return lax.scan(swap_or_not, start, (pivots[1:], salts))[0]
