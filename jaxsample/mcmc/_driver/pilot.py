"""Short runs before warm-up, in which the change of variables is learned. Then it is frozen."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.platform import is_eager
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.run import Driver, RunPlan
from jaxsample.mcmc._tuning.stand_ins import refit
from jaxsample.mcmc._tuning.step_size import SEARCH_SHARE
from jaxsample.targets._shared import StandIn

_NUM_ROUNDS = 2


class Pilot(NamedTuple):
    """What the rounds leave: the key for the rest of the run, and where its chains start."""

    key: Array
    stand_ins: dict[str, StandIn]
    positions: PyTree

    @classmethod
    def blank(cls, key: Array, job: Job) -> Self:
        """With the shapes and devices of one that has run."""
        positions = jax.tree.map(
            lambda leaf: np.zeros((*leaf.shape, job.num_chains), leaf.dtype), job.target.centre
        )
        key, stand_ins = job.devices.replicate((key, job.target.stand_ins))
        return cls(key, stand_ins, job.devices.split(positions))

    def applied_to(self, job: Job) -> Job:
        target = job.target.with_stand_ins(self.stand_ins)
        return job.replace(target=target, warm_starts=self.positions)


def run_pilot(key: Array, job: Job, num_draws: int, loop: ChunkedLoop, is_saved: bool) -> Pilot:
    """The last three arguments are the run's own, whose compiled programs the pilot shares."""
    plan, devices = RunPlan(job.usual_warmup, num_draws), job.devices
    save = (lambda state, is_done: None) if is_saved else None

    def refitted(key: Array, job: Job, positions: PyTree) -> Pilot:
        rescaling = devices.replicate(job.target.rescaling)
        return Pilot(*refit(key, rescaling, positions, devices, job.batch_size))

    def one_round(_: object, pilot: Pilot) -> Pilot:
        own, num_steps = pilot.applied_to(job), int(SEARCH_SHARE * plan.num_warmup)
        state = Driver(pilot.key, own, 1, loop, save).search(plan, num_steps)
        # A round takes no draws, so their key is free.
        return refitted(state.start.draw_key, own, state.chains.state.position)

    driver = Driver(key, job, 1, loop, save)
    driver.precompile(plan, lambda state: refitted(key, job, state.chains.state.position))
    pilot = Pilot(key, job.target.stand_ins, driver.start(plan).chains.state.position)
    if not is_eager():
        return lax.fori_loop(0, _NUM_ROUNDS, one_round, pilot)
    for turn in range(_NUM_ROUNDS):
        pilot = one_round(turn, pilot)
    return pilot
