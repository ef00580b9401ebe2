"""Softmax and argmax whose values and gradients stay finite at -inf and at any temperature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxsample._core.xla.fusion import round_once
from jaxsample._core.xla.jitted import broadcasting
from jaxsample.weights._shared import shifted

# Colder than this is an argmax. The gradient's 1 / temperature**2 would overflow.
_COLDEST = 1e-15


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def softmax(scores: Array, temperature: Array | float, axis: int) -> Array:
    """softmax(scores / temperature): exactly one-hot at 0, and all NaN in a row that is bad."""
    # Computed twice, the best might round away from the largest, which a low temperature magnifies.
    scores = round_once(scores)
    relative, is_cold = shifted(scores, axis), is_frozen(temperature)
    best = lax.cond(
        jnp.any(is_cold), lambda: _first_best(scores, axis), lambda: _places(scores, axis, 1)
    )
    is_out = (relative == -jnp.inf) | (is_cold & (_places(scores, axis) != best) & (relative <= 0))
    weights = jnp.exp(jnp.where(is_out, -jnp.inf, relative * inverse(temperature, scores.dtype)))
    return weights * (1 / weights.sum(axis, keepdims=True))


@broadcasting
def _softmax_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """From the output alone, so that a backward pass keeps one array."""
    (_, temperature), (of_scores, of_temperature) = primals, tangents
    shares = softmax(*primals, axis)
    change = jnp.zeros_like(shares) if isinstance(of_scores, SymbolicZero) else of_scores
    if not isinstance(of_temperature, SymbolicZero):
        logs = jnp.log(jnp.where(shares > 0, shares, 1))
        change -= logs * jnp.asarray(of_temperature, shares.dtype)
    change -= (shares * change).sum(axis, keepdims=True)
    # A class with no share passes nothing back, not even the infinite derivative of its logarithm.
    return shares, shares * inverse(temperature, shares.dtype) * jnp.where(shares == 0, 0, change)


softmax.defjvp(_softmax_jvp, symbolic_zeros=True)


def one_hot_of_best(scores: Array, axis: int) -> Array:
    # Computed twice, they might round differently, and none would equal the largest.
    scores = round_once(lax.stop_gradient(scores))
    return (_places(scores, axis) == _first_best(scores, axis)).astype(scores.dtype)


def straight_through(hard: Array, soft: Array) -> Array:
    """The value of `hard` with the gradient of `soft`. The brackets keep that value exact."""
    return hard + (soft - lax.stop_gradient(soft))


def zero_with_tangent(logits: Array) -> Array:
    """Zero, with the gradient of the finite logits."""
    finite = jnp.where(logits == -jnp.inf, 0, logits)
    return finite - lax.stop_gradient(finite)


def is_frozen(temperature: Array | float) -> Array:
    return jnp.asarray(temperature < _COLDEST)


def inverse(temperature: Array | float, dtype: np.dtype) -> Array:
    """1 / temperature; 1 where that is frozen, and NaN where it is negative."""
    stand_in = jnp.where(temperature < 0, jnp.nan, 1)
    return (1 / jnp.where(is_frozen(temperature), stand_in, temperature)).astype(dtype)


def _first_best(scores: Array, axis: int) -> Array:
    is_best = scores == scores.max(axis, keepdims=True)
    return jnp.where(is_best, _places(scores, axis), scores.shape[axis]).min(axis, keepdims=True)


def _places(like: Array, axis: int, size: int | None = None) -> Array:
    """Each element's index along `axis`; in floats where they can hold it, which reduce faster."""
    shape = list(like.shape)
    shape[axis] = size or shape[axis]
    dtype = np.float32 if like.shape[axis] < 2**24 else np.int32
    return lax.broadcasted_iota(dtype, shape, axis % like.ndim)
