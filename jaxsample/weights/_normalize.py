"""Sums of log weights, at any offset."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_real
from jaxsample._core.numerics.namespace import is_on_host
from jaxsample._core.xla.tuned_jit import tuned_jit


def normalize(log_weights: ArrayLike) -> Array:
    """The weights as probabilities."""
    return _normalize(as_log_weights("log_weights", log_weights))


def log_normalize(log_weights: ArrayLike) -> Array:
    """The logarithms of the probabilities."""
    return _log_normalize(as_log_weights("log_weights", log_weights))


def log_mean(log_weights: ArrayLike) -> Array:
    """The log of the mean weight, which estimates a normalising constant; -inf if all are zero."""
    return _log_mean(as_log_weights("log_weights", log_weights))


def ess(log_weights: ArrayLike) -> Array:
    """The effective sample size, (Σw)² / Σw² (Kong, 1992).

    >>> print(f"{ess(jnp.log(jnp.array([0.7, 0.1, 0.1, 0.1]))):.3f}")
    1.923
    """
    return _ess(as_log_weights("log_weights", log_weights))


def as_log_weights(name: str, value: Any) -> Array:
    array = as_real(name, value)
    if not array.ndim or not array.shape[-1]:
        raise ValueError(f"{name} must have one or more along its last axis; got {array.shape}.")
    return array


def shifted(log_weights: Array, axis: int = -1) -> Array:
    """With the largest at 0. A row that is not valid gets a NaN."""
    fixed = log_weights if is_on_host(log_weights) else lax.stop_gradient(log_weights)
    return log_weights - fixed.max(axis, keepdims=True)


def log_softmax(log_weights: Array, axis: int = -1) -> Array:
    relative = shifted(log_weights, axis)
    return relative - jnp.log(jnp.exp(relative).sum(axis, keepdims=True))


_log_normalize = tuned_jit()(log_softmax)


@tuned_jit()
def _normalize(log_weights: Array) -> Array:
    weights = jnp.exp(shifted(log_weights))
    return weights / weights.sum(-1, keepdims=True)


@tuned_jit()
def _log_mean(log_weights: Array) -> Array:
    top = lax.stop_gradient(log_weights.max(-1))
    top = jnp.where(top == -jnp.inf, 0, top)
    return top + jnp.log(jnp.exp(log_weights - top[..., None]).mean(-1))


@tuned_jit()
def _ess(log_weights: Array) -> Array:
    weights = jnp.exp(shifted(log_weights))
    size = weights.sum(-1) ** 2 / (weights**2).sum(-1)
    return jnp.clip(size, 1, weights.shape[-1])
