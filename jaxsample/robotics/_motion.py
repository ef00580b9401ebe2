"""Motion models: how one control and a few normal numbers change one pose."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_real, as_setting, is_finite, require
from jaxsample._core.numerics.elementary import safe_sqrt, sinc, wrap
from jaxsample._core.numerics.namespace import on_host
from jaxsample._core.platform import may_keep_arrays
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample._core.trees import shapes_of

Change = tuple[Array, Array, Array]


class Motion(Struct):
    """Base class of motion models. A subclass lists its settings as fields, and writes `change`.

    Attributes:
        CONTROLS: the names of a control's parts.
        NUM_NOISES: how many standard normal numbers one step takes.
    """

    CONTROLS: ClassVar[tuple[str, ...]]
    NUM_NOISES: ClassVar[int]

    def change(self, pose: Array, control: Array, noise: Array) -> Change:
        """What one step adds to x, y and heading, in the world's frame.

        It is a change, not a new pose, so that small steps far from the origin are not lost.
        """
        raise NotImplementedError

    def check_controls(self, controls: Array) -> None:
        """Raise `ValueError` for controls that make no sense. They may be traced."""


class ArcMotion(Motion):
    """Each step turns, then moves. Controls are (distance, turn).

    Attributes:
        heading_noise: the turn's sd is this times √|distance|.
        distance_noise: the distance's sd is this times |distance|.
    """

    CONTROLS: ClassVar = ("distance", "turn")
    NUM_NOISES: ClassVar = 2
    heading_noise: ArrayLike
    distance_noise: ArrayLike

    def __post_init__(self) -> None:
        for name in ("heading_noise", "distance_noise"):
            vars(self)[name] = as_setting(name, vars(self)[name])

    def change(self, pose: Array, control: Array, noise: Array) -> Change:
        distance, turn = control
        turn += self.heading_noise * safe_sqrt(jnp.abs(distance)) * noise[0]
        distance += self.distance_noise * jnp.abs(distance) * noise[1]
        return distance * jnp.cos(pose[2] + turn), distance * jnp.sin(pose[2] + turn), turn


class VelocityMotion(Motion):
    """An arc at noisy speeds, then a noisy turn (Thrun, Burgard and Fox, 2005, section 5.3).

    Controls are (v, ω, dt). The variances of v, ω and the final rate of turn are a1 v² + a2 ω²,
    a3 v² + a4 ω² and a5 v² + a6 ω². Four alphas leave the final turn out.
    """

    CONTROLS: ClassVar = ("v", "omega", "dt")
    NUM_NOISES: ClassVar = 3
    alphas: ArrayLike

    def __post_init__(self) -> None:
        vars(self)["alphas"] = _as_alphas(self.alphas, (4, 6))

    def change(self, pose: Array, control: Array, noise: Array) -> Change:
        v, omega, dt = control
        dt = jnp.where(dt < 0, jnp.nan, dt)
        alphas = jnp.pad(self.alphas, (0, 6 - np.size(self.alphas)))
        sds = safe_sqrt(alphas[::2] * v**2 + alphas[1::2] * omega**2)
        half_turn = (omega + sds[1] * noise[1]) * (dt / 2)
        # The chord of the arc. Unlike v / ω times a difference of sines, it holds at ω = 0.
        chord = (v + sds[0] * noise[0]) * dt * sinc(half_turn)
        direction = pose[2] + half_turn
        turn = 2 * half_turn + sds[2] * dt * noise[2]
        return chord * jnp.cos(direction), chord * jnp.sin(direction), turn

    def check_controls(self, controls: Array) -> None:
        require(
            controls[..., 2] >= 0,
            "The controls' dt is negative. Put the time stamps in order; time_steps gives dt.",
        )


class OdometryMotion(Motion):
    """A turn, a move and a turn, each noisy (Thrun, Burgard and Fox, 2005, section 5.4).

    Controls are (dx, dy, dθ) in the robot's frame; `odometry_controls` makes them. Each turn's
    variance is a1 turn² + a2 move², and the move's is a3 move² + a4 (first² + second turn²).
    Reversing is a negative move, not two half turns.

    Attributes:
        jitter: a shorter move than this has no direction, and so no first turn.
    """

    CONTROLS: ClassVar = ("dx", "dy", "dtheta")
    NUM_NOISES: ClassVar = 3
    alphas: ArrayLike
    jitter: ArrayLike = 0.01

    def __post_init__(self) -> None:
        vars(self)["alphas"] = _as_alphas(self.alphas, (4,))
        vars(self)["jitter"] = as_setting("jitter", self.jitter)

    def change(self, pose: Array, control: Array, noise: Array) -> Change:
        dx, dy, turn = control
        a1, a2, a3, a4 = jnp.asarray(self.alphas)
        length, sign = safe_sqrt(dx**2 + dy**2), jnp.where(dx < 0, -1, 1)
        has_direction = length > self.jitter
        first = jnp.arctan2(*jnp.where(has_direction, sign * control[1::-1], np.array([0, 1])))
        move, side = jnp.where(has_direction, sign * length, dx), jnp.where(has_direction, 0, dy)
        second = wrap(turn - first)

        first_error = safe_sqrt(a1 * first**2 + a2 * length**2) * noise[0]
        second_error = safe_sqrt(a1 * second**2 + a2 * length**2) * noise[2]
        move += safe_sqrt(a3 * length**2 + a4 * (first**2 + second**2)) * noise[1]
        direction = pose[2] + first + first_error
        c, s = jnp.cos(direction), jnp.sin(direction)
        return move * c - side * s, move * s + side * c, turn + first_error + second_error


def trace_motion(motion: Motion, dtype: np.dtype) -> TracedFunction:
    """`change(pose, control, noise)`, giving three scalars of `dtype`."""
    if type(motion) not in (ArcMotion, VelocityMotion, OdometryMotion) or not may_keep_arrays():
        return _traced(jax.tree_util.Partial(_change, motion), motion, dtype)
    leaves, structure = jax.tree.flatten(motion)
    settings = [as_real("A motion's setting", leaf) for leaf in leaves]
    traced = _traced_once(structure, tuple(shapes_of(settings)), dtype, jax.enable_x64.value)
    return traced.replace(captured=[*traced.captured, *settings])


@functools.lru_cache(16)
def _traced_once(structure: Any, settings: tuple, dtype: np.dtype, has_x64: bool) -> TracedFunction:
    """Our own models read no globals, and tracing takes as long as a GPU takes over millions."""
    motion = jax.tree.unflatten(structure, settings)
    return on_host(_traced(_change, motion, dtype, motion))


def _traced(change: Any, motion: Motion, dtype: np.dtype, *leading: Any) -> TracedFunction:
    sizes = (3, len(motion.CONTROLS), motion.NUM_NOISES)
    examples = (jax.ShapeDtypeStruct((size,), dtype) for size in sizes)
    return trace_function("the motion's change", change, *leading, *examples)


def _change(motion: Motion, pose: Array, control: Array, noise: Array) -> tuple[Array, ...]:
    parts = tuple(jnp.asarray(part, pose.dtype) for part in motion.change(pose, control, noise))
    if [part.shape for part in parts] != [()] * 3:
        raise ValueError(
            "A motion's change must return three numbers, for x, y and heading; got shapes "
            f"{[part.shape for part in parts]}."
        )
    return parts


def require_motion(motion: Motion) -> None:
    if not isinstance(motion, Motion):
        raise TypeError(
            f"motion must be a motion model, such as js.robotics.ArcMotion(0.05, 0.05), or an "
            f"object of your own subclass of js.robotics.Motion; got {motion!r}."
        )
    if missing := [name for name in ("CONTROLS", "NUM_NOISES") if not hasattr(motion, name)]:
        raise TypeError(f"{type(motion).__name__} must set {' and '.join(missing)}.")


def as_controls(
    name: str, motion: Motion, controls: ArrayLike, num_axes: int, may_wait: bool = True
) -> Array:
    """One control, or with two axes a row for each step.

    Unless it `may_wait` for the device, it checks only values that are on the host.
    """
    require_motion(motion)
    values = as_real(name, controls)
    if values.ndim != num_axes or values.shape[-1] != len(motion.CONTROLS):
        raise ValueError(
            f"For {type(motion).__name__}, {name} must be {'rows of ' * (num_axes - 1)}"
            f"({', '.join(motion.CONTROLS)}); got shape {values.shape}."
        )
    if may_wait or not isinstance(values, jax.Array):
        require(is_finite(values), f"{name} must be finite; found NaN or inf.")
        motion.check_controls(values)
    return values


def _as_alphas(alphas: ArrayLike, sizes: tuple[int, ...]) -> Array:
    values = as_real("alphas", alphas)
    if values.ndim != 1 or len(values) not in sizes:
        wanted = " or ".join(map(str, sizes))
        raise ValueError(f"alphas must be {wanted} numbers; got shape {values.shape}.")
    require((values >= 0) & is_finite(values), "alphas must be finite, and 0 or more.")
    return values
