"""One run of chains, from its starts through warm-up to any number of draws."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.numerics.namespace import on_device, on_host
from jaxsample._core.numerics.narrowing import NeedsFloat64
from jaxsample._core.platform import is_eager
from jaxsample._core.report.names import leaves_of, named_leaves
from jaxsample._core.report.problems import (
    Problem,
    SamplingError,
    any_occurred,
    blank_if,
    is_invalid,
    raise_if_invalid,
    unless,
)
from jaxsample._core.xla.precompile import precompile
from jaxsample.mcmc._checks.tails import cut_angles, heavy_tails
from jaxsample.mcmc._checks.verdict import Verdict, judge_run
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.programs import Chains
from jaxsample.mcmc._driver.stages import Span, Stages, StagesWithHost
from jaxsample.mcmc._driver.stores import DeviceStore, Store, store_kind
from jaxsample.mcmc._driver.warmup_course import Course
from jaxsample.mcmc._result import Result
from jaxsample.mcmc._tuning.far_tails import FarTails, far_tails
from jaxsample.targets._shared import (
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
        ess_per_draw: the most that a verdict has found. It thins a long run, and so cannot see
            all of that one's ESS.
    """

    num_warmup: int
    num_draws: int
    warmup_retries: int = 0
    doublings: int = 0
    previous: tuple[float, float] | None = None
    ess_per_draw: float = 0.0


class Start(NamedTuple):
    """What a run keeps from its start. It follows from the key, so a checkpoint leaves it out."""

    warmup_key: Array
    draw_key: Array
    checks: tuple[Problem, ...]
    integers: dict[str, Array]


@dataclasses.dataclass
class RunState:
    """How far a run has come. It changes in place, so that no caller keeps old chains alive.

    Attributes:
        warmed: the chains at the end of a warm-up that may yet have to go on.
    """

    plan: RunPlan
    start: Start
    chains: Chains
    store: Store
    warmup_steps: int = 0
    draw_steps: int = 0
    warmed: Chains | None = None


class Outcome(NamedTuple):
    """A run that has reached its plan. `ends` are the chains' last positions and log densities."""

    state: RunState
    checks: tuple[Problem, ...]
    verdict: Verdict
    far_tails: FarTails
    ends: tuple[PyTree, Array]

    @property
    def falls_short_of_tails(self) -> bool:
        """Whether it does, and a change of variables could cure the run."""
        return self.far_tails.are_worth_curing and not any_occurred(self.verdict.numerical)


def _save_nothing(state: RunState, is_done: bool) -> None:
    pass


