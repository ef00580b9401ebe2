"""Raw random words, and new keys."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_key, as_shape, working_dtype
from jaxsample._core.platform import on_cpu
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random._threefry import IMPLEMENTATION, encrypt, is_fused, require_countable, words

# Below this many words, storing them costs more than the generator does.
_FEWEST_PAIRED = 1024
_MOST_IN_CACHE = 2**19
# XLA shares whole rows among threads. A loop over pairs that it splits unevenly is not vectorised.
_ROW = 128


def bits(key: Array, shape: int | Sequence[int] = (), dtype: DTypeLike = float) -> Array:
    """Random unsigned words, as wide as noise of `dtype` needs: 64 bits for float64, else 32.

    A kernel that needs several kinds of noise draws one block of words, and passes slices of it
    to `bits_to_normal` and `bits_to_uniform`. That compiles the generator once.
    """
    return _stored_bits(as_key(key), as_shape(shape), working_dtype(dtype))


def split(key: Array, shape: int | Sequence[int] = 2) -> Array:
    """New `threefry2x32` keys, which all of `jax.random` accepts, from a key of any kind.

    For JAX's default keys this equals `jax.random.split`, and is faster on a CPU.
    """
    return _split(as_key(key), as_shape(shape))


def fold_in(key: Array, index: ArrayLike) -> Array:
    """The key `split(key, n)[index]`, for any n. Never both split and fold one key."""
    return _fold_in(as_key(key), index)


def fused_bits(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """`bits` for a single consumer, into which the generator fuses."""
    high, low = words(key, shape)
    if dtype.itemsize == 8:
        return (high.astype(np.uint64) << 32) | low.astype(np.uint64)
    return high ^ low


def separate_bits(key: Array, count: int, size: int, dtype: np.dtype) -> list[Array]:
    """`count` arrays of `fused_bits` for one consumer. Two share each run of the cipher."""
    num_pairs = count // 2 if dtype.itemsize == 4 else 0
    keys = list(split(key, count - num_pairs))
    paired = [word for own in keys[:num_pairs] for word in words(own, (size,))]
    return paired + [noise_from_bits(lambda x: x, own, (size,), dtype) for own in keys[num_pairs:]]


def noise_from_bits(
    transform: Callable[[Array], Array], key: Array, shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    """`transform` of `bits`, word by word.

    A large block uses both words of each run of the cipher. That halves a CPU's work only in a loop
    that writes them side by side, so there the block is stored. Under a fused key the loop runs
    along the batch, and would gain nothing.
    """
    size = math.prod(shape)
    is_large, num_rows = size > _MOST_IN_CACHE, -(-size // _ROW)
    if dtype.itemsize == 8 or size < _FEWEST_PAIRED or is_fused(key) or (is_large and size % _ROW):
        return transform(fused_bits(key, shape, dtype))
    require_countable(shape)
    if not on_cpu():
        # The same words in one pass. A thread takes neighbours, which share their run.
        places = lax.iota(np.uint32, size).reshape(shape)
        even, odd = encrypt(key, places >> 1)
        return transform(jnp.where(places & 1, odd, even))
    pairs = _side_by_side(*words(key, (num_rows, _ROW // 2)))
    if is_large:
        # A little slower, but it touches no second array.
        return materialize(transform(pairs)).reshape(shape)
    return transform(materialize(pairs).ravel()[:size].reshape(shape))


@tuned_jit(static_argnums=(1, 2))
def _stored_bits(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    # Without the barrier, XLA runs the generator again inside each consumer.
    return lax.optimization_barrier(noise_from_bits(lambda bits: bits, key, shape, dtype))


@tuned_jit(static_argnums=1)
def _split(key: Array, shape: tuple[int, ...]) -> Array:
    return _as_keys(*words(key, shape))


@tuned_jit()
def _fold_in(key: Array, index: ArrayLike) -> Array:
    return _as_keys(*encrypt(key, jnp.asarray(index).astype(np.uint32)))


def _as_keys(high: Array, low: Array) -> Array:
    data = lax.optimization_barrier(_side_by_side(high, low))
    return jax.random.wrap_key_data(data, impl=IMPLEMENTATION)


def _side_by_side(high: Array, low: Array) -> Array:
    # A select keeps both words in one fused loop; stacking them would run the rounds twice.
    return jnp.where(np.array([True, False]), high[..., None], low[..., None])
