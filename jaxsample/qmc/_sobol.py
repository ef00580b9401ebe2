"""Sobol points, with the direction numbers of Joe and Kuo (2008); see NOTICE."""

import functools
from importlib import resources
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt32

from jaxsample import random
from jaxsample._core.arguments import as_count, as_key, as_wide_dtype
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit

MOST_DIMENSIONS = 21_201
MOST_POINTS = 2**31
_BITS = 32
_SCRAMBLE_ROUNDS = 3
# Even, so that a digit only ever changes later ones.
_MIXERS = np.array([0x6A09E668, 0xBB67AE86, 0x3C6EF372], np.uint32)


def sobol(key: Array | None, num_points: int, dim: int = 1, dtype: DTypeLike = float) -> Array:
    """The first points of a Sobol sequence, shaped points x dim. A power of two is most even.

    A key scrambles them as Owen (1995) does, with a hash in place of stored permutations; they
    then lie strictly inside the cube. With `key=None` they are the plain sequence, from 0.

    >>> sobol(None, 4, 2).tolist()
    [[0.0, 0.0], [0.5, 0.5], [0.75, 0.25], [0.25, 0.75]]
    """
    count = as_count("num_points", num_points, maximum=MOST_POINTS)
    table = directions(as_count("dim", dim, maximum=MOST_DIMENSIONS))
    return _sobol(None if key is None else as_key(key), table, count, as_wide_dtype(dtype))


@functools.lru_cache(maxsize=16)
def directions(dim: int) -> np.ndarray:
    """Shaped bit x dim, with each number's first binary digit in its lowest bit."""
    with (
        resources.files(__package__).joinpath("joe_kuo.npz").open("rb") as file,
        np.load(file) as data,
    ):
        polynomials, initial = (
            data[name][:dim].astype(np.int64) for name in ("polynomials", "initial")
        )
    degrees, axes = np.log2(polynomials).astype(int), np.arange(dim)
    m = np.ones((_BITS, dim), np.int64)
    for j in range(1, _BITS):
        recurred = m[np.maximum(j - degrees, 0), axes]
        for lag in range(1, min(j, degrees.max()) + 1):
            has_term = (lag <= degrees) & (polynomials >> np.maximum(degrees - lag, 0) & 1 == 1)
            recurred ^= has_term * (m[j - lag] << lag)
        m[j] = np.where(j < degrees, initial[:, min(j, initial.shape[1] - 1)], recurred)
    return _reversed((m << np.arange(_BITS - 1, -1, -1)[:, None]).astype(np.uint32))


def digits_of(
    table: UInt32[Array, "bit dim"], index: UInt32[Array, " n"]
) -> UInt32[Array, "dim n"]:
    """Points' digits, first digit lowest. Those of `a ^ b` are those of `a`, xor those of `b`."""
    gray = index ^ (index >> 1)
    is_set = (gray >> np.arange(_BITS, dtype=np.uint32)[:, None]) & 1
    return materialize(
        lax.reduce(table[:, :, None] * is_set[:, None], np.uint32(0), lax.bitwise_xor, (0,))
    )


def scramble_seeds(key: Array, shape: tuple[int, ...]) -> UInt32[Array, "round 2 ..."]:
    return materialize(random.bits(key, (_SCRAMBLE_ROUNDS, 2, *shape), np.float32))


def scrambled_points(digits: Array, seeds: Array, dtype: np.dtype) -> Float[Array, "..."]:
    # Carries run from low bits to high, so each digit's flip depends on the digits before it.
    for mixer, (multiplier, offset) in zip(_MIXERS, seeds, strict=True):
        digits = (digits ^ (digits * mixer)) * (multiplier | 1) + offset
    fraction = _reversed(digits)
    if dtype == np.float64:
        later = (digits ^ (digits >> 15)) * (seeds[0, 0] | 1) + seeds[0, 1]
        return (fraction + ((later >> 12) + 0.5) * 2.0**-20) * 2.0**-32
    # Rounding to odd has no bias, and never reaches the edge of a cell.
    dropped = np.uint32(0xFF) >> lax.clz(fraction)
    return ((fraction & ~dropped) | (dropped + 1)).astype(dtype) * 2.0**-32


@tuned_jit(static_argnums=(2, 3))
def _sobol(key: Array | None, table: Any, count: int, dtype: np.dtype) -> Array:
    # Every point is one from a short run, xor the first of its own run.
    dim, run = table.shape[1], 1 << (count.bit_length() + 1) // 2
    starts = digits_of(table, lax.iota(np.uint32, -(-count // run)) * run).T
    within = digits_of(table, lax.iota(np.uint32, run)).T
    # Some points side by side in each line, since a line of a few dimensions does not vectorise.
    side = min(run, 32 if dim < 64 else 1)
    starts, within = materialize((jnp.tile(starts, side)[:, None], within.reshape(-1, side * dim)))
    digits = starts ^ within
    if key is None:
        points = jnp.minimum(_reversed(digits).astype(dtype) * 2.0**-32, 1 - np.finfo(dtype).epsneg)
    else:
        points = scrambled_points(
            digits, materialize(jnp.tile(scramble_seeds(key, (dim,)), side)), dtype
        )
    return points.reshape(-1, dim)[:count]


def _reversed(words: Any) -> Any:
    """The bits of each word in the opposite order, for NumPy or JAX arrays."""
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        words = ((words >> shift) & mask) | ((words & mask) << shift)
    return (words >> 16) | (words << 16)
