"""A localiser's settings, its start, and its step for a live robot."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import (
    as_count,
    as_key,
    as_real,
    as_setting,
    is_finite,
    require,
    working_dtype,
)
from jaxsample._core.memory import require_room
from jaxsample._core.series import as_data
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import one_step
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random._shared import draw_batch
from jaxsample.robotics._belief import Belief, Fix, first_belief
from jaxsample.robotics._clusters import CELL_SIZE
from jaxsample.robotics._motion import Motion, as_controls, require_motion, trace_motion
from jaxsample.robotics._poses import as_poses, require_near_origin
from jaxsample.robotics._sensor import Sensor, trace_random_pose, trace_sensor
from jaxsample.robotics._steps import Steps
from jaxsample.weights._shared import MOST_SLOTS

START_SD: Any = (0.1, 0.1, 0.05)
_CANDIDATES_PER_PARTICLE = 50
_BYTES_PER_POSE = 120


class Localizer(Struct):
    """A particle filter on poses, for a live robot. `localize` runs it over a whole log.

    Attributes:
        num_candidates: how many poses a search of the whole map tries; by default 50 for each
            particle. There is one at a global start, and whenever the fit is poor.
        min_distance, min_turn: an observation is used only once the robot has moved or turned
            this much since the last, as the same view again is no new evidence.
        kidnap_probability: that the robot was carried off between two updates. At 0 there is no
            recovery.
        search_below: search when the running fit is below this.
        cell_size: places nearer together than about two cells count as one.
    """

    motion: Motion
    sensor: Sensor
    _: dataclasses.KW_ONLY
    num_particles: int = static(default=5000)
    num_candidates: int | None = static(default=None)
    min_distance: ArrayLike = 0.01
    min_turn: ArrayLike = 0.01
    kidnap_probability: ArrayLike = 1e-6
    search_below: ArrayLike = 0.75
    cell_size: ArrayLike = CELL_SIZE

    def __post_init__(self) -> None:
        require_motion(self.motion)
        if not isinstance(self.sensor, Sensor):
            raise TypeError(
                "sensor must be a js.robotics.RangeBearing, a LikelihoodField, or an object of "
                f"your own subclass of Sensor; got {type(self.sensor).__name__}."
            )
        fields = vars(self)
        fields["num_particles"] = as_count("num_particles", self.num_particles, 1, MOST_SLOTS)
        if self.num_candidates is not None:
            fields["num_candidates"] = as_count("num_candidates", self.num_candidates, 1, 2**29)
        for name in ("min_distance", "min_turn"):
            fields[name] = as_setting(name, fields[name])
        for name in ("kidnap_probability", "search_below"):
            fields[name] = as_setting(name, fields[name], most=1)
        fields["cell_size"] = as_setting("cell_size", self.cell_size, positive=True)

    def init(
        self, key: Array, start: ArrayLike | None = None, start_sd: ArrayLike = START_SD
    ) -> Belief:
        """Start anywhere, round one pose with sds `start_sd`, or from `num_particles` poses."""
        key, size = as_key(key), self.num_particles
        needed = _BYTES_PER_POSE * (size + self._search_size)
        require_room("The particles and a search", needed, "Use fewer particles or candidates.")
        if start is None:
            return _anywhere(key, trace_random_pose(self.sensor), self.cell_size, size)
        start = as_poses("start", start, 2 if np.ndim(start) == 2 else 1)
        require(is_finite(start), "start must be finite.")
        require_near_origin("start", start[..., :2])
        sds = as_real("start_sd", start_sd)
        require(
            sds.shape in ((), (3,)) and (sds >= 0) & is_finite(sds),
            "start_sd must be one sd, or one each for x, y and heading.",
        )
        if start.ndim == 2 and len(start) != size:
            raise ValueError(f"start has {len(start)} poses, but num_particles is {size}.")
        return _around(key, start, sds * (start.ndim == 1), self.cell_size, size)

    def step(
        self, key: Array, control: ArrayLike, observation: PyTree, state: Belief
    ) -> tuple[Belief, Fix]:
        """Move by the control, then take in the observation. Read `ok` in what it reports."""
        if not isinstance(state, Belief):
            raise TypeError(
                "state must come from init or step; the order is step(key, control, observation, "
                f"state). Got {type(state).__name__}."
            )
        control = as_controls("control", self.motion, control, 1, may_wait=False)
        observation = as_data("observation", observation)
        rows = jax.tree.map(lambda leaf: leaf[None], observation)
        return _step(as_key(key), self.traced(rows), control, observation, state)

    def traced(self, observations: PyTree) -> Steps:
        """Ready to compile, for observations like these, which have one row for each step."""
        self.sensor.check_observations(observations)
        dtype = working_dtype(float)
        return Steps(
            trace_motion(self.motion, dtype),
            trace_sensor(self.sensor, one_step(observations), dtype),
            *(self.min_distance, self.min_turn, self.kidnap_probability, self.search_below),
            self.motion.NUM_NOISES,
            self._search_size,
        )

    @property
    def _search_size(self) -> int:
        return self.num_candidates or _CANDIDATES_PER_PARTICLE * self.num_particles


@tuned_jit()
def _step(
    key: Array, steps: Steps, control: Array, observation: PyTree, state: Belief
) -> tuple[Belief, Fix]:
    return steps.advance(key, control, observation, state)


@tuned_jit(static_argnums=3)
def _anywhere(key: Array, random_pose: TracedFunction, cell_size: ArrayLike, size: int) -> Belief:
    cloud = draw_batch(random_pose, key, size, axis=-1)
    return first_belief(cloud.astype(working_dtype(float)), 1, cell_size)


@tuned_jit(static_argnums=4)
def _around(key: Array, start: Array, sds: Array, cell_size: ArrayLike, size: int) -> Belief:
    poses = start + sds * materialize(random.normal(key, (size, 3)))
    return first_belief(poses.T.astype(working_dtype(float)), 0, cell_size)
