"""Short runs before warm-up, in which the change of variables is learned. Then it is frozen."""

from typing import Any, NamedTuple, Self

from jax import lax
from jaxtyping import Array, PyTree

from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.platform import is_eager
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.run import Driver, RunPlan
from jaxsample.mcmc._driver.transport_pilot import TransportPilot
from jaxsample.mcmc._tuning.stand_ins import refit
from jaxsample.mcmc._tuning.step_size import SEARCH_SHARE
from jaxsample.targets._shared import StandIn

_SHORT_ROUNDS, _MOST_ROUNDS = 2, 5


class Pilot(NamedTuple):
    """What the rounds leave: the key for the rest of the run, and where its chains start."""

    key: Array
    stand_ins: dict[str, StandIn]
    positions: PyTree

    @classmethod
    def blank(cls, key: Array, job: Job) -> Self:
        """With the shapes and devices of one that has run."""
        key, stand_ins = job.devices.replicate((key, job.target.stand_ins))
        return cls(key, stand_ins, job.blank_positions())

    def applied_to(self, job: Job) -> Job:
        target = job.target.with_stand_ins(self.stand_ins)
        return job.replace(target=target, warm_starts=self.positions)


class Pilots(NamedTuple):
    """Those that a run has had, in order."""

    stand_ins: Pilot | None = None
    transport: TransportPilot | None = None

    def applied_to(self, key: Array, job: Job) -> tuple[Array, Job]:
        for pilot in self:
            if pilot is not None:
                key, job = pilot.key, pilot.applied_to(job)
        return key, job


class _Progress(NamedTuple):
    pilot: Pilot
    num_rounds: Any
    is_settled: Any


def run_pilot(key: Array, job: Job, num_draws: int, loop: ChunkedLoop, is_saved: bool) -> Pilot:
    """The last three arguments are the run's own, whose compiled programs the pilot shares."""
    plan, devices = RunPlan(job.usual_warmup, num_draws), job.devices
    driver = Driver(key, job, 1, loop, (lambda state, is_done: None) if is_saved else None)

    def refitted(key: Array, job: Job, positions: PyTree) -> tuple[Any, Array]:
        rescaling = devices.replicate(job.target.rescaling)
        return refit(key, rescaling, positions, devices, job.batch_size)

    def one_round(at: _Progress) -> _Progress:
        own, short = at.pilot.applied_to(job), int(SEARCH_SHARE * plan.num_warmup)
        # Chains that are still far off need a whole warm-up's long trajectories.
        num_steps = short + (plan.num_warmup - short) * (at.num_rounds >= _SHORT_ROUNDS)
        state = driver.for_pilot(at.pilot.key, own).search(plan, num_steps)
        # A round takes no draws, so their key is free.
        found, is_settled = refitted(state.start.draw_key, own, state.chains.state.position)
        return _Progress(Pilot(*found), at.num_rounds + 1, is_settled)

    driver.precompile(plan, lambda state: refitted(key, job, state.chains.state.position))
    starts = driver.start(plan).chains.state.position
    at = _Progress(Pilot(key, job.target.stand_ins, starts), 0, False)
    if not is_eager():
        return lax.while_loop(
            lambda at: ~at.is_settled & (at.num_rounds < _MOST_ROUNDS), one_round, at
        ).pilot
    while not at.is_settled and at.num_rounds < _MOST_ROUNDS:
        at = one_round(at)
    return at.pilot
