"""One step from a time to an earlier one, given what the denoiser said."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsample import random
from jaxsample._core.arguments import as_choice, as_key, as_real, as_setting, is_concrete, require
from jaxsample._core.numerics.elementary import safe_sqrt
from jaxsample._core.struct import Struct, static
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.diffusion._denoiser import PREDICTIONS, data_from
from jaxsample.diffusion._schedule import Schedule, as_times, require_schedule


class SolverState(Struct):
    """The samples `x`, and what a multistep solver remembers of the step before."""

    x: Array
    last_data: Array | None = None
    last_log_snr: Array | None = None


class _Interval(NamedTuple):
    """The scales of data and noise at a step's two ends.

    Attributes:
        beta: the variance that the forward process adds between them.
    """

    signal: Array
    sd: Array
    next_signal: Array
    next_sd: Array
    beta: Array

    def weights(self, eta: ArrayLike) -> tuple[Array, Array, Array]:
        """Of x, of the data and of new noise, in DDIM's step."""
        # This signal-to-noise ratio over the next, and 1 minus that, each without cancelling.
        kept = (self.signal * self.next_sd / (self.sd * self.next_signal)) ** 2
        renewed = self.beta / self.sd**2
        of_x = self.next_sd / self.sd * safe_sqrt(kept * eta**2 + (1 - eta**2))
        return of_x, self.next_signal - of_x * self.signal, eta * self.next_sd * jnp.sqrt(renewed)

    def log_snrs(self) -> tuple[Array, Array]:
        """On the last step, to the data, both are the first."""
        own = 2 * jnp.log(self.signal / self.sd)
        is_last = self.next_sd == 0
        return own, jnp.where(
            is_last, own, 2 * jnp.log(self.next_signal / (self.next_sd + is_last))
        )


