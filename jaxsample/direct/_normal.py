"""Normal draws in pairs, and with a covariance."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsample import random
from jaxsample._core.arguments import (
    Shape,
    as_key,
    as_real,
    as_shape,
    as_wide_dtype,
    is_finite,
    require,
    shape_for,
)
from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random._shared import bits_to_exponential, fused_bits

# How far rounding may leave a correlation matrix from symmetric and semi-definite.
_ASYMMETRY = 1e-4
_NEGATIVE_ROUNDINGS = 100


def box_muller(key: Array, shape: int | Sequence[int] = (), dtype: DTypeLike = float) -> Array:
    """Standard normal draws, as the two coordinates of random radii and angles.

    Box and Muller (1958). The radius reaches 6.6 in float32. `js.random.normal` is faster.
    """
    return _box_muller(as_key(key), as_shape(shape), as_wide_dtype(dtype))


def multivariate_normal(
    key: Array,
    mean: ArrayLike,
    covariance: ArrayLike | None = None,
    shape: int | Sequence[int] | None = None,
    *,
    cholesky: ArrayLike | None = None,
) -> Array:
    """Draws shaped `shape` x d. A bad traced matrix gives NaN.

    Args:
        mean: (..., d); its leading axes broadcast to `shape`, which defaults to them.
        covariance: d x d and positive semi-definite. For several, use `jax.vmap`.
        cholesky: in its place, a lower triangular L with L Lᵀ the covariance.
    """
    if (covariance is None) == (cholesky is None):
        raise TypeError("Give either covariance or cholesky.")
    name = "covariance" if cholesky is None else "cholesky"
    mean, matrix = (
        as_real("mean", mean),
        as_real(name, covariance if cholesky is None else cholesky),
    )
    if not mean.ndim or matrix.shape != mean.shape[-1:] * 2:
        raise ValueError(
            f"mean must have shape (..., d) and {name} (d, d); got {mean.shape} and {matrix.shape}."
        )
    require(is_finite(mean), "mean must be finite.")
    require(is_finite(matrix), f"{name} must be finite.")
    if cholesky is None:
        factor, is_symmetric, is_semidefinite = _factorise(matrix)
        require(is_symmetric, "covariance must be symmetric. A factor goes in cholesky=.")
        require(
            is_semidefinite,
            "covariance must be positive semi-definite, but some direction has negative variance.",
        )
        is_valid = is_symmetric & is_semidefinite
    else:
        factor, is_valid = matrix, ~jnp.triu(matrix, 1).any()
        require(is_valid, "cholesky must be lower triangular. SciPy's is upper; transpose it.")
    return _correlated(
        as_key(key), mean, factor, is_valid, shape_for("mean's batch", shape, mean.shape[:-1])
    )


@tuned_jit(static_argnums=(1, 2))
def _box_muller(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    size = math.prod(shape)
    first, second = fused_bits(key, (2, (size + 1) // 2), dtype)
    radius = jnp.sqrt(2 * bits_to_exponential(first))
    angle = 2 * np.pi * random.bits_to_uniform(second)
    return jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)])[:size].reshape(shape)


@tuned_jit()
def _factorise(
    covariance: Float[Array, "d d"],
) -> tuple[Float[Array, "d d"], Bool[Array, ""], Bool[Array, ""]]:
    """A square root. Judged on the correlations, so that a small scale hides nothing."""
    variances = jnp.diagonal(covariance)
    varies = variances > 0
    scales = jnp.sqrt(jnp.where(varies, variances, 1))
    correlation = covariance / scales / scales[:, None]
    is_symmetric = (jnp.abs(correlation - correlation.T) <= _ASYMMETRY).all()
    is_definite = jnp.isfinite(jnp.linalg.cholesky(lax.stop_gradient(correlation))).all()
    # Under vmap both branches run; each gets a harmless matrix when it is not the one in use.
    harmless = jnp.diag(1 + jnp.arange(len(scales), dtype=scales.dtype))

    def by_cholesky() -> tuple[Array, Array]:
        return jnp.linalg.cholesky(jnp.where(is_definite, correlation, harmless)), is_definite

    def by_eigenvectors() -> tuple[Array, Array]:
        values, vectors = jnp.linalg.eigh(jnp.where(is_definite, harmless, correlation))
        eps = np.finfo(values.dtype).eps
        is_positive = values > 4 * eps * values[-1]
        roots = jnp.sqrt(jnp.where(is_positive, values, 1)) * is_positive
        return vectors * roots, values[0] >= -_NEGATIVE_ROUNDINGS * eps * values[-1]

    root, is_semidefinite = lax.cond(is_definite, by_cholesky, by_eigenvectors)
    is_semidefinite &= (varies[:, None] | (covariance == 0)).all()
    return (scales * varies)[:, None] * root, is_symmetric, is_semidefinite


@tuned_jit(static_argnums=4)
def _correlated(key: Array, mean: Array, factor: Array, is_valid: Array, shape: Shape) -> Array:
    noise = random.normal(key, (*shape, len(factor)), jnp.result_type(mean, factor))
    return mean + matmul(noise, jnp.where(is_valid, factor, np.nan).T)