class Driver:
    """Calls the compiled programs from Python. It holds only what is fixed for the whole run.

    Args:
        save: `save(state, is_done)`, called after each chunk of steps, and when a plan is reached.
    """

    def __init__(
        self,
        key: Array,
        job: Job,
        thin: int,
        loop: ChunkedLoop,
        save: Callable[[RunState, bool], None] | None = None,
    ) -> None:
        self.job, self.thin, self.loop = job, thin, loop
        self._store_kind = store_kind(job, is_saved=save is not None)
        self._save = save or _save_nothing
        self._key = job.devices.replicate(key)
        self._stages = (StagesWithHost if job.is_refitted_on_host else Stages)(job)

    def for_pilot(self, key: Array, job: Job) -> "Driver":
        """One that saves nothing, but has the same kind of store, and so the same programs."""
        save = None if self._save is _save_nothing else lambda state, is_done: None
        return Driver(key, job, 1, self.loop, save)

    def carry_out(self, plan: RunPlan, state: RunState) -> Outcome:
        """Go on from `state` to the plan's lengths. A longer warm-up drops the draws so far."""
        if is_eager() and state.plan.num_warmup != plan.num_warmup:
            self._reopen_warmup(state, plan)
        state.plan, store, thin = plan, state.store, self.thin
        self.loop.plan(plan.num_draws * thin - state.draw_steps)
        self.warm_up(state, plan.num_warmup)
        if not state.draw_steps:
            state.warmed = state.chains if plan.warmup_retries else None
        for num_drawn in store.laps(plan.num_draws):
            store.make_room(state.chains, plan.num_draws)
            self._run("sampling", self._draw, state, state.draw_steps, num_drawn * thin)
            store.flush(state.chains, num_drawn)
        self._save(state, True)
        return self._outcome(state)

    def warm_up(self, state: RunState, stop: int) -> None:
        """Up to that step."""
        course = Course.of(self.job, state.plan.num_warmup)
        again = course.repeatable
        self.loop.plan(stop - state.warmup_steps)
        while again and state.warmup_steps <= again.stop < stop:
            self._run("warm-up", self._warm_up, state, state.warmup_steps, again.stop)
            if not course.repeats(self.job, state.chains):
                break
            self.loop.plan(len(again))
            state.warmup_steps = again.start
        for end in (*(end for end in course.laps[:-1] if end < stop), stop):
            self._run("warm-up", self._warm_up, state, state.warmup_steps, end)

    def evaluate(self, state: RunState, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """See `Stages.evaluate`."""
        return self._stages.evaluate(state.start.warmup_key, state.chains, state.store, points)

    def search(self, plan: RunPlan, num_steps: int) -> RunState:
        """Only the first steps of warm-up, in which the chains find their way from the starts."""
        state = self.start(plan)
        self.loop.plan(num_steps)
        self.loop.run("pilot", lambda _, *steps: self._warm_up(state, *steps), None, num_steps)
        return state

    def start(self, plan: RunPlan) -> RunState:
        state, target = self._first_state(plan), self.job.target
        try:
            raise_if_invalid(state.start.checks)
        except SamplingError as error:
            if np.all(state.chains.state.log_density == -np.inf) and is_finite_in_float64(target):
                raise NeedsFloat64("In float32 the log density overflows at every start.") from None
            raise SamplingError(f"{error} {target.source.blame(target)}".strip()) from None
        return state

    def result(self, outcome: Outcome, stop_reason: str | None = None) -> Result:
        job, state, verdict = self.job, outcome.state, outcome.verdict
        draws, stats, moments = state.store.contents(state.plan.num_draws)
        outputs, like = verdict.outputs, state.chains.acceptance
        if not is_eager():
            draws, moments, outputs = blank_if(
                is_invalid(outcome.checks), (draws, moments, outputs)
            )
        return Result(
            checks=(*outcome.checks, *verdict.checks),
            draws=draws,
            stats=stats,
            moments=moments,
            acceptance_rate=on_device(verdict.acceptance_rate, like),
            num_divergences=on_device(verdict.num_divergences, like),
            tuning=on_device(state.chains.tuning, like),
            outputs=outputs,
            source=job.target.source,
            num_chains=job.num_chains,
            num_warmup=state.plan.num_warmup,
            num_draws=state.plan.num_draws,
            thin=self.thin,
            batch_size=job.batch_size,
            num_groups=job.num_groups,
            scattered=job.is_scattered,
            keeps_all=job.keeps_all,
            stop_reason=stop_reason,
            angles=job.angles,
            reparameterized=job.reparameterized,
        )

    def _first_state(self, plan: RunPlan) -> RunState:
        store = self._store_kind(self.job, self._stages.transition, plan.num_draws)
        chains, keys, checks = self._stages.start(self._key, store)
        starts = named_leaves(chains.anchor).items()
        integers = {name: leaf for name, leaf in starts if leaf.dtype.kind != "f"}
        return RunState(plan, Start(*keys, checks, integers), chains, store)

    def _reopen_warmup(self, state: RunState, plan: RunPlan) -> None:
        warmed, done = state.warmed, state.plan.num_warmup
        vars(state).update(vars(self.start(plan)))
        if warmed is not None and done in Course.of(self.job, plan.num_warmup).laps:
            state.chains, state.warmup_steps = warmed, done

    def _run(
        self, label: str, advance: Callable[..., Array], state: RunState, start: int, stop: int
    ) -> None:
        def save() -> None:
            self._save(state, False)

        self.loop.run(label, lambda _, *steps: advance(state, *steps), None, stop, start, save)

    def _warm_up(self, state: RunState, start: int, stop: int) -> Array:
        """Like `_draw`, it returns an array to wait for."""
        key, span = state.start.warmup_key, Span(start, stop)
        length = Course.of(self.job, state.plan.num_warmup).length_at(start)
        state.chains = self._stages.warm_up(key, state.chains, state.store, span, length)
        state.warmup_steps = stop
        return state.chains.state.log_density

    def _draw(self, state: RunState, start: int, stop: int) -> Array:
        key, span = state.start.draw_key, Span(start, stop)
        state.chains = self._stages.draw(key, state.chains, state.store, span, self.thin)
        state.draw_steps = stop
        return state.chains.acceptance

    def _outcome(self, state: RunState) -> Outcome:
        job, target = self.job, self.job.untransported or self.job.target
        history, pole = state.store.history(state.chains, state.plan.num_draws)
        checks = (*state.start.checks, pole)
        raise_if_invalid(checks)
        sample = self._sample(state.chains, history)
        verdict = self._judge(state, sample)
        tails = far_tails(target, sample.positions, verdict.ranges, leaves_of(history))
        numerical = verdict.numerical
        if job.store == "moments":
            numerical += (*heavy_tails(history, job.kept_names), *cut_angles(history, job.angles))
        sample = sample._replace(gives_evidence="log_evidence" in verdict.outputs)
        numerical += (
            *rounding_problems(target, sample),
            coarse_quantities(verdict.ranges, history),
        )
        if job.transport is not None:
            with np.errstate(all="ignore"):
                visited = on_host((state.chains.state.flat, state.chains.anchor))
                numerical += (job.transport.rounding(*visited),)
        if not is_eager():
            # Chains that could not start stand still, which is not for rounding.
            numerical = unless(is_invalid(checks), numerical)
        verdict = verdict.replace(numerical=numerical, unreached=tails.problems)
        return Outcome(state, checks, verdict, tails, sample[:2])

    def _sample(self, chains: Chains, history: PyTree) -> Sample:
        """What the checks read, on the host if they run there."""
        draws = on_host(history) if self.job.is_judged_on_host else history
        sample = Sample(*self._stages.ends(chains), chains.anchor, draws)
        if self.job.transport is None:
            return sample
        # Rounding and tails are measured in the target's own coordinates.
        (ends, log_det), (anchors, _) = (
            self.job.transport.of_chains(on_host(each))
            for each in (sample.positions, sample.others)
        )
        return Sample(ends, on_host(sample.log_density) - log_det, anchors, draws)

    def _judge(self, state: RunState, sample: Sample) -> Verdict:
        return judge_run(
            sample.draws,
            state.start.integers,
            self._stages.transition,
            state.chains,
            (sample.positions, sample.log_density),
            state.draw_steps,
            self.job.is_scattered,
            self.job.num_groups,
        )

    def precompile(self, plan: RunPlan, more: Callable[[RunState], object] = id) -> None:
        """Start compiling the run's programs, and any `more` that take its first state."""
        job = self.job
        if not is_eager() or job.devices.mesh is not None:
            return

        def call_programs() -> None:
            state = self._first_state(plan)
            if plan.num_warmup:
                self._warm_up(state, 0, 0)
            more(state)
            # The other stores need real values between their programs.
            if isinstance(store := state.store, DeviceStore):
                store.make_room(state.chains, plan.num_draws)
                self._draw(state, 0, 0)
                store.flush(state.chains, plan.num_draws)
                history, _ = store.history(state.chains, plan.num_draws)
                sample = self._sample(state.chains, history)
                if not job.is_judged_on_host:
                    self._judge(state, sample)
                precompile_rounding(job.untransported or job.target, sample)

        functions = self._stages.transition, job.target.to_values, job.judged
        inputs = self._key, functions, job.target.centre, job.starts
        precompile(call_programs, inputs, job.num_chains, plan.num_draws, plan.num_warmup > 0)
