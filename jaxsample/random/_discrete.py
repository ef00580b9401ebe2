"""Integers and Bernoulli masks, each from 64 random bits."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_key, is_concrete, shape_for, working_dtype
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random._threefry import words


def integers(
    key: Array, lower: ArrayLike, upper: ArrayLike, shape: int | Sequence[int] | None = None
) -> Array:
    """Uniform int32 draws from `lower` to `upper - 1`; each has its probability to within 2**-64.

    The bounds broadcast to `shape`, which defaults to their own. Traced bounds that leave no
    integer, or do not fit int32, give -1.
    """
    for name, bound in (("lower", lower), ("upper", upper)):
        if not jnp.issubdtype(jnp.result_type(bound), jnp.integer):
            raise TypeError(f"{name} must be an integer; got {jnp.result_type(bound)}.")
        if is_concrete(bound) and not np.all(_fits_int32(np.asarray(bound))):
            raise ValueError(f"{name} must fit in int32; got {bound}.")
    if is_concrete((lower, upper)) and np.any(np.asarray(lower) >= np.asarray(upper)):
        raise ValueError(f"lower must be less than upper; got {lower} and {upper}.")
    return _integers(
        as_key(key), lower, upper, shape_for("The bounds", shape, np.shape(lower), np.shape(upper))
    )


def bernoulli(key: Array, p: ArrayLike = 0.5, shape: int | Sequence[int] | None = None) -> Array:
    """A mask that is true with probability `p`, to within 2**-64, so rare events keep their rate.

    `p` broadcasts to `shape`, which defaults to its own. A traced `p` outside [0, 1] gives False.
    """
    if is_concrete(p) and not np.all((np.asarray(p) >= 0) & (np.asarray(p) <= 1)):
        raise ValueError(f"p must be a probability, from 0 to 1; got {p}.")
    return _bernoulli(as_key(key), p, shape_for("p", shape, np.shape(p)))


def _fits_int32(bound: Array | np.ndarray) -> Array | np.ndarray:
    narrow = bound.astype(np.int32)
    return (narrow.astype(bound.dtype) == bound) & ((narrow < 0) == (bound < 0))


def high_word(a: Array, b: Array) -> Array:
    """The upper 32 bits of a product. JAX 0.11 cannot compile `lax.mulhi` for several devices."""
    (a_high, a_low), (b_high, b_low) = ((word >> 16, word & 0xFFFF) for word in (a, b))
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def scale_words(high: Array, low: Array, span: Array) -> tuple[Array, Array]:
    """`span` times a 64-bit fraction: the whole part, and the 32 bits after the point."""
    span = jnp.broadcast_to(span, high.shape)
    middle = high * span
    fraction = middle + high_word(low, span)
    return high_word(high, span) + (fraction < middle).astype(np.uint32), fraction


@tuned_jit(static_argnums=3)
def _integers(key: Array, lower: ArrayLike, upper: ArrayLike, shape: tuple[int, ...]) -> Array:
    lower, upper = jnp.asarray(lower), jnp.asarray(upper)
    fits = _fits_int32(lower) & _fits_int32(upper)
    lower, upper = lower.astype(np.int32), upper.astype(np.int32)
    offset, _ = scale_words(*words(key, shape), (upper - lower).astype(np.uint32))
    return jnp.where(fits & (lower < upper), lower + offset.astype(np.int32), -1)


@tuned_jit(static_argnums=2)
def _bernoulli(key: Array, p: ArrayLike, shape: tuple[int, ...]) -> Array:
    p = jnp.asarray(p, working_dtype(jax.dtypes.result_type(p, float)))
    # Scaling by a power of two is exact, so these are the first 64 binary digits of p.
    scaled = p * 2.0**32
    whole = jnp.floor(scaled)
    p_high, p_low = whole.astype(np.uint32), ((scaled - whole) * 2.0**32).astype(np.uint32)
    high, low = words(key, shape)
    below = (high < p_high) | ((high == p_high) & (low < p_low))
    return (p == 1) | (below & (p > 0) & (p < 1))
