"""Climbing a log density from many points in lock step, by BFGS with backtracking."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsample._core.struct import Struct, static
from jaxsample._core.trees import tree_where
from jaxsample.mcmc._batched import BatchedTarget
from jaxsample.mcmc._flat import Layout, Matrix, flatten
from jaxsample.mcmc._kernel import LogDensity, log_densities

# A climber stops after this many steps in a row that promise less than this gain.
_PATIENCE, _LEAST_GAIN = 8, 1e-3
_LEAST_STEPS, _STEPS_PER_DIMENSION = 150, 4


class FlatDensity(Struct):
    """A log density of a matrix's columns. Where it is not finite it counts as -inf, and flat."""

    target: LogDensity
    layout: Layout = static()

    def __call__(self, flat: Matrix) -> Float[Array, " point"]:
        return _usable(log_densities(self.target, self.layout.unflatten(flat)), flat)

    def with_gradient(self, flat: Matrix) -> tuple[Float[Array, " point"], Matrix]:
        values, gradients = BatchedTarget.of(self.target).value_and_grad(
            self.layout.unflatten(flat)
        )
        values, gradient = _usable(values, flat), flatten(gradients)
        return values, jnp.where(jnp.isfinite(gradient) & (values > -jnp.inf), gradient, 0)


class Climbers(Struct):
    """
    Attributes:
        covariance: BFGS's estimate of the inverse of the curvature.
        step: the share of the Newton step to try next.
        num_idle: steps in a row that promised no gain.
    """

    flat: Matrix
    log_density: Float[Array, " point"]
    gradient: Matrix
    covariance: Float[Array, "dimension dimension point"]
    step: Float[Array, " point"]
    num_idle: Array

    def advance(self, density: FlatDensity, first_reach: Matrix) -> Self:
        move = self.step * (self.covariance * self.gradient).sum(1)
        move = jnp.where(jnp.isfinite(move), move, 0)
        log_density, gradient = density.with_gradient(self.flat + move)
        promise = (move * self.gradient).sum(0)
        rounding = 4 * np.finfo(move.dtype).eps * abs(self.log_density)
        is_higher = log_density > self.log_density + 1e-4 * promise - rounding

        # The first step only evaluates the start, so that the target is compiled once.
        is_first = self.log_density == -jnp.inf
        length = jnp.linalg.norm(first_reach * gradient, axis=0) + 1e-20
        first = np.eye(len(move), dtype=move.dtype)[..., None] * first_reach**2 / length
        covariance = jnp.where(is_first, first, self._updated(move, self.gradient - gradient))
        moved = tree_where(
            is_higher,
            (self.flat + move, log_density, gradient, covariance),
            (self.flat, self.log_density, self.gradient, self.covariance),
        )
        step = jnp.where(is_higher, jnp.minimum(4 * self.step, 1), self.step / 4)
        num_idle = jnp.where(promise > _LEAST_GAIN + rounding, 0, self.num_idle + 1)
        return type(self)(*moved, step, num_idle)

    def _updated(self, move: Matrix, change: Matrix) -> Array:
        """Where the density curves upward the estimate only grows, which lengthens the steps."""
        curvature = (move * change).sum(0)
        image = (self.covariance * change).sum(1)
        expected = (change * image).sum(0)
        # Self-scaling (Oren and Luenberger, 1974): BFGS alone is slow to lengthen short steps.
        growth = jnp.clip(curvature / expected, 1, 100)
        half = ((1 + growth * expected / curvature) * move / 2 - growth * image) / curvature
        updated = growth * self.covariance + half[:, None] * move + move[:, None] * half
        is_concave = (curvature > 0) & (expected > 0)
        return jnp.where(is_concave, updated, jnp.where(move.any(0), 3, 1) * self.covariance)


def climb(density: FlatDensity, starts: Matrix, first_reach: Matrix) -> tuple[Matrix, Array]:
    """The ends and their log densities. A short `first_reach` keeps a climber in a small basin."""
    (dimension, count), dtype = starts.shape, starts.dtype
    climbers = Climbers(
        flat=starts,
        log_density=jnp.full(count, -np.inf, dtype),
        gradient=jnp.zeros_like(starts),
        covariance=jnp.zeros((dimension, dimension, count), dtype),
        step=jnp.ones(count, dtype),
        num_idle=jnp.zeros(count, np.int32),
    )
    most = _LEAST_STEPS + _STEPS_PER_DIMENSION * dimension
    _, climbers = lax.while_loop(
        lambda at: (at[0] < most) & (at[1].num_idle < _PATIENCE).any(),
        lambda at: (at[0] + 1, at[1].advance(density, first_reach)),
        (0, climbers),
    )
    return climbers.flat, climbers.log_density


def _usable(log_density: Array, flat: Matrix) -> Array:
    return jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf).astype(flat.dtype)
