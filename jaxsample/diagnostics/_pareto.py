"""The tail of importance weights (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsample._core.xla.fusion import top_k
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.weights._shared import as_log_weights, shifted

FEWEST_WEIGHTS = 25
# The prior of the paper: as if ten more weights had said 0.5.
_PRIOR_K, _PRIOR_SIZE = 0.5, 10


def pareto_k(log_weights: ArrayLike) -> Array:
    """The shape of a generalised Pareto fit to the largest weights along the last axis.

    Above 0.5 the weights seem to have no finite variance. If the largest are mostly equal, the
    weights are bounded and k is -inf.
    """
    return _smooth_rows(_as_enough(log_weights))[1]


def pareto_smooth(log_weights: ArrayLike) -> tuple[Array, Array]:
    """Log weights with the largest replaced by the fitted quantiles, and k. The scale is kept."""
    return _smooth_rows(_as_enough(log_weights))


def tail_length(num_weights: int) -> int:
    return min(num_weights // 5, math.isqrt(9 * num_weights))


def fit_tail(largest: Float[Array, " n"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Shape and scale, from the tail in falling order and then the value below it.

    This is the posterior mean of Zhang and Stephens (2009).
    """
    unit = largest[0] - largest[-1]
    excesses = (largest[:-1] - largest[-1]) / unit
    n = len(excesses)
    grid_size = 30 + math.isqrt(n)
    quartile = excesses[n - int(n / 4 + 0.5)]
    grid = (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))).astype(largest.dtype)
    # Only where the weights span more than a float does is the quartile too small to divide by.
    slopes = 1 + grid / (3 * jnp.maximum(quartile, 1e-30))
    shapes = jnp.log1p(-slopes[:, None] * excesses).mean(1)
    log_likelihoods = jnp.where(shapes == 0, -np.inf, jnp.log(-slopes / shapes) - shapes)
    slope = jnp.sum(slopes * jax.nn.softmax(n * log_likelihoods))
    shape = jnp.log1p(-slope * excesses).mean()
    k = (n * shape + _PRIOR_SIZE * _PRIOR_K) / (n + _PRIOR_SIZE)
    is_tied = (largest[n - int(n / 4 + 0.5)] == largest[-1]) & (largest[-1] > 0)
    return jnp.where(is_tied | (unit == 0), -np.inf, k), -shape / slope * unit


def smooth(log_weights: Float[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    n, relative = tail_length(len(log_weights)), shifted(log_weights)
    logs, places = top_k(relative, n + 1)
    k, scale = fit_tail(jnp.exp(logs))
    log_beyond = np.log((np.arange(n) + 0.5) / n).astype(logs.dtype)
    quantiles = jnp.exp(logs[-1]) + scale * jnp.expm1(-k * log_beyond) / k
    smoothed = jnp.log(jnp.minimum(quantiles, 1)) + log_weights[places[0]]
    # A weight of zero marks a draw outside the target, which has to stay out.
    is_replaced = jnp.isfinite(smoothed) & (logs[:-1] > -np.inf)
    tail = jnp.where(is_replaced, smoothed, log_weights[places[:-1]])
    return log_weights.at[places[:-1]].set(tail), jnp.where(jnp.isnan(relative).any(), np.nan, k)


def _as_enough(log_weights: ArrayLike) -> Array:
    array = as_log_weights("log_weights", log_weights)
    if array.shape[-1] < FEWEST_WEIGHTS:
        raise ValueError(f"Fitting a tail takes {FEWEST_WEIGHTS} weights; got {array.shape[-1]}.")
    return array


@tuned_jit()
def _smooth_rows(log_weights: Array) -> tuple[Array, Array]:
    return jnp.vectorize(smooth, signature="(n)->(n),()")(log_weights)
