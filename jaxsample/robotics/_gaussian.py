"""Gaussian summaries of a pose: from a cloud's moments, or by linearising a motion."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxsample import weights
from jaxsample._core.arguments import as_count, as_flag, as_real, as_setting, is_finite, require
from jaxsample._core.numerics.elementary import matmul, wrap
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.jitted import broadcasting
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample._core.xla.vectorised import cos, sin
from jaxsample.robotics._motion import Motion, as_controls, trace_motion
from jaxsample.robotics._poses import as_pose, as_poses, require_near_origin


class PoseGaussian(Struct):
    """A mean (x, y, heading) and its 3 x 3 covariance."""

    mean: Array
    covariance: Array

    def share_inside(self, poses: ArrayLike, sigmas: ArrayLike = 2.0) -> Array:
        """The share of the poses whose position is inside the ellipse.

        A Gaussian has 1 - exp(-sigmas² / 2) there, which is 86.5% at two.
        """
        self._require_single()
        return _share_inside(self, as_poses("poses", poses, 2), as_setting("sigmas", sigmas))

    @broadcasting
    def ellipse(self, sigmas: ArrayLike = 2.0, num_points: int = 100) -> Array:
        """Points (x, y) round the ellipse, for drawing."""
        self._require_single()
        angles = np.linspace(0, 2 * np.pi, as_count("num_points", num_points))
        variances, axes = jnp.linalg.eigh(self.covariance[:2, :2])
        radii = as_setting("sigmas", sigmas) * jnp.sqrt(jnp.maximum(variances, 0))
        return self.mean[:2] + matmul(radii * np.stack([np.cos(angles), np.sin(angles)], 1), axes.T)

    def _require_single(self) -> None:
        if np.ndim(self.mean) != 1:
            raise ValueError(
                "This holds many Gaussians. Pick one with jax.tree.map(lambda leaf: leaf[i], ...)."
            )


def pose_moments(poses: ArrayLike, log_weights: ArrayLike | None = None) -> PoseGaussian:
    """The mean and covariance of N x 3 poses, with heading as an angle.

    The mean heading is that of the headings' mean unit vector, and each is taken within π of it.
    """
    return _pose_moments(*as_weighted_poses(poses, log_weights))


def linearize(
    motion: Motion,
    pose: ArrayLike,
    controls: ArrayLike,
    covariance: ArrayLike | None = None,
    *,
    paths: bool = False,
) -> PoseGaussian:
    """What an extended Kalman filter predicts: Σ ← F Σ Fᵀ + Q along the noiseless path.

    Args:
        pose, covariance: the start, which is exact unless a covariance is given.
        paths: return a Gaussian for each step in place of the last.
    """
    controls, pose = as_controls("controls", motion, controls, 2), as_pose("pose", pose)
    require_near_origin("pose", pose[:2])
    covariance = as_real("covariance", np.zeros((3, 3)) if covariance is None else covariance)
    require(covariance.shape == (3, 3), f"covariance must be 3 x 3; got shape {covariance.shape}.")
    require(
        is_finite(covariance) & (covariance.diagonal() >= 0),
        "covariance must be finite, with no negative variance.",
    )
    change = trace_motion(motion, np.promote_types(pose.dtype, controls.dtype))
    return _linearize(
        change, pose, covariance, controls, motion.NUM_NOISES, as_flag("paths", paths)
    )


def as_weighted_poses(poses: ArrayLike, log_weights: ArrayLike | None) -> tuple[Array, Any]:
    poses = as_poses("poses", poses, 2)
    require(len(poses) > 0, "poses must have one row or more.")
    if log_weights is None:
        return poses, np.zeros(len(poses), poses.dtype)
    log_weights = as_real("log_weights", log_weights)
    if log_weights.shape != poses.shape[:1]:
        raise ValueError(
            f"log_weights must have one for each of the {len(poses)} poses; got shape "
            f"{log_weights.shape}."
        )
    return poses, log_weights


def moments_of(cloud: Float[Array, "3 n"], shares: Float[Array, " n"]) -> PoseGaussian:
    """For shares that add up to 1."""
    x, y, heading = cloud
    sums = (shares * jnp.stack([x, y, sin(heading), cos(heading)])).sum(1)
    rough = jnp.stack([sums[0], sums[1], jnp.arctan2(sums[2], sums[3])])
    offsets = offsets_from(rough, cloud)
    # A second pass takes out the first one's rounding, which grows with the coordinates.
    error = (shares * offsets).sum(1) * np.array([1, 1, 0], cloud.dtype)
    covariance = (shares * offsets[:, None] * offsets).sum(2) - jnp.outer(error, error)
    return PoseGaussian(rough + error, covariance)


def offsets_from(pose: Float[Array, "3"], cloud: Float[Array, "3 n"]) -> Float[Array, "3 n"]:
    offsets = cloud - pose[:, None]
    return jnp.where(lax.iota(np.int32, 3)[:, None] == 2, wrap(offsets), offsets)


@tuned_jit()
def _pose_moments(poses: Array, log_weights: Array) -> PoseGaussian:
    shares = weights.normalize(log_weights)
    return moments_of(jnp.where(shares == 0, 0, poses.T), shares)


@tuned_jit()
def _share_inside(gaussian: PoseGaussian, poses: Array, sigmas: Array) -> Array:
    variances, axes = jnp.linalg.eigh(gaussian.covariance[:2, :2])
    # A flat ellipse is as thick as rounding, so that the poses on its line count as inside.
    rounding = 8 * np.finfo(poses.dtype).eps * (abs(gaussian.mean[:2]).max() + variances[1] ** 0.5)
    variances = jnp.maximum(variances, rounding**2 + np.finfo(poses.dtype).tiny)
    squares = (matmul(poses[:, :2] - gaussian.mean[:2], axes) ** 2 / variances).sum(1)
    return jnp.where(jnp.isnan(squares), jnp.nan, squares <= sigmas**2).mean()


@tuned_jit(static_argnums=(4, 5))
def _linearize(
    change: TracedFunction,
    start: Array,
    covariance: Array,
    controls: Array,
    num_noises: int,
    paths: bool,
) -> PoseGaussian:
    dtype = change.output[0].dtype
    start, silence = start.astype(dtype), jnp.zeros(num_noises, dtype)

    def step(now: PoseGaussian, control: Array) -> tuple[PoseGaussian, PoseGaussian]:
        def moved(pose: Array, noise: Array) -> tuple[Array, Array]:
            return (jnp.stack(change(pose, control, noise)),) * 2

        jacobians, offset = jax.jacfwd(moved, (0, 1), has_aux=True)(start + now.mean, silence)
        by_pose, by_noise = jnp.eye(3, dtype=dtype) + jacobians[0], jacobians[1]
        spread = matmul(matmul(by_pose, now.covariance), by_pose.T) + matmul(by_noise, by_noise.T)
        after = PoseGaussian(now.mean + offset, (spread + spread.T) / 2)
        return after, after

    first = PoseGaussian(jnp.zeros(3, dtype), covariance.astype(dtype))
    last, path = lax.scan(step, first, controls.astype(dtype))
    chosen = path if paths else last
    return chosen.replace(mean=start + chosen.mean)
