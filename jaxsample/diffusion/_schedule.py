"""How much of the data is left at each time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_count, as_real, as_setting, is_concrete, require
from jaxsample._core.numerics.elementary import safe_sqrt
from jaxsample._core.struct import Struct

_LONGEST = 10**6
# Ho, Jain and Abbeel's: this many steps, with betas between these.
_LINEAR_STEPS, _FIRST_BETA, _LAST_BETA = 1000, 1e-4, 0.02
_LARGEST_COSINE_BETA = 0.999


class Schedule(Struct):
    """At time t from 0 to T - 1, x = sqrt(alpha_bar[t]) data + sqrt(1 - alpha_bar[t]) noise.

    The table is kept in log space, where 1 - alpha_bar does not round to zero. Time -1 is the
    data themselves.
    """

    log_alpha_bar: ArrayLike

    def __len__(self) -> int:
        return np.shape(self.log_alpha_bar)[-1]

    @property
    def alpha_bar(self) -> Array:
        """The data's share of the variance at each time."""
        return jnp.exp(self.log_alpha_bar)

    @property
    def betas(self) -> Array:
        """The variance that each step adds, 1 - alpha_bar[t] / alpha_bar[t - 1]."""
        table: Any = self.log_alpha_bar
        # On the host the differences are taken in float64.
        steps: Any = (np if is_concrete(table) else jnp).diff(table, prepend=0)
        return -jnp.expm1(steps)

    @property
    def log_snr(self) -> Array:
        """log(alpha_bar / (1 - alpha_bar))."""
        table = jnp.asarray(self.log_alpha_bar)
        return table - jnp.log(-jnp.expm1(table))

    def scales(self, t: ArrayLike) -> tuple[Array, Array]:
        """What multiplies the data and the noise at times t; NaN for a time out of range."""
        log_alpha_bar = self.at(t)
        return jnp.exp(log_alpha_bar / 2), safe_sqrt(-jnp.expm1(log_alpha_bar))

    def at(self, t: ArrayLike) -> Array:
        """log alpha_bar at times t."""
        table = jnp.asarray(self.log_alpha_bar)
        found = table.at[t].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
        return jnp.where(jnp.asarray(t).astype(np.int32) == -1, 0, found)

    def __repr__(self) -> str:
        if not is_concrete(self) or np.ndim(self.log_alpha_bar) != 1:
            return "Schedule, traced"
        first, *_, last = np.exp(np.asarray(self.log_alpha_bar)[[0, -1]])
        return f"Schedule of {len(self):,} steps, with alpha_bar from {first:.6g} to {last:.3g}"


def linear_schedule(num_steps: int = _LINEAR_STEPS) -> Schedule:
    """Betas from 1e-4 to 0.02 at 1,000 steps (Ho, Jain and Abbeel, 2020).

    Any other number of steps follows the same curve, and so ends in the same noise.

    >>> linear_schedule(100)
    Schedule of 100 steps, with alpha_bar from 0.998105 to 4.04e-05
    """
    count = as_count("num_steps", num_steps, maximum=_LONGEST)
    stride = _LINEAR_STEPS / count
    middles = (np.arange(count) + 0.5) * stride - 0.5
    betas = _FIRST_BETA + (_LAST_BETA - _FIRST_BETA) * middles / (_LINEAR_STEPS - 1)
    return Schedule(np.cumsum(stride * np.log1p(-betas)))


def cosine_schedule(num_steps: int = 1000, offset: float = 0.008) -> Schedule:
    """alpha_bar as a squared cosine, with betas of at most 0.999 (Nichol and Dhariwal, 2021)."""
    shares = np.linspace(0, 1, as_count("num_steps", num_steps, maximum=_LONGEST) + 1)
    as_setting("offset", offset, most=1)
    left = np.cos((shares + offset) / (1 + offset) * np.pi / 2) ** 2
    return schedule_from_betas(np.minimum(1 - left[1:] / left[:-1], _LARGEST_COSINE_BETA))


def schedule_from_betas(betas: ArrayLike) -> Schedule:
    """From the variance that each step adds. The last may be 1, which leaves no signal."""
    array = as_real("betas", betas)
    if array.ndim != 1 or not 0 < len(array) <= _LONGEST:
        raise ValueError(f"betas must be 1 to {_LONGEST:,} numbers in a row; got {array.shape}.")
    if not is_concrete(array):
        return Schedule(jnp.cumsum(jnp.log1p(-jnp.where(array > 0, array, jnp.nan))))
    exact = np.asarray(betas, np.float64)
    require(
        (exact > 0).all() and (exact[:-1] < 1).all() and exact[-1] <= 1,
        "betas must be above 0 and below 1; the last may be 1.",
    )
    with np.errstate(divide="ignore"):
        return Schedule(np.cumsum(np.log1p(-exact)))


def require_schedule(schedule: Any) -> None:
    if not isinstance(schedule, Schedule):
        raise TypeError(
            "schedule must be the one that the denoiser was trained with, from linear_schedule, "
            f"cosine_schedule or schedule_from_betas; got {type(schedule).__name__}."
        )


def as_times(name: str, value: Any, schedule: Schedule, least: int = 0) -> Any:
    """Integers that index the schedule. Those on the host stay there."""
    if not isinstance(value, jax.Array):
        value = np.asarray(value) if is_concrete(value) else jnp.asarray(value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers that index the schedule; got {value.dtype}.")
    message = f"{name} must be from {least} to {len(schedule) - 1}, the schedule's last step."
    if is_concrete(value):
        require((np.asarray(value) >= least) & (np.asarray(value) < len(schedule)), message)
    value = value.astype(np.int32)
    return value if is_concrete(value) else jnp.where(value < least, len(schedule), value)
