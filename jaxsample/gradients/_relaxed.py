"""Discrete draws with a biased gradient, which comes from a smooth stand-in."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsample import random
from jaxsample._core.arguments import Shape, as_count, as_flag, as_key, as_real, require
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.gradients._arguments import (
    BAD_LOGITS,
    as_classes,
    as_temperature,
    draws_shape,
    own_dtype,
)
from jaxsample.gradients._softmax import (
    inverse,
    is_frozen,
    one_hot_of_best,
    softmax,
    straight_through,
    zero_with_tangent,
)
from jaxsample.random._shared import bits_to_logistic, fused_bits
from jaxsample.weights._shared import log_softmax, shifted


def gumbel_softmax(
    key: Array,
    logits: ArrayLike,
    temperature: ArrayLike,
    hard: bool = False,
    *,
    axis: int = -1,
    mask: ArrayLike | None = None,
    num_samples: int | None = None,
) -> Array:
    """softmax((logits + Gumbel noise) / temperature) (Jang et al.; Maddison et al., 2017).

    Args:
        temperature: one number, or one for each row with size 1 along `axis`. At 0 the draw is
            one-hot and its gradient zero.
        hard: give the exact one-hot draw, with the gradient of the soft one.
        mask: false for the classes to leave out, as a logit of -inf does.
        num_samples: adds a leading axis.

    A traced row with a NaN, a +inf or no class left is NaN, as is one at a negative temperature.

    >>> gumbel_softmax(jax.random.key(0), [0, 1], 0.5, hard=True, mask=[True, False]).tolist()
    [1.0, 0.0]
    """
    hard = as_flag("hard", hard)
    return _draw(_gumbel_softmax, hard, key, logits, temperature, axis, mask, num_samples)


def reinmax(
    key: Array,
    logits: ArrayLike,
    temperature: ArrayLike = 1.0,
    *,
    axis: int = -1,
    mask: ArrayLike | None = None,
    num_samples: int | None = None,
) -> Array:
    """An exact one-hot draw with a gradient of second order (Liu et al., 2023).

    At a temperature of 1 it is unbiased for quadratic functions of the draw. Higher ones lower its
    variance. The other arguments are those of `gumbel_softmax`.
    """
    return _draw(_reinmax, None, key, logits, temperature, axis, mask, num_samples)


def gumbel_rao(
    key: Array,
    logits: ArrayLike,
    temperature: ArrayLike,
    num_inner: int = 10,
    *,
    axis: int = -1,
    mask: ArrayLike | None = None,
    num_samples: int | None = None,
) -> Array:
    """Hard `gumbel_softmax`, with its gradient averaged over noise that gives the same draw.

    That keeps its mean and lowers its variance (Paulus, Maddison and Krause, 2021), for
    `num_inner` times the work and memory of the draw.
    """
    num_inner = as_count("num_inner", num_inner)
    return _draw(_gumbel_rao, num_inner, key, logits, temperature, axis, mask, num_samples)


def relaxed_bernoulli(
    key: Array,
    logits: ArrayLike,
    temperature: ArrayLike,
    hard: bool = False,
    *,
    num_samples: int | None = None,
) -> Array:
    """sigmoid((logits + logistic noise) / temperature): `gumbel_softmax` for each yes or no.

    A logit of ±inf gives exactly 1 or 0.
    """
    array = as_real("logits", logits)
    draws, is_valid = _relaxed_bernoulli(
        as_key(key),
        array,
        as_temperature(temperature, array.shape),
        as_flag("hard", hard),
        draws_shape(num_samples, array.shape),
        own_dtype(logits),
    )
    require(is_valid, "logits must hold no NaN.")
    return draws


def _draw(
    method: Callable[..., Array],
    setting: Any,
    key: Array,
    logits: ArrayLike,
    temperature: ArrayLike,
    axis: int,
    mask: ArrayLike | None,
    num_samples: int | None,
) -> Array:
    array, axis = as_classes(logits, axis, mask)
    temperature = as_temperature(temperature, array.shape, axis)
    shape, dtype = draws_shape(num_samples, array.shape), own_dtype(logits)
    draws, is_valid = _run(method, setting, as_key(key), array, temperature, axis, shape, dtype)
    require(is_valid, BAD_LOGITS)
    return draws


@tuned_jit(static_argnums=(0, 1, 5, 6, 7))
def _run(
    method: Callable[..., Array],
    setting: Any,
    key: Array,
    logits: Array,
    temperature: Array,
    axis: int,
    shape: Shape,
    dtype: np.dtype,
) -> tuple[Array, Array]:
    # Measured from the largest, no logit rounds its noise away.
    draws = method(key, shifted(logits, axis), temperature, axis, shape, setting)
    return draws.astype(dtype), ~jnp.isnan(lax.index_in_dim(draws, 0, axis % draws.ndim)).any()


def _perturbed(key: Array, logits: Array, shape: Shape) -> Array:
    return logits + random.gumbel(key, shape, logits.dtype)


def _gumbel_softmax(
    key: Array, logits: Array, temperature: Array, axis: int, shape: Shape, hard: bool
) -> Array:
    scores = _perturbed(key, logits, shape)
    soft = softmax(scores, temperature, axis)
    return straight_through(one_hot_of_best(scores, axis), soft) if hard else soft


def _reinmax(
    key: Array, logits: Array, temperature: Array, axis: int, shape: Shape, _: None
) -> Array:
    hard = one_hot_of_best(_perturbed(key, logits, shape), axis)
    midway = lax.stop_gradient((hard + softmax(logits, temperature, axis)) / 2)
    # A softmax whose value is `midway`, and whose derivative is taken there.
    tilted = midway * jnp.exp(zero_with_tangent(logits))
    tilted = tilted / tilted.sum(axis, keepdims=True)
    return straight_through(hard, 2 * tilted - jnp.exp(log_softmax(logits, axis)) / 2)


def _gumbel_rao(
    key: Array, logits: Array, temperature: Array, axis: int, shape: Shape, num_inner: int
) -> Array:
    key, inner_key = random.split(key)
    hard = one_hot_of_best(_perturbed(key, logits, shape), axis)
    noise = materialize(random.gumbel(inner_key, draws_shape(num_inner, shape), logits.dtype))
    # Given the winner, its score is a standard Gumbel, and the others are Gumbels cut off there.
    best = (hard * noise).sum(axis, keepdims=True)
    free = lax.stop_gradient(log_softmax(logits, axis)) + noise
    scores = jnp.where(hard == 1, best, -jnp.logaddexp(-free, -best))
    soft = softmax(scores + zero_with_tangent(logits), temperature, axis)
    return straight_through(hard, soft.mean(0))


@tuned_jit(static_argnums=(3, 4, 5))
def _relaxed_bernoulli(
    key: Array, logits: Array, temperature: Array, hard: bool, shape: Shape, dtype: np.dtype
) -> tuple[Array, Array]:
    scores = logits + bits_to_logistic(fused_bits(key, shape, logits.dtype))
    is_on, is_sure = (scores > 0).astype(scores.dtype), jnp.isinf(scores)
    soft = jax.nn.sigmoid(jnp.where(is_sure, 0, scores) * inverse(temperature, scores.dtype))
    soft = jnp.where(is_sure | is_frozen(temperature), is_on + 0 * soft, soft)
    draws = straight_through(is_on, soft) if hard else soft
    return draws.astype(dtype), ~jnp.isnan(draws.sum())
