"""Softmax and argmax whose values and gradients stay finite at -inf and at any temperature."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

# Colder than this is an argmax. The gradient's 1 / temperature**2 would overflow.
_COLDEST = 1e-15


def gaps(logits: Array, axis: int) -> Array:
    """With the largest at 0. A row that is not valid gets a NaN."""
    return logits - lax.stop_gradient(logits).max(axis, keepdims=True)


def log_softmax(logits: Array, axis: int) -> Array:
    relative = gaps(logits, axis)
    return relative - jnp.log(jnp.exp(relative).sum(axis, keepdims=True))


def softmax(scores: Array, temperature: Array | float, axis: int) -> Array:
    """softmax(scores / temperature): exactly one-hot at 0, and all NaN in a row that is bad."""
    relative = gaps(scores, axis)
    is_cold, is_out = is_frozen(temperature), relative == -jnp.inf
    scaled = jnp.where(is_out, 0, relative) * inverse(temperature).astype(scores.dtype)
    weights = jnp.where(is_out, 0, jnp.exp(scaled))
    soft = weights / weights.sum(axis, keepdims=True)
    fixed = lax.stop_gradient(scores)
    best = lax.cond(
        jnp.any(is_cold), lambda: _first_best(fixed, axis), lambda: _places(fixed, axis, 1)
    )
    return jnp.where(is_cold, (_places(scores, axis) == best) + 0 * soft, soft)


def one_hot_of_best(scores: Array, axis: int) -> Array:
    scores = lax.stop_gradient(scores)
    return (_places(scores, axis) == _first_best(scores, axis)).astype(scores.dtype)


def straight_through(hard: Array, soft: Array) -> Array:
    """The value of `hard` with the gradient of `soft`. The brackets keep that value exact."""
    return hard + (soft - lax.stop_gradient(soft))


def zero_with_slope(logits: Array) -> Array:
    """Zero, with the gradient of the finite logits."""
    finite = jnp.where(logits == -jnp.inf, 0, logits)
    return finite - lax.stop_gradient(finite)


def is_frozen(temperature: Array | float) -> Array:
    return jnp.asarray(temperature < _COLDEST)


def inverse(temperature: Array | float) -> Array:
    """1 / temperature; 1 where that is frozen, and NaN where it is negative."""
    return 1 / jnp.where(
        is_frozen(temperature), jnp.where(temperature < 0, jnp.nan, 1), temperature
    )


def _first_best(scores: Array, axis: int) -> Array:
    is_best = scores == scores.max(axis, keepdims=True)
    return jnp.where(is_best, _places(scores, axis), scores.shape[axis]).min(axis, keepdims=True)


def _places(like: Array, axis: int, size: int | None = None) -> Array:
    """Each element's index along `axis`; in floats where they can hold it, which reduce faster."""
    shape = list(like.shape)
    shape[axis] = size or shape[axis]
    dtype = np.float32 if like.shape[axis] < 2**24 else np.int32
    return lax.broadcasted_iota(dtype, shape, axis % like.ndim)
