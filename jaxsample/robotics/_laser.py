"""A laser on an occupancy grid (Thrun, Burgard and Fox, 2005, section 6.4)."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsample import random
from jaxsample._core.arguments import as_real, as_setting, require
from jaxsample._core.struct import Struct
from jaxsample._core.trees import take
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.robotics._poses import as_pose, compose, inverse, require_near_origin
from jaxsample.robotics._sensor import Sensor

# In units of hit_noise: a beam this near a wall is explained, and one this far is a plain miss.
_GATE, _FARTHEST_HIT = 2.0, 6.0


class _Field(Struct):
    """Flat tables of the grid, with a border of one cell that stands for all outside it."""

    scores: Array
    is_free: Array
    free_cells: Array
    num_free: Array


class LikelihoodField(Sensor):
    """An observation is one range for each angle. Each beam scores by its end's distance to a wall.

    Beams that are NaN, or not strictly between `min_range` and `max_range`, are ignored.

    Attributes:
        occupancy: the probability that each cell is occupied, with NaN or -1 for unknown. Rows run
            along y and columns along x, as in ROS and `imshow(origin="lower")`.
        resolution: a cell's side.
        angles: of the beams, anticlockwise in the sensor's frame.
        origin: the pose of the outer corner of cell [0, 0]: (x, y) or (x, y, heading).
        mount: the sensor's pose in the robot's frame.
        hit_noise: the sd of a beam's end about a wall.
        miss_likelihood: of a beam that ends far from any wall, against 1 on a wall.
        independent_beams: a scan weighs as much as this many, since its beams share their errors.
        occupied_above, free_below: a wall, and a cell that the robot can be in.
    """

    occupancy: ArrayLike
    resolution: ArrayLike
    angles: ArrayLike
    max_range: ArrayLike
    _: dataclasses.KW_ONLY
    origin: ArrayLike = (0.0, 0.0)  # type: ignore[assignment]
    mount: ArrayLike = (0.0, 0.0, 0.0)  # type: ignore[assignment]
    min_range: ArrayLike = 0.0
    hit_noise: ArrayLike = 0.15
    miss_likelihood: ArrayLike = 0.05
    independent_beams: ArrayLike = 8.0
    occupied_above: ArrayLike = 0.65
    free_below: ArrayLike = 0.2
    _field: _Field = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in ("resolution", "max_range", "hit_noise", "independent_beams"):
            fields[name] = as_setting(name, fields[name], positive=True)
        for name in ("miss_likelihood", "occupied_above", "free_below"):
            fields[name] = as_setting(name, fields[name], positive=True, most=1)
        fields["min_range"] = as_setting("min_range", self.min_range)
        require(fields["min_range"] < self.max_range, "min_range must be below max_range.")
        origin = [*fields["origin"], 0.0] if np.shape(self.origin) == (2,) else self.origin
        fields.update(origin=as_pose("origin", origin), mount=as_pose("mount", self.mount))
        require_near_origin("origin", fields["origin"])
        fields["angles"] = angles = as_real("angles", self.angles)
        require(angles.ndim == 1 and angles.size > 0, "angles must hold one for each beam.")
        require(abs(angles) <= 2 * np.pi + 1e-3, "angles must be in radians, from -2 pi to 2 pi.")
        fields["occupancy"] = occupancy = _as_occupancy(self.occupancy)
        require_near_origin(
            "The map's far edge", fields["resolution"] * np.float32(max(occupancy.shape))
        )
        is_wall = occupancy > self.occupied_above
        is_free = (occupancy >= 0) & (occupancy < self.free_below) & ~is_wall
        require(is_wall.any(), "occupancy has no wall: no cell is above occupied_above.")
        require(is_free.any(), "occupancy has no floor: no cell is from 0 to below free_below.")
        reach = fields["hit_noise"] / self.resolution
        fields["_field"] = _field_of(is_wall, is_free, reach, self.miss_likelihood)

    def log_likelihood(self, observation: Array, pose: Array) -> Array:
        scores, is_used = self._beam_scores(observation, pose)
        share = jnp.minimum(self.independent_beams / jnp.maximum(is_used.sum(), 1), 1)
        column, row, _ = self._on_grid(pose)
        # Standing in a wall or off the map costs as much as a missed beam.
        is_free = take(self._field.is_free, self._cell(column, row))
        total = (scores * (is_used * share)).sum()
        return total + jnp.where(is_free, 0, jnp.log(self.miss_likelihood))

    def fit(self, observation: Array, pose: Array) -> Array:
        scores, is_used = self._beam_scores(observation, pose)
        is_near = scores >= _score(_GATE**2, self.miss_likelihood)
        return (is_used & is_near).sum() / is_used.sum()

    def random_pose(self, key: Array) -> Array:
        noise = random.uniform(key, 4)
        rank = (noise[3] * self._field.num_free).astype(np.int32)
        cell = take(self._field.free_cells, jnp.minimum(rank, self._field.num_free - 1))
        row, column = jnp.divmod(cell, np.shape(self.occupancy)[1])
        x, y = (column + noise[0]) * self.resolution, (row + noise[1]) * self.resolution
        return jnp.stack(compose(self.origin, (x, y, np.pi * (2 * noise[2] - 1))))

    def beam_ends(self, observation: ArrayLike, pose: ArrayLike) -> Array:
        """Where each beam ends, as rows of (x, y); NaN for those that are ignored."""
        ranges = as_real("observation", observation)
        self.check_observations(ranges[None])
        ends = compose(as_pose("pose", pose), self._ends_on_robot(ranges))
        return jnp.where(self._is_used(ranges)[:, None], jnp.stack(ends[:2], 1), jnp.nan)

    def check_observations(self, observations: Array) -> None:
        if getattr(observations, "shape", ())[1:] != np.shape(self.angles):
            raise ValueError(
                f"Each observation must hold {np.size(self.angles)} ranges, one for each angle; "
                f"got shape {np.shape(observations)[1:]}."
            )

    def _is_used(self, ranges: Array) -> Array:
        return (ranges > self.min_range) & (ranges < self.max_range)

    def _ends_on_robot(self, ranges: Array) -> tuple[Array, Array, Array]:
        ranges, angles = jnp.where(self._is_used(ranges), ranges, 0), jnp.asarray(self.angles)
        return compose(self.mount, (ranges * jnp.cos(angles), ranges * jnp.sin(angles), angles))

    def _on_grid(self, pose: Array) -> tuple[Array, Array, Array]:
        """In cells."""
        x, y, heading = compose(inverse(self.origin), pose)
        return x / self.resolution, y / self.resolution, heading

    def _beam_scores(self, ranges: Array, pose: Array) -> tuple[Array, Array]:
        x, y, _ = self._ends_on_robot(ranges)
        column, row, heading = self._on_grid(pose)
        # Stored, or each would be worked out again for every pair of a beam and a particle.
        x, y, column, row, c, s = materialize(
            (
                x / self.resolution,
                y / self.resolution,
                column,
                row,
                jnp.cos(heading),
                jnp.sin(heading),
            )
        )
        cells = self._cell(column + c * x - s * y, row + s * x + c * y)
        return take(self._field.scores, cells), self._is_used(ranges)

    def _cell(self, column: Array, row: Array) -> Array:
        def index(place: Array, size: int) -> Array:
            # Written so that NaN lands on the border too.
            return jnp.where(place > -1, jnp.minimum(place + 1, size + 1), 0).astype(np.int32)

        height, width = np.shape(self.occupancy)
        return index(row, height) * (width + 2) + index(column, width)


def _as_occupancy(value: ArrayLike) -> Array:
    occupancy = as_real("occupancy", value)
    if occupancy.ndim != 2 or not 0 < occupancy.size <= 2**30:
        raise ValueError(
            f"occupancy must be a grid of 1 to 2**30 cells; got shape {occupancy.shape}."
        )
    require(
        ~(occupancy > 1),
        "occupancy must hold probabilities, from 0 to 1. Divide a ROS grid by 100; for an image "
        "with black walls, take 1 - pixels[::-1] / 255.",
    )
    return occupancy


def _score(square: Array | float, miss_likelihood: ArrayLike) -> Array:
    """A beam's log likelihood, from its end's squared distance to a wall in units of hit_noise."""
    return jnp.log(miss_likelihood + (1 - miss_likelihood) * jnp.exp(-square / 2))


@tuned_jit()
def _field_of(is_wall: Array, is_free: Array, reach: Array, miss_likelihood: ArrayLike) -> _Field:
    radius = jnp.minimum(jnp.ceil(_FARTHEST_HIT * reach), max(is_wall.shape)).astype(np.int32)
    squares = _squared_distances(is_wall, radius).astype(reach.dtype) / reach**2
    return _Field(
        scores=_score(jnp.pad(squares, 1, constant_values=np.inf), miss_likelihood).ravel(),
        is_free=jnp.pad(is_free, 1).ravel(),
        free_cells=jnp.flatnonzero(is_free, size=is_free.size).astype(np.int32),
        num_free=is_free.sum(dtype=np.int32),
    )


def _squared_distances(is_wall: Bool[Array, "h w"], radius: Array) -> Float[Array, "h w"]:
    """In cells, to the nearest wall, one axis at a time. They are exact up to `radius`."""

    def spread_down(squares: Array) -> Array:
        rows = lax.iota(np.int32, len(squares))

        def try_shift(shift: Array, least: Array) -> Array:
            shifted = take(squares, jnp.clip(rows + shift, 0, len(squares) - 1))
            return jnp.minimum(least, shifted + shift.astype(np.float32) ** 2)

        return lax.fori_loop(-radius, radius + 1, try_shift, squares)

    squares = jnp.where(is_wall, np.float32(0), np.float32(np.inf))
    return spread_down(spread_down(squares.T).T)
