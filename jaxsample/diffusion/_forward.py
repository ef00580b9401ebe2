"""The forward process, and the loss that trains a denoiser to undo it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_choice, as_key, as_real, as_setting
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.diffusion._denoiser import PREDICTIONS, as_conditions, target_of, trace_denoiser
from jaxsample.diffusion._schedule import Schedule, as_times, require_schedule


def add_noise(
    key: Array, data: ArrayLike, t: ArrayLike, *, schedule: Schedule
) -> tuple[Array, Array]:
    """The data at time t, and the noise in them, in at least float32.

    `t` is one time, or one for each index of the data's leading axes.
    """
    require_schedule(schedule)
    data = as_real("data", data)
    return _add_noise(as_key(key), schedule, data, _times_for(data.shape, t, schedule))


def loss(
    key: Array,
    denoiser: Callable[..., Array],
    data: ArrayLike,
    *,
    schedule: Schedule,
    prediction: str = "noise",
    t: ArrayLike | None = None,
    condition: PyTree = None,
    null_condition: PyTree = None,
    drop_probability: ArrayLike = 0.1,
) -> Array:
    """The denoiser's mean squared error on each row of `data` (Ho, Jain and Abbeel, 2020).

    Args:
        denoiser: `denoiser(x, t)`, or `denoiser(x, t, condition)`, for one example.
        prediction: whether it predicts the "noise", the "data" or "v".
        t: by default, each example's is drawn uniformly.
        condition: a pytree with a row for each example.
        null_condition: takes a condition's place with `drop_probability`, to train for guidance.
    """
    require_schedule(schedule)
    data = as_real("data", data)
    if not data.ndim or not data.size:
        raise ValueError(f"data must have a row for each example; got shape {data.shape}.")
    if t is not None:
        t = jnp.broadcast_to(_times_for(data.shape[:1], t, schedule), len(data))
    conditions = as_conditions(condition, null_condition, len(data))
    example = jax.ShapeDtypeStruct(data.shape[1:], data.dtype)
    return _loss(
        as_key(key),
        trace_denoiser(denoiser, example, conditions[0]),
        schedule,
        data,
        t,
        *conditions,
        as_setting("drop_probability", drop_probability, most=1),
        as_choice("prediction", prediction, PREDICTIONS),
    )


def _times_for(shape: tuple[int, ...], t: ArrayLike, schedule: Schedule) -> Array:
    times = as_times("t", t, schedule)
    if times.shape != shape[: times.ndim]:
        raise ValueError(
            f"t must be one time, or one for each example, like the start of shape {shape}; got "
            f"shape {times.shape}."
        )
    return times


def _leading(values: Array, like: Array) -> Array:
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def _scales(schedule: Schedule, t: Array, data: Array) -> list[Array]:
    return [_leading(scale, data).astype(data.dtype) for scale in materialize(schedule.scales(t))]


@tuned_jit()
def _add_noise(key: Array, schedule: Schedule, data: Array, t: Array) -> tuple[Array, Array]:
    signal, sd = _scales(schedule, t, data)
    noise = materialize(random.normal(key, data.shape, data.dtype))
    return signal * data + sd * noise, noise


@tuned_jit(static_argnames="prediction")
def _loss(
    key: Array,
    denoiser: TracedFunction,
    schedule: Schedule,
    data: Array,
    t: Array | None,
    conditions: PyTree,
    null: PyTree,
    drop_probability: Array,
    prediction: str,
) -> Array:
    time_key, noise_key, drop_key = random.split(key, 3)
    if t is None:
        t = random.integers(time_key, 0, len(schedule), len(data)).astype(jnp.int32)
    if null is not None:
        is_dropped = random.bernoulli(drop_key, drop_probability, len(data))
        conditions = jax.tree.map(
            lambda rows, null: jnp.where(_leading(is_dropped, rows), null, rows), conditions, null
        )
    x, noise = _add_noise(noise_key, schedule, data, t)
    target = target_of(prediction, data, noise, *_scales(schedule, t, data))
    errors = jax.vmap(denoiser)(x, t, conditions).astype(data.dtype) - target
    return (errors**2).reshape(len(data), -1).mean(1)
