"""Poses in the plane, as (x, y, heading), and the controls between recorded ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_real, is_concrete, is_finite, require
from jaxsample._core.numerics.elementary import wrap
from jaxsample._core.numerics.rounding import USE_FLOAT64

# Here float32 moves in steps of a millimetre.
FARTHEST = 2.0**13


def wrap_angle(angle: ArrayLike) -> Array:
    """The same direction, from -π to π."""
    return wrap(jnp.asarray(as_real("angle", angle)))


def time_steps(stamps: ArrayLike) -> np.ndarray:
    """The time from each stamp to the next, subtracted on the host in float64.

    Unix times must arrive in float64 or as integers: float32 holds them only to 128 s.
    """
    stamps = _on_host("stamps", stamps)
    require(stamps.ndim == 1, f"stamps must have one axis; got shape {stamps.shape}.")
    steps = np.diff(stamps).astype(float)
    if len(backward := np.flatnonzero(stamps[1:] < stamps[:-1])):
        raise ValueError(f"stamps must be in order, but go back at index {backward[0] + 1}.")
    return steps


def odometry_controls(poses: ArrayLike) -> np.ndarray:
    """Controls for `OdometryMotion` from T odometry poses, worked out on the host in float64.

    Row t is the move into pose t, in the frame of the pose before. Row 0 is zero.
    """
    poses = _on_host("poses", poses).astype(float)
    _require_poses("poses", poses, 2)
    dx, dy, turn = np.diff(poses, axis=0, prepend=poses[:1]).T
    c, s = np.cos(poses[:, 2] - turn), np.sin(poses[:, 2] - turn)
    return np.stack([c * dx + s * dy, c * dy - s * dx, (turn + np.pi) % (2 * np.pi) - np.pi], 1)


def inverse(pose: Any) -> tuple[Array, Array, Array]:
    """The origin, in the frame of `pose`."""
    return compose((0, 0, -pose[2]), (-pose[0], -pose[1], 0))


def compose(pose: Any, local: Any) -> tuple[Array, Array, Array]:
    """The pose that lies at `local` in the frame of `pose`."""
    c, s = jnp.cos(pose[2]), jnp.sin(pose[2])
    x, y = pose[0] + c * local[0] - s * local[1], pose[1] + s * local[0] + c * local[1]
    return x, y, pose[2] + local[2]


def as_poses(name: str, value: Any, num_axes: int) -> Array:
    poses = as_real(name, value)
    _require_poses(name, poses, num_axes)
    return poses


def as_pose(name: str, value: Any) -> Array:
    pose = as_poses(name, value, 1)
    require(is_finite(pose), f"{name} must be finite.")
    return pose


def require_near_origin(name: str, positions: Array) -> None:
    require(
        positions.dtype == np.float64 or abs(positions) <= FARTHEST,
        f"{name} must lie within {FARTHEST:,.0f} m of the origin, where float32 still resolves a "
        f"millimetre. Work in metres and subtract a local origin in NumPy, {USE_FLOAT64}",
    )


def _require_poses(name: str, poses: Any, num_axes: int) -> None:
    if poses.ndim != num_axes or poses.shape[-1] != 3:
        raise ValueError(
            f"{name} must be {'rows of ' * (num_axes - 1)}(x, y, heading); got shape {poses.shape}."
        )


def _on_host(name: str, value: Any) -> np.ndarray:
    if not is_concrete(value):
        raise TypeError(f"{name} are subtracted on the host. Do that outside jit and vmap.")
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}.")
    require(np.isfinite(array), f"{name} must be finite; found NaN or inf.")
    require(
        array.dtype.kind != "f" or array.dtype.itemsize == 8 or abs(array) <= FARTHEST,
        f"{name} are {array.dtype} and too large for it, so their differences are already lost. "
        "Pass the NumPy float64 array that they came from, not a JAX array.",
    )
    return array
