"""A whole run: its pilots, then longer and longer plans until the verdict is content."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from jaxtyping import Array

from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.platform import is_eager
from jaxsample.mcmc._driver.checkpointer import Checkpointer, SaveSchedule
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.lengths import Lengths, next_plan
from jaxsample.mcmc._driver.pilot import Pilots, run_pilot
from jaxsample.mcmc._driver.run import Driver, Outcome, RunState
from jaxsample.mcmc._driver.transport_pilot import look_for_scales
from jaxsample.mcmc._result import Result
from jaxsample.mcmc._tuning.far_tails import with_tails_drawn_in


class WholeRun(NamedTuple):
    """`key` and `job` are the user's, before any pilot."""

    key: Array
    job: Job
    thin: int
    lengths: Lengths
    loop: ChunkedLoop
    schedule: SaveSchedule | None

    def result(self) -> Result:
        key, job, thin, lengths, loop, schedule = self
        if schedule and schedule.has_saves(job.devices):
            return self._after(schedule.saved_pilots(key, job, thin), resumes=True)
        pilot = None
        if job.target.stand_ins:
            pilot = run_pilot(key, job, lengths.plan.num_draws, loop, bool(schedule))
        return self._after(Pilots(pilot), resumes=False)

    def _after(self, pilots: Pilots, resumes: bool) -> Result:
        with self._started(pilots, resumes) as (driver, state):
            may_look = self.job.may_transport and pilots.transport is None
            found = look_for_scales(driver, state) if may_look else None
            if found is None:
                outcome, stop_reason = self._grown(driver, state)
                if not self._falls_short_of_tails(outcome):
                    return driver.result(outcome, stop_reason)
        resumed = self._replace(lengths=self.lengths._replace(plan=state.plan))
        del state
        if found is not None:
            return resumed._after(pilots._replace(transport=found), resumes=False)
        key, job = Pilots(pilots.stand_ins).applied_to(self.key, self.job)
        target = with_tails_drawn_in(job.target, outcome.far_tails.ranges)
        del outcome
        again = self._replace(key=key, job=job.replace(target=target, warm_starts=None))
        return again._after(Pilots(), resumes=False).replace(has_drawn_tails_in=True)

    @contextlib.contextmanager
    def _started(self, pilots: Pilots, resumes: bool) -> Iterator[tuple[Driver, RunState]]:
        key, job = pilots.applied_to(self.key, self.job)
        saver = self.schedule and Checkpointer(self.key, job, self.thin, self.schedule, pilots)
        with saver or contextlib.nullcontext():
            driver = Driver(key, job, self.thin, self.loop, saver.save if saver else None)
            if saver and resumes:
                yield driver, saver.resume(driver, self.lengths)
            else:
                driver.precompile(self.lengths.plan)
                yield driver, driver.start(self.lengths.plan)

    def _grown(self, driver: Driver, state: RunState) -> tuple[Outcome, str | None]:
        """If the run chose its own length, it also says why it ended."""
        plan = state.plan
        while True:
            outcome = driver.carry_out(plan, state)
            if not is_eager() or self._falls_short_of_tails(outcome):
                return outcome, None
            self.loop.note(f"ESS {float(outcome.verdict.ess_bulk):,.0f}")
            further = next_plan(self.job, self.lengths, outcome)
            if isinstance(further, str | None):
                return outcome, further
            plan = further

    def _falls_short_of_tails(self, outcome: Outcome) -> bool:
        """And whether a new run, in which they are light, is to be made."""
        return not self.schedule and self.job.may_draw_tails_in and outcome.falls_short_of_tails
