"""Draws by inverting a CDF."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.arguments import (
    Shape,
    as_key,
    as_real,
    as_shape,
    as_wide_dtype,
    is_finite,
    is_positive,
    require,
    shape_for,
)
from jaxsample._core.batches import widest_array
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample._core.trees import tree_where
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random import bits_to_uniform
from jaxsample.random._shared import bits_to_exponential, fused_bits, signed_tail


def inverse_cdf(
    key: Array,
    quantile: Callable[[Array], PyTree],
    shape: int | Sequence[int] = (),
    *,
    upper_quantile: Callable[[Array], PyTree] | None = None,
    dtype: DTypeLike = float,
) -> PyTree:
    """Draws `quantile(u)`, for uniform u that is never 0 or 1.

    In float32, u reaches down to 2**-33 but up only to 1 - 2**-24, which cuts the upper tail.

    Args:
        quantile: a function of one u.
        upper_quantile: `quantile(1 - q)`, written as a function of q. It then gives the upper
            half of the draws, whose tail reaches as far as the lower one.
    """
    u = jax.ShapeDtypeStruct((), as_wide_dtype(dtype))
    lower = trace_function("quantile", quantile, u)
    upper = None if upper_quantile is None else trace_function("upper_quantile", upper_quantile, u)
    return _inverse_cdf(as_key(key), lower, upper, as_shape(shape), u.dtype)


def exponential(key: Array, rate: Any = 1.0, shape: int | Sequence[int] | None = None) -> Array:
    """Draws with CDF 1 - exp(-rate x), with both tails to probability 2**-32.

    `rate` broadcasts to `shape`, which defaults to its own. A bad traced rate gives NaN.
    """
    _refuse_shape_as("rate", rate, shape)
    rate = as_real("rate", rate)
    require(is_positive(rate), "rate must be positive and finite; got {rate}.", rate=rate)
    return _exponential(as_key(key), rate, shape_for("rate", shape, rate.shape))


def cauchy(
    key: Array,
    loc: ArrayLike = 0.0,
    scale: ArrayLike = 1.0,
    shape: int | Sequence[int] | None = None,
) -> Array:
    """Draws `loc + scale tan(π (u - 1/2))`, with each tail to probability 2**-32.

    The parameters broadcast to `shape`, which defaults to theirs. A bad traced one gives NaN.
    """
    _refuse_shape_as("loc", loc, shape)
    loc, scale = as_location_and_scale(loc, scale)
    return _cauchy(
        as_key(key), loc, scale, shape_for("loc and scale", shape, loc.shape, scale.shape)
    )


def as_location_and_scale(loc: ArrayLike, scale: ArrayLike, **others: ArrayLike) -> list[Array]:
    """They and any `others` in one dtype. As in JAX, Python's numbers give way to arrays."""
    given = {"loc": loc, "scale": scale, **others}
    arrays = {name: as_real(name, value) for name, value in given.items()}
    typed = [arrays[name] for name, value in given.items() if not _is_weak(value)]
    dtype = jnp.result_type(*(typed or arrays.values()))
    centre, spread, *rest = (array.astype(dtype) for array in arrays.values())
    require(is_finite(centre), "loc must be finite; got {loc}.", loc=loc)
    require(is_positive(spread), "scale must be positive and finite; got {scale}.", scale=scale)
    return [centre, spread, *rest]


def _is_weak(value: Any) -> bool:
    return type(value) in (int, float) or getattr(value, "weak_type", False)


def _refuse_shape_as(name: str, value: Any, shape: Any) -> None:
    """`js.random`'s functions take the shape second, where these take a parameter."""
    if shape is None and isinstance(value, tuple) and all(type(size) is int for size in value):
        raise TypeError(
            f"{name} is {value}, which looks like a shape. Pass shape={value}; or, for several "
            f"values of {name}, a list or an array."
        )


@tuned_jit(static_argnums=(3, 4))
def _inverse_cdf(
    key: Array, lower: TracedFunction, upper: TracedFunction | None, shape: Shape, dtype: np.dtype
) -> PyTree:
    def draw(bits: Array) -> PyTree:
        if upper is None:
            return lower(bits_to_uniform(bits))
        signed = signed_tail(bits)
        tail = jnp.abs(signed) / 2
        return tree_where(signed < 0, lower(tail), upper(tail))

    bits = fused_bits(key, (math.prod(shape),), dtype)
    # The generator fuses well only with a function of single numbers.
    draws = jax.vmap(draw)(bits if widest_array(lower, upper or lower) == 1 else materialize(bits))
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), draws)


@tuned_jit(static_argnums=2)
def _exponential(key: Array, rate: Array, shape: Shape) -> Array:
    noise = bits_to_exponential(fused_bits(key, shape, rate.dtype))
    return noise * jnp.where(is_positive(rate), 1 / rate, np.nan)


@tuned_jit(static_argnums=3)
def _cauchy(key: Array, loc: Array, scale: Array, shape: Shape) -> Array:
    signed = signed_tail(fused_bits(key, shape, loc.dtype))
    tail = jnp.abs(signed)
    # The tangent of an angle near a right one is the reciprocal of that of the small remainder.
    slope = jnp.tan(np.pi / 2 * jnp.minimum(tail, 1 - tail))
    noise = jnp.copysign(jnp.where(tail < 0.5, 1 / slope, slope), signed)
    return loc + noise * jnp.where(is_positive(scale), scale, np.nan)