class Solver(Struct):
    """Acts on whole arrays. `DEFAULT_STEPS` of None means every step of the schedule."""

    DEFAULT_STEPS: ClassVar[int | None] = None

    def init(self, x: ArrayLike) -> SolverState:
        """The state of samples at the first time."""
        return SolverState(jnp.asarray(as_real("x", x)))

    def step(
        self,
        key: Array,
        output: ArrayLike,
        t: ArrayLike,
        next_t: ArrayLike,
        state: SolverState,
        *,
        schedule: Schedule,
        prediction: str = "noise",
        clip: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> tuple[SolverState, Array]:
        """From the denoiser's `output` at (`state.x`, t): the state at `next_t`, and the data seen.

        A `next_t` of -1 ends at the data.
        """
        require_schedule(schedule)
        if not isinstance(state, SolverState):
            raise TypeError(f"state must come from init or step; got {type(state).__name__}.")
        output = as_real("output", output)
        times = as_times("t", t, schedule), as_times("next_t", next_t, schedule, least=-1)
        if output.shape != state.x.shape or times[0].ndim or times[1].ndim:
            raise ValueError(
                f"output must be shaped like state.x, {state.x.shape}, with one t and one next_t; "
                f"got shapes {output.shape}, {times[0].shape} and {times[1].shape}."
            )
        require(times[1] < times[0], "next_t must be less than t.")
        prediction = as_choice("prediction", prediction, PREDICTIONS)
        return _step(as_key(key), self, schedule, output, *times, state, as_clip(clip), prediction)

    def move(self, key: Array, interval: _Interval, data: Array, state: SolverState) -> SolverState:
        raise NotImplementedError


class DDPM(Solver):
    """Ancestral sampling (Ho, Jain and Abbeel, 2020).

    Attributes:
        variance: of each step's noise. "posterior" is exact for data that are one point, and
            "beta" for standard normal data.
    """

    variance: str = static(default="posterior")

    def __post_init__(self) -> None:
        as_choice("variance", self.variance, ("posterior", "beta"))

    def move(self, key: Array, interval: _Interval, data: Array, state: SolverState) -> SolverState:
        of_x, of_data, of_noise = interval.weights(1)
        if self.variance == "beta":
            of_noise = jnp.where(interval.next_sd > 0, jnp.sqrt(interval.beta), 0)
        return SolverState(_mixed(key, materialize((of_x, of_data, of_noise)), state.x, data))


class DDIM(Solver):
    """Of first order (Song, Meng and Ermon, 2021).

    Attributes:
        eta: from 0, which adds no noise, to 1, which is `DDPM()`.
    """

    DEFAULT_STEPS: ClassVar = 200
    eta: ArrayLike = 0.0

    def __post_init__(self) -> None:
        vars(self)["eta"] = as_setting("eta", self.eta, most=1)

    def move(self, key: Array, interval: _Interval, data: Array, state: SolverState) -> SolverState:
        weights = interval.weights(jnp.asarray(self.eta, data.dtype))
        return SolverState(
            lax.cond(
                self.eta == 0,
                lambda: weights[0] * state.x + weights[1] * data,
                lambda: _mixed(key, weights, state.x, data),
            )
        )


class DPMSolver(Solver):
    """DPM-Solver++(2M), of second order (Lu et al., 2022). Its first and last steps are DDIM's."""

    DEFAULT_STEPS: ClassVar = 64

    def init(self, x: ArrayLike) -> SolverState:
        x = super().init(x).x
        return SolverState(x, jnp.zeros_like(x), jnp.full((), -np.inf, x.dtype))

    def move(self, key: Array, interval: _Interval, data: Array, state: SolverState) -> SolverState:
        if state.last_data is None or state.last_log_snr is None:
            raise TypeError("state must come from DPMSolver's own init or step.")
        log_snr, next_log_snr = interval.log_snrs()
        has_past = state.last_log_snr > -jnp.inf
        past = jnp.where(has_past, log_snr - state.last_log_snr, 1)
        reach = jnp.where(has_past, next_log_snr - log_snr, 0) / past / 2
        of_x, of_data, reach = materialize((*interval.weights(0)[:2], reach))
        midway = data + reach * (data - state.last_data)
        return SolverState(of_x * state.x + of_data * midway, data, log_snr)


def is_deterministic(solver: Solver) -> bool:
    if isinstance(solver, DDIM):
        return is_concrete(solver.eta) and not np.asarray(solver.eta)
    return isinstance(solver, DPMSolver)


def as_clip(clip: Any) -> Array | None:
    if clip is None:
        return None
    bounds = as_real("clip", clip)
    require(
        bounds.shape == (2,) and bounds[0] < bounds[1],
        "clip must be None or two numbers (lower, upper), such as (-1, 1); got {clip}.",
        clip=clip,
    )
    return bounds


def advance(
    key: Array,
    solver: Solver,
    schedule: Schedule,
    output: Array,
    t: Array,
    next_t: Array,
    state: SolverState,
    clip: Array | None,
    prediction: str,
) -> tuple[SolverState, Array]:
    """`Solver.step`, unchecked. Times that do not fall give NaN."""
    dtype, next_t = state.x.dtype, jnp.where(next_t < t, next_t, len(schedule))
    beta = -jnp.expm1(schedule.at(t) - schedule.at(next_t))
    scales = (*schedule.scales(t), *schedule.scales(next_t), beta)
    interval = _Interval(*materialize([scale.astype(dtype) for scale in scales]))
    data = data_from(prediction, output.astype(dtype), state.x, interval.signal, interval.sd)
    if clip is not None:
        # Clipping must not hide a denoiser that overflowed.
        data = jnp.where(jnp.isfinite(output), jnp.clip(data, *clip.astype(dtype)), jnp.nan)
    return solver.move(key, interval, data, state), data


_step = tuned_jit(static_argnames="prediction")(advance)


def _mixed(key: Array, weights: tuple[Array, Array, Array], x: Array, data: Array) -> Array:
    return weights[0] * x + weights[1] * data + weights[2] * random.normal(key, x.shape, x.dtype)
