"""One run of chains, from its starts through warm-up to any number of draws."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.numerics.narrowing import NeedsFloat64
from jaxsample._core.platform import is_eager
from jaxsample._core.report.names import leaves_of, named_leaves
from jaxsample._core.report.problems import (
    SamplingError,
    any_occurred,
    blank_if,
    is_invalid,
    raise_if_invalid,
    unless,
)
from jaxsample._core.xla.precompile import precompile
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._checks.verdict import Verdict, judge_run, last_draws, screened_history
from jaxsample.mcmc._driver import programs
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.moments import Moments
from jaxsample.mcmc._result import Result
from jaxsample.mcmc._tuning.far_tails import FarTails, far_tails
from jaxsample.targets._rounding import (
    Sample,
    coarse_quantities,
    is_finite_in_float64,
    precompile_rounding,
    rounding_problems,
)


class RunPlan(NamedTuple):
    """The lengths that a run is heading for, and what it may still do about them.

    Attributes:
        previous: the bulk ESS and R-hat before the last doubling, if the chains had not mixed.
    """

    num_warmup: int
    num_draws: int
    warmup_retries: int = 0
    doublings: int = 0
    previous: tuple[float, float] | None = None


class Run:
    """Drives the compiled programs from Python. Subclasses differ in where the draws go."""

    far_tails: FarTails
    # The chains' last positions and log densities, as of the last verdict.
    ends: tuple[PyTree, Array]
    _chains: programs.Chains
    _warmup_key: Array
    _warmup_steps: int
    _draw_steps: int

    def __init__(self, key: Array, job: Job, thin: int, loop: ChunkedLoop) -> None:
        self._job, self._thin, self._loop = job, thin, loop
        devices, target = job.devices, job.target
        self._key, self._kernel, self._density, self._to_values, self._judged = devices.replicate(
            (key, job.kernel, job.log_density, target.to_values, job.judged)
        )
        self._plan: RunPlan | None = None

    @property
    def num_screened(self) -> float:
        """The draws that the verdict can see, which bound the ESS that it can find."""
        return np.inf

    @property
    def falls_short_of_tails(self) -> bool:
        """Whether it does, and a change of variables could cure the run."""
        return self.far_tails.are_worth_curing and not any_occurred(self._verdict.numerical)

    def carry_out(self, plan: RunPlan) -> Verdict:
        """Go on to the plan's lengths. Another length of warm-up starts the run again."""
        if self._plan is None and is_eager() and self._job.devices.mesh is None:
            self._precompile(plan)
        if self._plan is None or plan.num_warmup != self._plan.num_warmup:
            self._start()
        self._plan = plan
        self._loop.plan(
            plan.num_warmup - self._warmup_steps + plan.num_draws * self._thin - self._draw_steps
        )

        def advance(_: Any, start: int, stop: int) -> programs.Chains:
            return self._warm_up(start, stop, plan.num_warmup)

        self._loop.run(
            "warm-up", advance, None, plan.num_warmup, self._warmup_steps, self._after_chunk
        )
        verdict, history = self._draw_and_judge(plan.num_draws)
        target, sample = self._job.target, self._sample(history)
        sample = sample._replace(gives_evidence="log_evidence" in verdict.outputs)
        self.far_tails = far_tails(target, sample.positions, verdict.ranges, leaves_of(history))
        coarse = coarse_quantities(verdict.ranges, history)
        # Chains that could not start stand still, which is not for rounding.
        numerical = (*verdict.numerical, *rounding_problems(target, sample), coarse)
        self._verdict = verdict.replace(
            numerical=numerical if is_eager() else unless(is_invalid(self._checks), numerical),
            unreached=self.far_tails.problems,
        )
        return self._verdict

    def result(self, stop_reason: str | None) -> Result:
        assert self._plan is not None
        job, (draws, stats, moments), outputs = self._job, self._stored(), self._verdict.outputs
        if not is_eager():
            draws, moments, outputs = blank_if(is_invalid(self._checks), (draws, moments, outputs))
        return Result(
            checks=(*self._checks, *self._verdict.checks),
            draws=draws,
            stats=stats,
            moments=moments,
            acceptance_rate=self._verdict.acceptance_rate,
            num_divergences=self._verdict.num_divergences,
            tuning=self._chains.tuning,
            outputs=outputs,
            source=job.target.source,
            num_chains=job.num_chains,
            num_warmup=self._plan.num_warmup,
            num_draws=self._plan.num_draws,
            thin=self._thin,
            batch_size=job.batch_size,
            num_groups=job.num_groups,
            scattered=job.is_scattered,
            keeps_all=job.keeps_all,
            stop_reason=stop_reason,
            angles=job.angles,
        )

    def _precompile(self, plan: RunPlan) -> None:
        job = self._job
        functions = self._kernel, self._density, self._to_values, self._judged
        inputs = self._key, functions, job.target.centre, job.starts
        sizes = job.num_chains, plan.num_draws, plan.num_warmup > 0
        precompile(lambda: self._call_programs(plan), inputs, *sizes)

    def _call_programs(self, plan: RunPlan) -> None:
        """Call each program of the run once."""
        self._place_chains()
        if plan.num_warmup:
            self._warm_up(0, 0, 0)

    def _place_chains(self) -> None:
        job = self._job
        centre = job.devices.replicate(job.target.centre)
        self._chains, (self._warmup_key, self._draw_key), self._start_checks = programs.start(
            self._key,
            self._kernel,
            self._density,
            self._to_values,
            centre,
            job.starts,
            num_chains=job.num_chains,
        )
        starts = named_leaves(self._chains.anchor).items()
        self._integer_starts = {name: leaf for name, leaf in starts if leaf.dtype.kind != "f"}

    def _warm_up(self, start: int, stop: int, num_warmup: int) -> programs.Chains:
        counts = as_counts(start, stop, num_warmup)
        self._chains = programs.warm_up(
            self._warmup_key, self._kernel, self._density, self._chains, *counts
        )
        self._warmup_steps = stop
        return self._chains

    def _start(self) -> None:
        target = self._job.target
        self._place_chains()
        try:
            raise_if_invalid(self._start_checks)
        except SamplingError as error:
            if np.all(self._chains.state.log_density == -np.inf) and is_finite_in_float64(target):
                raise NeedsFloat64("In float32 the log density overflows at every start.") from None
            raise SamplingError(f"{error} {target.source.blame(target)}".strip()) from None
        self._warmup_steps = self._draw_steps = 0
        self._checks = self._start_checks

    def _draw(self, transform: Any, store: PyTree, start: int, stop: int, offset: int) -> PyTree:
        self._chains, store = programs.draw(
            self._draw_key,
            self._kernel,
            self._density,
            self._chains,
            store,
            transform,
            *as_counts(start, stop, offset, self._thin),
        )
        self._draw_steps = offset + stop
        return store

    def _judge(self, history: PyTree) -> Verdict:
        self.ends = last_draws(self._chains.state)
        return judge_run(
            history,
            self._integer_starts,
            self._kernel,
            self._chains,
            self.ends,
            self._draw_steps,
            self._job.is_scattered,
            self._job.num_groups,
        )

    def _sample(self, history: PyTree) -> Sample:
        return Sample(*self.ends, self._chains.anchor, history)

    def _after_chunk(self) -> None:
        pass

    def _draw_and_judge(self, num_draws: int) -> tuple[Verdict, PyTree]:
        """The verdict, and the `screened_history` that it is on."""
        raise NotImplementedError

    def _stored(self) -> tuple[PyTree, dict[str, Array], Moments | None]:
        raise NotImplementedError


