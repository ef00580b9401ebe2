"""Localisation over a whole log."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_key
from jaxsample._core.report.problems import Checked, Problem, announce, doubtful, problem_in_series
from jaxsample._core.scan import scan_steps
from jaxsample._core.series import as_series
from jaxsample._core.struct import Struct
from jaxsample._core.trees import any_of, read_row
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.robotics._belief import AMBIGUOUS, INVALID, LOST, UNSEEN, Belief, Fix
from jaxsample.robotics._localizer import START_SD, Localizer
from jaxsample.robotics._motion import Motion, as_controls
from jaxsample.robotics._sensor import Sensor
from jaxsample.robotics._steps import Steps

_MOST_LOST_SHARE = 0.25


class Track(Checked):
    """A `Fix` for each step, with a verdict on how the run ended.

    Attributes:
        poses, covariances, probabilities: of the densest cluster, given the log up to that step.
        fit, updated, searched: as in `Fix`.
        trusted: false at steps where the robot was lost, or might have been in another place.
        state: the last belief, with its `clusters()`, from which `Localizer.step` can go on.
    """

    poses: Array
    covariances: Array
    probabilities: Array
    fit: Array
    trusted: Array
    updated: Array
    searched: Array
    state: Belief

    def _facts(self) -> str:
        host = jax.device_get(self)
        x, y, heading = host.poses[-1]
        return (
            f"{len(host.poses):,} steps, {host.trusted.sum():,} trusted; {host.updated.sum():,} "
            f"updates, {host.searched.sum():,} with a search\n"
            f"ends at x {x:.3f}, y {y:.3f}, heading {heading:.3f}, with probability "
            f"{host.probabilities[-1]:.3f} and a recent fit of {host.state.running_fit:.2f}"
        )


def localize(
    key: Array,
    motion: Motion,
    sensor: Sensor,
    controls: ArrayLike,
    observations: PyTree,
    *,
    start: ArrayLike | None = None,
    start_sd: ArrayLike = START_SD,
    progress: bool | None = None,
    **settings: Any,
) -> Track:
    """Find a robot at each step of a log. Step t moves by `controls[t]`, then observes.

    Args:
        observations: one row for each step, all NaN where there is none.
        start, start_sd: as for `Localizer.init`; by default the robot may start anywhere.
        progress: True or False; by default a bar appears after two seconds.
        settings: those of `Localizer`, such as `num_particles`.

    Raises:
        SamplingError: a step left no valid weights. Under `jit` or `vmap`, the poses from that
            step on are NaN instead.

    Warns:
        SamplingWarning: the robot ended lost or in doubt, or was lost for much of the run.
    """
    key, localizer = as_key(key), Localizer(motion, sensor, **settings)
    observations, num_steps = as_series("observations", observations)
    rows, _ = as_series("controls", as_controls("controls", motion, controls, 2), num_steps)
    log = _Log(key, localizer.traced(observations), rows, observations)
    state = localizer.init(random.fold_in(key, 0), start, start_sd)
    state, fix = scan_steps("Localising", log, state, num_steps, progress)
    track = Track(
        checks=_judge(fix.fault, fix.updated, observations),
        poses=fix.pose,
        covariances=fix.covariance,
        probabilities=fix.probability,
        fit=fix.fit,
        trusted=fix.ok,
        updated=fix.updated,
        searched=fix.searched,
        state=state,
    )
    announce(track)
    return track


class _Log(Struct):
    key: Array
    steps: Steps
    controls: Array
    observations: PyTree

    def __call__(self, state: Belief, t: Array) -> tuple[Belief, Fix]:
        control, observation = read_row((self.controls, self.observations), t)
        return self.steps.advance(random.fold_in(self.key, t + 1), control, observation, state)


@tuned_jit()
def _judge(faults: Array, updated: Array, observations: PyTree) -> tuple[Problem, ...]:
    is_too_lost = (faults[-1] == LOST) | ((faults == LOST).mean() > _MOST_LOST_SHARE)
    has_readings = any_of(jax.tree.map(jnp.isfinite, observations))
    return (
        problem_in_series(Fix, faults, INVALID, invalidates=True),
        problem_in_series(Fix, faults, LOST).replace(occurred=is_too_lost),
        doubtful(
            (faults[-1] == UNSEEN) | (has_readings & ~updated.any()),
            "At the end: " + Fix.MESSAGES[UNSEEN],
        ),
        doubtful(faults[-1] == AMBIGUOUS, "At the end: " + Fix.MESSAGES[AMBIGUOUS]),
    )
