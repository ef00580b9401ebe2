"""Kullback-Leibler divergences in closed form, in nats, one for each example."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_real, require, shape_for
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.gradients._arguments import BAD_LOGITS, as_classes, as_last_axis
from jaxsample.weights._shared import log_softmax


def gaussian_kl(
    mean: ArrayLike,
    log_variance: ArrayLike,
    prior_mean: ArrayLike = 0.0,
    prior_log_variance: ArrayLike = 0.0,
    *,
    axis: int = -1,
) -> Array:
    """From a diagonal Gaussian to its prior, summed over `axis`. The arguments broadcast.

    >>> gaussian_kl([[0.0, 0.0], [1.0, 2.0]], 0.0).tolist()
    [0.0, 2.5]
    """
    parameters = (
        as_real("mean", mean),
        as_real("log_variance", log_variance),
        as_real("prior_mean", prior_mean),
        as_real("prior_log_variance", prior_log_variance),
    )
    shape = shape_for("The means and log variances", None, *(part.shape for part in parameters))
    divergence = _gaussian_kl(*parameters, as_last_axis(axis, len(shape)) if shape else None)
    require(~jnp.isnan(divergence), "The means and log variances must be finite.")
    return divergence


def categorical_kl(
    logits: ArrayLike,
    prior_logits: ArrayLike | None = None,
    *,
    axis: int = -1,
    mask: ArrayLike | None = None,
) -> Array:
    """From softmax(logits) along `axis` to its prior, which by default is uniform.

    Classes where `mask` is false are left out of both. A logit of -inf leaves the prior as it is.
    """
    logits, axis = as_classes(logits, axis, mask)
    prior = as_real("prior_logits", 0.0 if prior_logits is None else prior_logits)
    shape = shape_for("logits and prior_logits", None, logits.shape, prior.shape)
    prior, _ = as_classes(jnp.broadcast_to(prior, shape), axis, mask, "prior_logits")
    divergence = _categorical_kl(logits, prior, axis)
    require(divergence >= 0, "Both " + BAD_LOGITS)
    return divergence


@tuned_jit(static_argnums=4)
def _gaussian_kl(
    mean: Array, log_variance: Array, prior_mean: Array, prior_log_variance: Array, axis: int | None
) -> Array:
    excess = log_variance - prior_log_variance
    distance = (mean - prior_mean) * jnp.exp(-prior_log_variance / 2)
    return (jnp.expm1(excess) - excess + distance**2).sum(axis) / 2


@tuned_jit(static_argnums=2)
def _categorical_kl(logits: Array, prior_logits: Array, axis: int) -> Array:
    own, prior = log_softmax(logits, axis), log_softmax(prior_logits, axis)
    is_impossible = ((own > -jnp.inf) & (prior == -jnp.inf)).any(axis)
    log_ratios = jnp.where((own == -jnp.inf) | (prior == -jnp.inf), 0, own - prior)
    total = (jnp.exp(own) * log_ratios).sum(axis)
    # Rounding may leave it below zero; its derivative is right all the same.
    return jnp.where(is_impossible, jnp.inf, total - lax.stop_gradient(jnp.minimum(total, 0)))
