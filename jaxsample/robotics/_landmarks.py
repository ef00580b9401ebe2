"""Range and bearing to known landmarks."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample import random
from jaxsample._core.arguments import as_real, as_setting, is_concrete, is_finite, require
from jaxsample.robotics._poses import as_pose, compose, inverse, require_near_origin
from jaxsample.robotics._sensor import Sensor

_DEGREES_OF_FREEDOM = 4
# A reading this many scales from what a pose predicts is not explained by it.
_GATE = 4.0
# The share of a search's poses that ignore the readings, in case all are outliers.
_BLIND_SHARE = 0.1


class RangeBearing(Sensor):
    """An observation is K rows of (landmark's index, range, bearing); a row with NaN is padding.

    The errors follow Student's t with 4 degrees of freedom, so a cloud that has drifted is still
    drawn back. An outlier is uniform in range and bearing.

    Attributes:
        landmarks: L x 2 positions.
        range_noise, relative_range_noise: the range's scale is the first plus the second times
            the measured range.
        max_range: a longer reading is ignored. A global start lies this near to the landmarks.
        mount: the sensor's pose in the robot's frame.
    """

    landmarks: ArrayLike
    range_noise: ArrayLike
    bearing_noise: ArrayLike
    _: dataclasses.KW_ONLY
    relative_range_noise: ArrayLike = 0.0
    outlier_probability: ArrayLike = 0.05
    max_range: ArrayLike = 30.0
    mount: ArrayLike = (0.0, 0.0, 0.0)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        fields, landmarks = vars(self), as_real("landmarks", self.landmarks)
        if landmarks.ndim != 2 or landmarks.shape[1] != 2 or not len(landmarks):
            raise ValueError(f"landmarks must be rows of (x, y); got shape {landmarks.shape}.")
        require(is_finite(landmarks), "landmarks must be finite.")
        require_near_origin("landmarks", landmarks)
        fields.update(landmarks=jnp.asarray(landmarks), mount=as_pose("mount", self.mount))
        for name in ("range_noise", "bearing_noise", "max_range"):
            fields[name] = as_setting(name, fields[name], positive=True)
        for name in ("relative_range_noise", "outlier_probability"):
            fields[name] = as_setting(name, fields[name], most=1)

    def log_likelihood(self, observation: Array, pose: Array) -> Array:
        densities, _, is_used = self._densities(observation, pose)
        outlier = self.outlier_probability / (2 * np.pi * self.max_range)
        mixed = (1 - self.outlier_probability) * densities + outlier
        return jnp.where(is_used, jnp.log(mixed), 0).sum()

    def fit(self, observation: Array, pose: Array) -> Array:
        squares, _, is_used = self._errors(observation, pose)
        return (is_used & (squares < _GATE**2)).sum() / is_used.sum()

    def random_pose(self, key: Array) -> Array:
        return self._evenly(random.uniform(key, 3))

    def propose(self, key: Array, observation: Array) -> tuple[Array, Array]:
        """A pose on the circle that one of the readings allows."""
        noise = random.uniform(key, 4)
        spots, distances, bearings, is_used = self._readings(observation)
        count = is_used.sum()
        rank = jnp.floor((noise[3] - _BLIND_SHARE) / (1 - _BLIND_SHARE) * count)
        is_chosen = is_used & (jnp.cumsum(is_used) - 1 == rank)
        x, y, distance, bearing = (
            jnp.where(is_chosen, part, 0).sum() for part in (*spots.T, distances, bearings)
        )
        size = jnp.sqrt(_DEGREES_OF_FREEDOM * (noise[0] ** (-2 / _DEGREES_OF_FREEDOM) - 1))
        angle, direction = 2 * np.pi * noise[1], 2 * np.pi * noise[2]
        distance += size * jnp.cos(angle) * self._range_scale(distance)
        bearing += size * jnp.sin(angle) * self.bearing_noise
        seen_from = (
            x - distance * jnp.cos(direction),
            y - distance * jnp.sin(direction),
            direction - bearing,
        )
        guided = jnp.stack(compose(seen_from, inverse(self.mount)))
        pose = jnp.where(is_chosen.any(), guided, self._evenly(noise[:3]))

        densities, predicted, _ = self._densities(observation, pose)
        volume = 2 * np.pi * self._corners()[1].prod()
        on_circles = jnp.where(is_used, densities / (2 * np.pi * predicted), 0).sum() / count
        log_ratio = -jnp.log(_BLIND_SHARE + (1 - _BLIND_SHARE) * volume * on_circles)
        # The density above does not count a draw that passes through its landmark.
        return pose, jnp.where(is_chosen.any() & (distance <= 0), -jnp.inf, log_ratio)

    def check_observations(self, observations: Array) -> None:
        if getattr(observations, "ndim", 0) != 3 or observations.shape[2] != 3:
            raise ValueError(
                "Each observation must be rows of (landmark's index, range, bearing), padded with "
                f"NaN; got shape {np.shape(observations)[1:]}."
            )
        if is_concrete(observations):
            indices = np.asarray(observations)[..., 0]
            known = np.isnan(indices) | np.isin(indices, np.arange(np.shape(self.landmarks)[0]))
            if len(bad := np.argwhere(~known)):
                raise ValueError(
                    f"The observation at step {bad[0, 0]} names landmark {indices[*bad[0]]:g}, but "
                    f"their indices run from 0 to {np.shape(self.landmarks)[0] - 1}."
                )

    def _readings(self, observation: Array) -> tuple[Array, Array, Array, Array]:
        """Each row's landmark, range and bearing, and whether to use it."""
        indices, distances, bearings = observation.T
        is_used = is_finite(observation).all(1) & (distances > 0) & (distances <= self.max_range)
        named = jnp.asarray(self.landmarks).at[jnp.where(is_used, indices, 0).astype(np.int32)]
        spots = named.get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
        return spots, jnp.where(is_used, distances, 1), jnp.where(is_used, bearings, 0), is_used

    def _errors(self, observation: Array, pose: Array) -> tuple[Array, Array, Array]:
        """Each reading's squared error in scales, its predicted range, and whether to use it."""
        spots, distances, bearings, is_used = self._readings(observation)
        x, y, heading = compose(pose, self.mount)
        dx, dy = spots[:, 0] - x, spots[:, 1] - y
        predicted = jnp.sqrt(dx**2 + dy**2 + 1e-12)
        # The chord between the two directions is their angle while that matters, with no wrapping.
        chord = (dx / predicted - jnp.cos(heading + bearings)) ** 2
        chord += (dy / predicted - jnp.sin(heading + bearings)) ** 2
        along = (predicted - distances) / self._range_scale(distances)
        return along**2 + chord / self.bearing_noise**2, predicted, is_used

    def _densities(self, observation: Array, pose: Array) -> tuple[Array, Array, Array]:
        squares, predicted, is_used = self._errors(observation, pose)
        area = 2 * np.pi * self._range_scale(self._readings(observation)[1]) * self.bearing_noise
        falloff = (1 + squares / _DEGREES_OF_FREEDOM) ** (_DEGREES_OF_FREEDOM // 2 + 1)
        return 1 / (falloff * area), predicted, is_used

    def _range_scale(self, distance: Array) -> Array:
        return distance * self.relative_range_noise + self.range_noise

    def _corners(self) -> tuple[Array, Array]:
        """The lower corner and the sides of the box that the robot could be in."""
        low, high = jnp.min(self.landmarks, 0), jnp.max(self.landmarks, 0)
        return low - self.max_range, high - low + 2 * self.max_range

    def _evenly(self, uniform: Array) -> Array:
        corner, sides = self._corners()
        return jnp.append(corner + sides * uniform[:2], np.pi * (2 * uniform[2] - 1))
