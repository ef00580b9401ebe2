"""The protocol that every sensor model follows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction, require_scalar, trace_function
from jaxsample.random._shared import trace_sampler


class Sensor(Struct):
    """Base class of sensor models, whose methods take one observation and one pose."""

    def log_likelihood(self, observation: PyTree, pose: Array) -> Array:
        """The log density of the observation from this pose."""
        raise NotImplementedError

    def fit(self, observation: PyTree, pose: Array) -> Array:
        """The share of the readings that the pose explains; NaN if there are none to use."""
        raise NotImplementedError

    def random_pose(self, key: Array) -> Array:
        """A pose drawn evenly from wherever the robot could be."""
        raise NotImplementedError

    def propose(self, key: Array, observation: PyTree) -> tuple[Array, Array]:
        """A pose to try in a search, and the log of `random_pose`'s density there over its own."""
        return self.random_pose(key), jnp.zeros(())

    def check_observations(self, observations: PyTree) -> None:
        """Raise `ValueError` for observations, one for each row, that make no sense."""


class Sensing(Struct):
    """A sensor traced for one observation."""

    log_likelihood: TracedFunction
    fit: TracedFunction
    propose: TracedFunction


def trace_sensor(sensor: Sensor, observation: PyTree, dtype: np.dtype) -> Sensing:
    pose = jax.ShapeDtypeStruct((3,), dtype)
    scores = []
    for method in ("log_likelihood", "fit"):
        name = f"the sensor's {method}"
        scores.append(trace_function(name, _bound(sensor, method), observation, pose))
        require_scalar(name, scores[-1])
    propose = trace_sampler("the sensor's propose", _bound(sensor, "propose"), observation)
    if jax.tree.map(np.shape, propose.output) != ((3,), ()):
        raise ValueError("A sensor's propose must return (x, y, heading) and one log ratio.")
    return Sensing(*scores, propose)  # type: ignore[call-arg]


def trace_random_pose(sensor: Sensor) -> TracedFunction:
    traced = trace_sampler("the sensor's random_pose", _bound(sensor, "random_pose"))
    if jax.tree.map(np.shape, traced.output) != (3,):
        raise ValueError("A sensor's random_pose must return one array, (x, y, heading).")
    return traced


def _bound(sensor: Sensor, method: str) -> Any:
    """As a pytree, so that the sensor's settings are data."""
    return Partial(getattr(type(sensor), method), sensor)
