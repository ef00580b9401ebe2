"""The times at which a sampler asks the denoiser."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_choice, as_count, is_concrete, require
from jaxsample._core.report.problems import warn
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.diffusion._schedule import Schedule, as_times, require_schedule

SPACINGS = ("log_snr", "time")
# Below this alpha_bar there is nothing to denoise, and a step magnifies a network's error.
_PURE_NOISE = 4e-6
# Above this alpha_bar, starting from noise visibly pulls the samples toward zero.
_NOT_NOISE = 0.01
_LEAST_LOG_SNR = -20.0
_FEWEST_FOR_A_MEAN = 4


def time_steps(
    schedule: Schedule, num_steps: int, start_time: int | None = None, spacing: str = "log_snr"
) -> Array:
    """Distinct falling times. A sampler steps from each to the next, and from the last to the data.

    Args:
        start_time: by default the first time that is pure noise, with alpha_bar below 4e-6, or
            else the schedule's last.
        spacing: even in "log_snr", as nearly as whole numbers allow, or in "time".

    >>> time_steps(js.diffusion.linear_schedule(1000), 4, spacing="time").tolist()
    [999, 749, 499, 249]
    """
    require_schedule(schedule)
    last = len(schedule) - 1
    start = None if start_time is None else as_count("start_time", start_time, 0, last)
    count = as_count("num_steps", num_steps, maximum=(last if start is None else start) + 1)
    return _time_steps(schedule, start, count, as_choice("spacing", spacing, SPACINGS))


def as_time_steps(times: ArrayLike, schedule: Schedule) -> Array:
    if np.ndim(times) != 1 or not np.size(times):
        raise ValueError(f"times must be one or more in a row; got shape {np.shape(times)}.")
    array = as_times("times", times, schedule)
    if is_concrete(array):
        require(np.diff(array) < 0, "times must fall at each step, from the noisiest.")
    return array


def warn_unless_noise(schedule: Schedule, t: ArrayLike) -> None:
    if not is_concrete((schedule, t)):
        return
    if (alpha_bar := _alpha_bar_at(schedule, t)) > _NOT_NOISE:
        warn(
            f"Sampling starts from pure noise at time {t}, where alpha_bar is {alpha_bar:.3g} and "
            "the data still show. The samples will be pulled toward zero. Give a start, or train "
            "with a schedule that ends in noise, such as linear_schedule."
        )


def off_centre(samples: Array) -> Array:
    """Their largest mean, over their sd if that is above 1, as an untrained network's is."""
    samples = lax.stop_gradient(samples)
    if len(samples) < _FEWEST_FOR_A_MEAN:
        return jnp.zeros((), samples.dtype)
    return abs(samples.mean(0)).max() / jnp.maximum(samples.var(0).mean(), 1) ** 0.5


def warn_unless_centred(schedule: Schedule, times: Array, offset: Array) -> None:
    """Pure noise lacks what is left of the data's mean. A deterministic solver passes that on."""
    if not is_concrete((schedule, times, offset)):
        return
    alpha_bar = _alpha_bar_at(schedule, np.asarray(times)[0])
    # Above that alpha_bar, `warn_unless_noise` has spoken.
    if alpha_bar <= _NOT_NOISE and (shift := alpha_bar**0.5 * float(offset)) > _NOT_NOISE**0.5:
        warn(
            "The data's mean is so far from zero that it still shows at the first time, which "
            f"pulls the samples {shift:.2g} sds or more toward zero. Centre the data, give a start "
            "from add_noise, or use DDPM()."
        )


def _alpha_bar_at(schedule: Schedule, t: ArrayLike) -> float:
    return float(np.exp(np.asarray(schedule.log_alpha_bar)[np.asarray(t)]))


@tuned_jit(static_argnums=(2, 3))
def _time_steps(schedule: Schedule, start: ArrayLike | None, count: int, spacing: str) -> Array:
    if start is None:
        num_noisy = jnp.sum(schedule.log_alpha_bar > np.log(_PURE_NOISE))
        start = jnp.clip(num_noisy, count - 1, len(schedule) - 1)
    ranks = jnp.arange(count)
    shares = (ranks + 1) / count
    if spacing == "time":
        wanted = shares * (start + 1) - 1
    else:
        rising = -jnp.maximum(schedule.log_snr, _LEAST_LOG_SNR)
        levels = rising[0] + shares * (rising[start] - rising[0])
        wanted = jnp.interp(levels, rising, jnp.arange(len(schedule), dtype=rising.dtype))
    # Where times crowd, each is moved to the nearest that is free.
    slack = jnp.round(wanted).astype(ranks.dtype).at[-1].set(start) - ranks
    return (lax.cummax(jnp.clip(slack, 0, start - count + 1)) + ranks)[::-1].astype(np.int32)