class DeviceRun(Run):
    """Holds every draw on the device, in segments of one length, which share their programs."""

    def _start(self) -> None:
        super()._start()
        self._segments: list[tuple[PyTree, dict[str, Array]]] = []

    def _draw_and_judge(self, num_draws: int) -> tuple[Verdict, PyTree]:
        if not self._segments:
            self._segment_draws = num_draws
        while len(self._segments) * self._segment_draws < num_draws:
            draws, stats, anchor, self._checks = self._constrain_draws(self._draw_segment())
            raise_if_invalid(self._checks)
            self._segments.append((draws, stats))
        history = self._history([draws for draws, _ in self._segments], anchor)
        return self._judge(history), history

    def _call_programs(self, plan: RunPlan) -> None:
        super()._call_programs(plan)
        store = self._draw(None, self._empty_store(plan.num_draws), 0, 0, 0)
        draws, _, anchor, _ = self._constrain_draws(store)
        history = self._history([draws], anchor)
        self._judge(history)
        precompile_rounding(self._job.target, self._sample(history))

    def _empty_store(self, size: int) -> PyTree:
        return programs.empty_store(self._kernel, self._density, self._chains, num_draws=size)

    def _draw_segment(self) -> PyTree:
        size, offset = self._segment_draws, self._draw_steps
        return self._loop.run(
            "sampling",
            lambda store, start, stop: self._draw(None, store, start, stop, offset),
            self._empty_store(size),
            size * self._thin,
        )

    def _constrain_draws(self, store: PyTree) -> tuple[Any, ...]:
        checks, devices = self._start_checks, self._job.devices
        return programs.constrain_draws(self._to_values, store, self._chains, checks, devices)

    def _history(self, segments: list[PyTree], anchor: PyTree) -> PyTree:
        derived = self._judged is not None or bool(self._to_values.program.jaxpr.eqns)
        return screened_history(segments, anchor, self._judged, derived=derived)

    def _stored(self) -> tuple[PyTree, dict[str, Array], None]:
        segments = self._segments
        draws, stats = segments[0] if len(segments) == 1 else _concatenate(segments)
        return draws, stats, None


def as_counts(*counts: Any) -> Any:
    """Arguments that compile nothing anew. In a sweep, some are traced."""
    return (np if is_concrete(counts) else jnp).array(counts, np.int32)


@tuned_jit()
def _concatenate(segments: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *segments)
