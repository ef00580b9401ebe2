"""Normal draws as a differentiable function of fixed noise (Kingma and Welling, 2014)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample import random
from jaxsample._core.arguments import Shape, as_key, as_real, require, shape_for
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.jitted import broadcasting
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.gradients._arguments import draws_shape, own_dtype


def gaussian(
    key: Array, mean: ArrayLike, log_variance: ArrayLike, *, num_samples: int | None = None
) -> Array:
    """mean + exp(log_variance / 2) * noise, with its own noise for each element of their broadcast.

    `num_samples` adds a leading axis. Draws have the parameters' dtype, but are worked out in at
    least float32.

    >>> slope = jax.grad(lambda mean: gaussian(jax.random.key(0), mean, 0.0))
    >>> float(slope(3.0))
    1.0
    """
    parameters = as_real("mean", mean), as_real("log_variance", log_variance)
    shape = shape_for("mean and log_variance", None, *(part.shape for part in parameters))
    draws, is_valid = _gaussian(
        as_key(key), *parameters, draws_shape(num_samples, shape), own_dtype(mean, log_variance)
    )
    require(is_valid, "mean must be finite, and log_variance neither NaN nor too large to draw.")
    return draws


def multivariate_gaussian(
    key: Array, mean: ArrayLike, cholesky: ArrayLike, *, num_samples: int | None = None
) -> Array:
    """Draws with covariance L Lᵀ, for `mean` shaped (..., d) and lower triangular L (..., d, d).

    The gradient in L is lower triangular too. A traced L that is not gives NaN. L is never the
    covariance itself: a diagonal L holds standard deviations.
    """
    centre, factor = as_real("mean", mean), as_real("cholesky", cholesky)
    if not centre.ndim or factor.shape[-2:] != centre.shape[-1:] * 2:
        raise ValueError(
            f"mean must be shaped (..., d) and cholesky (..., d, d); got {centre.shape} and "
            f"{factor.shape}."
        )
    shape = shape_for("mean and cholesky's rows", None, centre.shape, factor.shape[:-1])
    draws, is_valid = _multivariate_gaussian(
        as_key(key), centre, factor, draws_shape(num_samples, shape), own_dtype(mean, cholesky)
    )
    require(
        is_valid,
        "mean and cholesky must be finite, and cholesky lower triangular. Apply "
        "jnp.linalg.cholesky to a covariance, or jnp.tril to free parameters.",
    )
    return draws


@tuned_jit(static_argnums=(3, 4))
def _gaussian(
    key: Array, mean: Array, log_variance: Array, shape: Shape, dtype: np.dtype
) -> tuple[Array, Array]:
    noise = random.normal(key, shape, jnp.result_type(mean, log_variance))
    draws = mean + _offsets(log_variance, noise)
    return draws.astype(dtype), _is_finite(draws.astype(dtype))


@jax.custom_jvp
@broadcasting
def _offsets(log_variance: Array, noise: Array) -> Array:
    return jnp.exp(log_variance / 2) * noise


# From the output alone, so that a backward pass keeps one array.
_offsets.defjvps(broadcasting(lambda change, offsets, *_: offsets * (change / 2)), None)


@tuned_jit(static_argnums=(3, 4))
def _multivariate_gaussian(
    key: Array, mean: Array, cholesky: Array, shape: Shape, dtype: np.dtype
) -> tuple[Array, Array]:
    noise = materialize(random.normal(key, shape, jnp.result_type(mean, cholesky)))
    offsets = jnp.einsum("...ij,...j->...i", jnp.tril(cholesky), noise, precision="highest")
    is_triangular = (jnp.triu(cholesky, 1) == 0).all((-2, -1))
    draws = mean + offsets + jnp.where(is_triangular, 0, jnp.nan)[..., None]
    return draws.astype(dtype), _is_finite(draws.astype(dtype))


def _is_finite(draws: Array) -> Array:
    # A sum vectorises on a CPU, and `all` does not.
    return (draws * 0).sum() == 0
