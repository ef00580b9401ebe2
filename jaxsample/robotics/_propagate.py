"""Many poses through a sequence of controls."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxsample import random
from jaxsample._core.arguments import as_flag, as_key, require
from jaxsample._core.batches import even_batches
from jaxsample._core.memory import require_room
from jaxsample._core.numerics.elementary import two_sum
from jaxsample._core.numerics.rounding import USE_FLOAT64, spacing
from jaxsample._core.parallel.sharding import (
    Axes,
    no_abstract_mesh,
    over_rows,
    row_axes,
    sharded_like_rows,
)
from jaxsample._core.platform import cache_batch_size, on_cpu
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import read_row
from jaxsample._core.xla.fast_functions import with_fast_functions
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.parts import call_on_parts
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random._shared import separate_bits
from jaxsample.robotics._motion import Change, Motion, as_controls, trace_motion
from jaxsample.robotics._poses import FARTHEST, as_poses

_BATCH = 2**16
# Steps to add up plainly before their sum joins an exact one.
_BLOCK_STEPS = 64
_COARSEST_SHARE_OF_TRAVEL = 1e-3


def propagate(
    key: Array, motion: Motion, poses: ArrayLike, controls: ArrayLike, *, paths: bool = False
) -> Array:
    """Take each pose through all the controls, with noise of its own.

    It is differentiable in the poses, the controls and the motion's settings. Headings are
    continuous along a path; `wrap_angle` brings them within ±π. Poses that are split over devices
    stay there.

    Args:
        poses: N x 3, as (x, y, heading).
        controls: T x k, with the columns that `motion.CONTROLS` names.
        paths: return the pose after every step, N x T x 3, in place of the last, N x 3.

    Raises:
        ValueError: among others, if the poses lie too far from the origin for their dtype to show
            the motion. Under `jit` or `vmap` they are NaN instead.
    """
    controls, poses = as_controls("controls", motion, controls, 2), as_poses("poses", poses, 2)
    dtype = np.promote_types(poses.dtype, controls.dtype)
    if not len(poses) or not len(controls):
        return jnp.zeros((len(poses), len(controls), 3), dtype) if paths else jnp.asarray(poses)
    size = 3 * poses.size * dtype.itemsize * (len(controls) if paths else 1)
    require_room("The poses", size, "Propagate fewer at a time.")
    axes = row_axes(poses)
    with no_abstract_mesh() if axes else contextlib.nullcontext():
        change = trace_motion(motion, dtype)
    moved, is_finite, is_resolved = _propagate(
        as_key(key), change, poses, controls, motion.NUM_NOISES, as_flag("paths", paths), axes
    )
    require(is_finite, "poses must be finite; found NaN or inf.")
    require(
        is_resolved,
        f"The poses lie too far from the origin for {dtype} to show this motion. Subtract a local "
        f"origin in NumPy, {USE_FLOAT64}",
    )
    return moved


def noisy_changes(
    key: Array, change: TracedFunction, pose: Change, control: Array, num_noises: int
) -> Change:
    """One step's changes to each particle's x, y and heading."""
    size, dtype = len(pose[0]), pose[0].dtype
    change = with_fast_functions(change)
    if on_cpu() or not num_noises:
        noise = materialize(random.bits_to_normal(random.bits(key, (num_noises, size), dtype)))
        return jax.vmap(change, (1, None, 1))(jnp.stack(pose), control, noise)
    noises = tuple(map(random.bits_to_normal, separate_bits(key, num_noises, size, dtype)))
    return jax.vmap(call_on_parts, (None, 0, None, 0))(change, tuple(pose), control, noises)


@tuned_jit(static_argnums=(4, 5, 6))
def _propagate(
    key: Array,
    change: TracedFunction,
    poses: Array,
    controls: Array,
    num_noises: int,
    paths: bool,
    axes: Axes,
) -> tuple[Array, Array, Array]:
    def on_device(
        key: Array, change: TracedFunction, poses: Array, controls: Array
    ) -> tuple[Array, Array]:
        own_key = random.fold_in(key, lax.axis_index(axes)) if axes else key
        moved, is_resolved = _in_batches(own_key, change, poses, controls, num_noises, paths)
        return moved, is_resolved[None]

    def run(*arguments: Any) -> tuple[Array, Array]:
        return over_rows(on_device, axes, arguments, (False, False, True, False))

    moved, is_resolved = sharded_like_rows(run, (key, change, poses, controls), poses, 1)
    return moved, jnp.isfinite(poses).all(), is_resolved.all()


def _in_batches(
    key: Array,
    change: TracedFunction,
    poses: Float[Array, "n 3"],
    controls: Float[Array, "steps k"],
    num_noises: int,
    paths: bool,
) -> tuple[Array, Array]:
    dtype = change.output[0].dtype
    poses, controls = poses.astype(dtype), controls.astype(dtype)
    size = len(poses)
    num_batches, width = even_batches(size, cache_batch_size(1, _BATCH))

    def add_batch(batch: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        moved, farthest, travel = carry
        # The last batch may overlap the one before, whose poses it then draws again.
        first = jnp.minimum(batch * width, size - width)
        x, y, heading = lax.dynamic_slice_in_dim(poses, first, width).T
        start = x, y, heading
        offsets = _offsets(random.fold_in(key, batch), change, start, controls, num_noises, paths)
        ends = jnp.stack([(a + b).T for a, b in zip(start, offsets, strict=True)], -1)
        return (
            lax.dynamic_update_slice_in_dim(moved, ends, first, 0),
            jnp.maximum(farthest, _largest(start)),
            jnp.maximum(travel, _largest(offsets)),
        )

    empty = jnp.zeros((size, len(controls), 3) if paths else (size, 3), dtype)
    zero = jnp.zeros((), dtype)
    moved, farthest, travel = lax.fori_loop(0, num_batches, add_batch, (empty, zero, zero))
    is_lost = (
        (spacing(farthest) > np.spacing(np.float32(FARTHEST)))
        & (spacing(farthest) > _COARSEST_SHARE_OF_TRAVEL * travel)
        & (travel > 0)
    )
    return jnp.where(is_lost, jnp.nan, moved), ~is_lost


def _offsets(
    key: Array, change: TracedFunction, start: Change, controls: Array, num_noises: int, paths: bool
) -> Change:
    """How far each pose has come from its start: at the end, or after each step."""

    def step(base: Change, offset: Change, t: Array) -> tuple[Change, Change | None]:
        pose = _add(base, offset)
        control = read_row(controls, jnp.minimum(t, len(controls) - 1))
        changes = noisy_changes(random.fold_in(key, t), change, pose, control, num_noises)
        if len(controls) % length:
            changes = jax.tree.map(lambda part: jnp.where(t < len(controls), part, 0), changes)
        offset = _add(offset, changes)
        return offset, offset if paths else None

    def block(sums: tuple[Any, ...], steps: Array) -> tuple[tuple[Any, ...], Change | None]:
        total, remainder = sums
        base = _add(start, total)
        offset, path = lax.scan(lambda offset, t: step(base, offset, t), remainder, steps)
        sums = tuple(zip(*map(two_sum, total, offset), strict=True))
        return sums, path and _add(total, path)

    num_blocks = -(-len(controls) // _BLOCK_STEPS)
    length = -(-len(controls) // num_blocks)
    steps = lax.iota(np.int32, num_blocks * length).reshape(num_blocks, length)
    zeros = jax.tree.map(jnp.zeros_like, start)
    (total, _), path = lax.scan(block, (zeros, zeros), steps)
    if not paths:
        return total
    return jax.tree.map(lambda part: part.reshape(steps.size, -1)[: len(controls)], path)


def _add(left: Change, right: Change) -> Change:
    return jax.tree.map(jnp.add, left, right)


def _largest(parts: Change) -> Array:
    return lax.stop_gradient(jnp.maximum(jnp.abs(parts[0]), jnp.abs(parts[1]))).max()
