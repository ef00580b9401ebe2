"""The one call."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import (
    Shape,
    as_choice,
    as_count,
    as_key,
    as_real,
    as_shape,
    as_wide_dtype,
    is_finite,
    require,
    shape_for,
)
from jaxsample._core.memory import require_room
from jaxsample._core.report.problems import Problem, invalid, raise_if_invalid
from jaxsample._core.scan import scan_steps
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import read_row, write_row
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.diffusion._batches import Batching
from jaxsample.diffusion._denoiser import PREDICTIONS, as_conditions, trace_denoiser
from jaxsample.diffusion._schedule import Schedule, require_schedule
from jaxsample.diffusion._solvers import (
    DPMSolver,
    Solver,
    SolverState,
    advance,
    as_clip,
    is_deterministic,
)
from jaxsample.diffusion._times import (
    as_time_steps,
    off_centre,
    time_steps,
    warn_unless_centred,
    warn_unless_noise,
)

_WORKING_COPIES = 4


def sample(
    key: Array,
    denoiser: Callable[..., Array],
    shape: int | Sequence[int],
    num_samples: int,
    *,
    schedule: Schedule,
    solver: Solver | None = None,
    num_steps: int | None = None,
    times: ArrayLike | None = None,
    prediction: str = "noise",
    condition: PyTree = None,
    null_condition: PyTree = None,
    guidance: ArrayLike | None = None,
    start: ArrayLike | None = None,
    start_time: int | None = None,
    clip: tuple[ArrayLike, ArrayLike] | None = None,
    dtype: DTypeLike | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Array:
    """Turn noise into `num_samples` examples of this `shape`.

    Args:
        denoiser: `denoiser(x, t)`, or `denoiser(x, t, condition)`, for one example. The integer
            t indexes the schedule.
        solver: by default `DPMSolver()`.
        num_steps: calls of the denoiser, at the times of `time_steps`; by default 64 for
            `DPMSolver`, 200 for `DDIM`, and every time for `DDPM`.
        times: falling times to use instead.
        prediction: whether the denoiser predicts the "noise", the "data" or "v".
        condition: a pytree with a row for each sample.
        guidance: one weight w, or one for each sample. The prediction becomes w times that for
            the condition, plus 1 - w times that for `null_condition` (Ho and Salimans, 2022).
        start: noisy samples at `start_time`, which defaults to the schedule's last.
        clip: (lower, upper) for each step's estimate of the data. By default there is none.
        dtype: of the samples and the denoiser's input: float32, or float64 if that is turned on.
        batch_size: the most samples to give the denoiser at once.
        progress: True or False; by default a bar appears after two seconds.

    Raises:
        SamplingError: some samples are not finite. Under `jit` or `vmap` they are NaN instead.

    Warns:
        SamplingWarning: no start is given, and the first time is not yet noise for these data.
    """
    key, shape, count = as_key(key), as_shape(shape), as_count("num_samples", num_samples)
    as_count("The size of shape", math.prod(shape))
    require_schedule(schedule)
    solver = DPMSolver() if solver is None else solver
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be DDPM(), DDIM() or DPMSolver(); got {solver!r}.")
    size = _WORKING_COPIES * 4 * count * math.prod(shape)
    require_room("The samples", size, "Draw fewer at a time.")
    if start is not None:
        start = as_real("start", start)
        shape_for("start", (count, *shape), start.shape)
        require(is_finite(start), "start must be finite.")
    times, first = _choose_times(schedule, solver, num_steps, times, start_time, start is not None)
    if start is None:
        warn_unless_noise(schedule, first)
    conditions, null = as_conditions(condition, null_condition, count)
    weights = _as_guidance(guidance, null, count)

    dtype = as_wide_dtype(getattr(start, "dtype", float) if dtype is None else dtype)
    traced = trace_denoiser(denoiser, jax.ShapeDtypeStruct(shape, dtype), conditions)
    batching = Batching.of(traced, count, batch_size)
    key, batches, state, rows = _begin(
        key, solver, batching, start, (conditions, weights), shape, dtype
    )
    prediction = as_choice("prediction", prediction, PREDICTIONS)
    padded = jnp.pad(times, (0, max(len(schedule) - len(times), 0) + 1), constant_values=-1)
    steps = (schedule, solver, padded, np.int32(len(times)))
    step = _Step(key, traced, *steps, rows, null, as_clip(clip), batching, prediction)
    num_turns = batching.num_batches * len(times)
    (batches, _), _ = scan_steps("Denoising", step, (batches, state), num_turns, progress)
    samples, problem, offset = _finish(batching, batches)
    raise_if_invalid([problem])
    if start is None and is_deterministic(solver):
        warn_unless_centred(schedule, times, offset)
    return samples


def _choose_times(
    schedule: Schedule,
    solver: Solver,
    num_steps: int | None,
    times: ArrayLike | None,
    start_time: int | None,
    has_start: bool,
) -> tuple[Array, ArrayLike]:
    """The times, and a noisiest time that is known even under `jit`."""
    if times is not None:
        if num_steps is not None or start_time is not None:
            raise ValueError("times takes the place of num_steps and start_time; leave them out.")
        times = as_time_steps(times, schedule)
        return times, times[0]
    last = len(schedule) - 1
    first = last if start_time is None else as_count("start_time", start_time, 0, last)
    if num_steps is None:
        num_steps = min(first + 1, solver.DEFAULT_STEPS or first + 1)
    return time_steps(schedule, num_steps, first if has_start else start_time), first


def _as_guidance(guidance: ArrayLike | None, null: PyTree, count: int) -> Array | None:
    if (guidance is None) != (null is None):
        raise ValueError(
            "guidance and null_condition go together: the second is what stood for no condition "
            "in training."
        )
    if guidance is None:
        return None
    weights = as_real("guidance", guidance)
    require(is_finite(weights), "guidance must be finite.")
    return jnp.broadcast_to(weights, shape_for("guidance", count, weights.shape))


class _Step(Struct):
    """One step of one batch. `rows` holds the conditions and the weights of guidance, in batches.

    `times` is filled with -1 to one length, so that a new number of steps reuses the program.
    """

    key: Array
    denoiser: TracedFunction
    schedule: Schedule
    solver: Solver
    times: Array
    num_steps: ArrayLike
    rows: PyTree
    null: PyTree
    clip: Array | None
    batching: Batching
    prediction: str = static()

    def __call__(
        self, carry: tuple[Array, SolverState], turn: Array
    ) -> tuple[tuple[Array, SolverState], None]:
        batches, state = carry
        batch, index = jnp.divmod(turn, self.num_steps)
        state = jax.lax.cond(
            index == 0, lambda: self.solver.init(read_row(batches, batch)), lambda: state
        )
        t, next_t = read_row(self.times, index), read_row(self.times, index + 1)
        rows = read_row(self.rows, batch)
        # A backward pass runs the denoiser again, rather than keep its insides for every step.
        output = jax.checkpoint(self._predict)(state.x, t, *rows)
        key = random.fold_in(self.key, turn)
        state, _ = advance(
            key, self.solver, self.schedule, output, t, next_t, state, self.clip, self.prediction
        )
        return (write_row(batches, batch, state.x), state), None

    def _predict(self, x: Array, t: Array, conditions: PyTree, weights: Array | None) -> Array:
        def denoised(condition: PyTree, is_batched: bool) -> Array:
            flags = (True, False, is_batched)
            return self.batching.apply(self.denoiser, flags, x, t, condition).astype(x.dtype)

        output = denoised(conditions, True)
        if weights is None:
            return output
        plain = denoised(self.null, False)
        others = range(x.ndim - 1) if self.batching.axis else range(1, x.ndim)
        weights = jnp.expand_dims(weights, others)
        return plain + weights.astype(x.dtype) * (output - plain)


@tuned_jit(static_argnames=("shape", "dtype"))
def _begin(
    key: Array,
    solver: Solver,
    batching: Batching,
    start: Array | None,
    rows: PyTree,
    shape: Shape,
    dtype: np.dtype,
) -> tuple[Array, Array, SolverState, PyTree]:
    key, start_key = random.split(key)
    if start is None:
        batches = batching.split(random.normal(start_key, (batching.num_samples, *shape), dtype))
    else:
        batches = batching.split(
            jnp.broadcast_to(start, (batching.num_samples, *shape)).astype(dtype)
        )
    return key, batches, solver.init(batches[0]), batching.split(rows)


@tuned_jit()
def _finish(batching: Batching, batches: Array) -> tuple[Array, Problem, Array]:
    samples = batching.join(batches)
    is_bad = ~jnp.isfinite(samples).all(tuple(range(1, samples.ndim)), keepdims=True)
    problem = invalid(
        is_bad.any(),
        "{count:,} samples are not finite. Check that the denoiser is finite at every time. Where "
        'alpha_bar is 0 the noise says nothing of the data, and it has to predict "v" or "data".',
        count=is_bad.sum(),
    )
    return jnp.where(is_bad, jnp.nan, samples), problem, off_centre(samples)
