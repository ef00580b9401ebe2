"""Uniform, normal, exponential and Gumbel noise."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxsample._core.arguments import as_key, as_shape, working_dtype
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random._bits import noise_from_bits
from jaxsample.random._transforms import (
    bits_to_exponential,
    bits_to_gumbel,
    bits_to_normal,
    bits_to_uniform,
)


def uniform(key: Array, shape: int | Sequence[int] = (), dtype: DTypeLike = float) -> Array:
    """Uniform draws in (0, 1): never 0 or 1, in any dtype.

    In float32 they reach down to 2**-33, and up to 1 - 2**-24.
    """
    return _draw(bits_to_uniform, as_key(key), as_shape(shape), _as_float_dtype(dtype))


def normal(key: Array, shape: int | Sequence[int] = (), dtype: DTypeLike = float) -> Array:
    """Standard normal draws, by inverting the CDF.

    Each tail reaches probability 2**-32 (6.2 sd) in float32, and 2**-64 in float64.
    """
    return _draw(bits_to_normal, as_key(key), as_shape(shape), _as_float_dtype(dtype))


def exponential(key: Array, shape: int | Sequence[int] = (), dtype: DTypeLike = float) -> Array:
    """Draws with density exp(-x): never 0, and from 2**-32 up to 22.2 in float32."""
    return _draw(bits_to_exponential, as_key(key), as_shape(shape), _as_float_dtype(dtype))


def gumbel(key: Array, shape: int | Sequence[int] = (), dtype: DTypeLike = float) -> Array:
    """Draws with CDF exp(-exp(-x)): from -3.1 up to 22.2 in float32."""
    return _draw(bits_to_gumbel, as_key(key), as_shape(shape), _as_float_dtype(dtype))


def _as_float_dtype(dtype: DTypeLike) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type; got {np.dtype(dtype)}.")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


@tuned_jit(static_argnums=(0, 2, 3))
def _draw(
    transform: Callable[[Array], Array], key: Array, shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    def rounded(bits: Array) -> Array:
        noise = transform(bits)
        if noise.dtype != dtype and transform in (bits_to_uniform, bits_to_exponential):
            # Rounding to half precision must not reach the ends of the support.
            limits = jnp.finfo(dtype)
            upper = 1 - float(limits.epsneg) if transform is bits_to_uniform else None
            noise = jnp.clip(noise, float(limits.smallest_subnormal), upper)
        return noise.astype(dtype)

    return noise_from_bits(rounded, key, shape, working_dtype(dtype))
