"""Looking for hidden scales in warm-up, and if there are any, learning a `Transport` for them."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.trees import dimension_of
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.run import Driver, RunPlan, RunState
from jaxsample.mcmc._driver.warmup_course import Course
from jaxsample.mcmc._flat import Layout
from jaxsample.mcmc._tuning.hidden_scales import Survey, find_transport, refit_transport
from jaxsample.mcmc._tuning.step_size import SEARCH_SHARE
from jaxsample.mcmc._tuning.transport import Transport

# Shares of warm-up: before its trajectories grow long, and once divergences have had time to show.
_LOOKS = SEARCH_SHARE, 0.9
# A transport has to repay a second compilation, unless chains diverge without it.
_LEAST_GAIN, _LEAST_GAIN_IF_DIVERGING = 3.0, 1.5
_MOST_SURVEYED, _MOST_ROUNDS = 32, 4
# In the log of a scale's power.
_SETTLED_SHIFT = 0.5


class TransportPilot(NamedTuple):
    """As `Pilot`, which it follows if there is one."""

    key: Array
    transport: Transport
    positions: PyTree

    @classmethod
    def blank(cls, key: Array, job: Job, outline: dict[str, Any]) -> Self:
        """With the shapes and devices of one that has run."""
        positions = job.blank_positions()
        dtype = np.result_type(*(leaf.dtype for leaf in jax.tree.leaves(positions)))
        transport = Transport.blank(outline, dimension_of(job.target.centre), dtype)
        return cls(job.devices.replicate(key), transport, positions)

    def applied_to(self, job: Job) -> Job:
        return job.transported(self.transport).replace(warm_starts=self.positions)


def look_for_scales(driver: Driver, state: RunState) -> TransportPilot | None:
    """Warm `state` up until a scale shows. Looking does not change the run."""
    length = Course.of(driver.job, state.plan.num_warmup).laps[0]
    for step in (int(share * length) for share in _LOOKS):
        if not 0 < step >= state.warmup_steps:
            continue
        driver.warm_up(state, step)
        least_gain = _LEAST_GAIN_IF_DIVERGING if state.chains.tuning.diverges else _LEAST_GAIN
        points = driver.job.devices.to_host(state.chains.state.flat).T
        if transport := find_transport(_survey(driver, state, points), least_gain):
            return _refined(driver, state, transport, points)
    return None


def _refined(
    driver: Driver, state: RunState, transport: Transport, points: np.ndarray
) -> TransportPilot:
    """Freed of the funnel, chains find the scales' true place, and it is fitted again there."""
    job, plan = driver.job, RunPlan(driver.job.usual_warmup, state.plan.num_draws)
    layout: Layout = state.chains.state.layout

    def pilot_of(key: Array, transport: Transport, points: np.ndarray) -> TransportPilot:
        rounded = jax.tree.map(lambda leaf: leaf.astype(state.chains.state.flat.dtype), transport)
        positions = layout.unflatten(rounded.scores(points.astype(float)).T)
        return TransportPilot(key, rounded, job.devices.split(positions))

    # These runs take no draws, so the keys for those are free.
    pilot = pilot_of(state.start.draw_key, transport, points)
    for _ in range(_MOST_ROUNDS):
        own = driver.for_pilot(pilot.key, pilot.applied_to(job))
        own.precompile(plan)
        reached = own.search(plan, int(SEARCH_SHARE * plan.num_warmup))
        scores = job.devices.to_host(reached.chains.state.flat).T
        points = pilot.transport.original(scores.astype(float))[0]
        shifts = np.median(scores[:, transport.scales], 0) * transport.exponents
        transport = refit_transport(_survey(driver, state, points), transport)
        pilot = pilot_of(reached.start.draw_key, transport, points)
        if abs(shifts).max() < _SETTLED_SHIFT:
            break
    return pilot


def _survey(driver: Driver, state: RunState, points: np.ndarray) -> Survey:
    def evaluate(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_densities, gradients = driver.evaluate(state, rows.T)
        return log_densities.astype(float), gradients.T.astype(float)

    few = points[:_MOST_SURVEYED].astype(float)
    shapes = [shape for shape, _ in state.chains.state.layout.leaves]
    return Survey(evaluate, few, evaluate(few)[1], shapes)
