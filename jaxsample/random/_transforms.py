"""Random words to real noise, using every bit for the tails.

A word is read as an odd signed integer. Its sign picks a side of the median, and its size is the
probability of lying further out. Floats are dense near zero, so both tails keep all the bits.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, Float32, UInt

from jaxsample._core.elementary import polynomial

# Minimax fits, lowest power first. With p the two-sided tail probability and
# w = -log2(p (2 - p)) in [0, 31], the normal quantile is (1 - p) N(w) / D(w) to 1.2e-7.
_NUMERATOR = (1.25331428, 0.313596676, 0.0431636566, 0.00395520928, 2.3074254e-4, 4.68548194e-6)
_DENOMINATOR = (1.0, 0.0687503592, 0.0156973264, 7.59467122e-4, 3.91920103e-5, 1.6130463e-7)
# log2(1 + r) / r, for 1 + r within a factor of sqrt(2) of 1, to 1.1e-6.
_LOG2 = (
    1.44269645,
    -0.721363576,
    0.480626765,
    -0.359371629,
    0.295699569,
    -0.269320393,
    0.171624605,
)
_SQRT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))


def bits_to_uniform(bits: UInt[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Uniform noise in the open interval (0, 1), from the words of `bits`."""
    width = 8 * bits.dtype.itemsize
    dtype = np.dtype(f"float{width}")
    unit = (bits.astype(dtype) + 0.5) * 2.0**-width
    return jnp.minimum(unit, 1 - np.finfo(dtype).epsneg)


def bits_to_normal(bits: UInt[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Standard normal noise, from the words of `bits`."""
    signed = signed_tail(bits)
    # Rounding may give 1; the median itself is left out, so that no draw is exactly zero.
    tail = jnp.minimum(jnp.abs(signed), 1 - np.finfo(signed.dtype).epsneg)
    if tail.dtype == np.float64:
        return jnp.copysign(ndtri(tail / 2), signed)
    w = -_log2(tail * (2 - tail))
    size = (1 - tail) * polynomial(_NUMERATOR, w) / polynomial(_DENOMINATOR, w)
    return jnp.copysign(size, signed)


def bits_to_exponential(bits: UInt[Array, "*shape"]) -> Float[Array, "*shape"]:
    signed = signed_tail(bits)
    tail = jnp.abs(signed) / 2
    return -jnp.where(signed > 0, jnp.log(tail), jnp.log1p(-tail))


def bits_to_gumbel(bits: UInt[Array, "*shape"]) -> Float[Array, "*shape"]:
    return -jnp.log(bits_to_exponential(bits))


def signed_tail(bits: Array) -> Array:
    """Uniform on [-1, 1] and never zero."""
    width = 8 * bits.dtype.itemsize
    odd = lax.bitcast_convert_type(bits | 1, np.dtype(f"int{width}"))
    return odd.astype(f"float{width}") * 2.0 ** (1 - width)


def _log2(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """For positive normal numbers only: skipping the special cases halves the work."""
    shifted = lax.bitcast_convert_type(x, np.int32) - _SQRT_HALF_BITS
    mantissa = lax.bitcast_convert_type((shifted & 0x7FFFFF) + _SQRT_HALF_BITS, np.float32)
    return (shifted >> 23).astype(np.float32) + (mantissa - 1) * polynomial(_LOG2, mantissa - 1)
