"""Random words to real noise, using every bit for the tails.

A word is read as an odd signed integer. Its sign picks a side of the median, and its size is the
probability of lying further out. Floats are dense near zero, so both tails keep all the bits.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, Shaped, UInt

from jaxsample._core.numerics.elementary import half_normal_quantile, log
from jaxsample._core.platform import on_cpu


def bits_to_uniform(bits: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Uniform noise in the open interval (0, 1), from the words of `bits`."""
    if bits.dtype.kind != "u":
        raise TypeError(f"bits must be unsigned, as js.random.bits gives them; got {bits.dtype}.")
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
    return jnp.copysign(half_normal_quantile(1 - tail, tail), signed)


def bits_to_exponential(bits: UInt[Array, "*shape"]) -> Float[Array, "*shape"]:
    signed = signed_tail(bits)
    tail = jnp.abs(signed) / 2
    return -jnp.where(signed > 0, jnp.log(tail), jnp.log1p(-tail))


def bits_to_gumbel(bits: UInt[Array, "*shape"]) -> Float[Array, "*shape"]:
    if bits.dtype.itemsize == 8 or not on_cpu():
        return -jnp.log(bits_to_exponential(bits))
    signed = signed_tail(bits)
    tail = jnp.abs(signed) / 2
    uniform, less_one = jnp.where(signed > 0, tail, 1 - tail), jnp.where(signed > 0, -1, -tail)
    exponential = -log(uniform, less_one)
    noise = -log(exponential, exponential - 1)
    # Never taken. A select keeps all the above out of YNNPACK, which would store its parts.
    return jnp.where(signed == 0, 0, noise)


def bits_to_logistic(bits: UInt[Array, "*shape"]) -> Float[Array, "*shape"]:
    signed = signed_tail(bits)
    tail = jnp.abs(signed)
    return jnp.copysign(jnp.log((2 - tail) / tail), signed)


def signed_tail(bits: Array) -> Array:
    """Uniform on [-1, 1] and never zero."""
    width = 8 * bits.dtype.itemsize
    odd = lax.bitcast_convert_type(bits | 1, np.dtype(f"int{width}"))
    return odd.astype(f"float{width}") * 2.0 ** (1 - width)
