"""What a localiser carries from step to step, and what it reports."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample._core.report.problems import RowChecked
from jaxsample._core.struct import Struct
from jaxsample.robotics._clusters import Clusters, clusters

INVALID, UNSEEN, LOST, AMBIGUOUS = range(1, 5)
# The running fit is a mean over about this many updates, and searches are as far apart.
MEMORY = 5


class Belief(Struct):
    """What a localiser carries from step to step.

    Attributes:
        cloud: 3 x N; `particles` is its transpose.
        log_weights: normalised.
        travel: the noiseless motion since the last update, in the frame of the pose then.
        elsewhere: the probability that the cloud says nothing of where the robot is.
        running_fit: the mean fit of recent observations.
        since_search: how many updates ago the last search was.
    """

    cloud: Array
    log_weights: Array
    travel: Array
    elsewhere: Array
    running_fit: Array
    since_search: Array
    num_updates: Array
    cell_size: Array

    @property
    def particles(self) -> Array:
        return self.cloud.swapaxes(-1, -2)

    def clusters(self, max_clusters: int = 8) -> Clusters:
        """The places where the robot may be, with their probabilities."""
        return clusters(
            self.particles, self.log_weights, cell_size=self.cell_size, max_clusters=max_clusters
        )


class Fix(RowChecked):
    """Where the robot is after one step. It is not `ok` while the robot is lost or in doubt.

    Attributes:
        pose, covariance, probability: of the densest cluster.
        fit: the share of this observation's readings that `pose`, or the particle nearest to it,
            explains; NaN if it has none.
        updated, searched: whether the observation was used, and whether the map was searched.
    """

    MESSAGES: ClassVar = {
        INVALID: "No particle can explain the observation, or a control or a likelihood is NaN. "
        "Check the landmarks' indices, and allow the sensor some outliers.",
        UNSEEN: "No reading has been usable yet, so the robot could be anywhere. Check the "
        "observations for NaN, and their units against the sensor's max_range.",
        LOST: "The robot is lost: its pose explains under half of the recent readings. Check the "
        "map, the mount and the units, and that the noise settings are not too small.",
        AMBIGUOUS: "The robot may be in more than one place; see the state's clusters().",
    }
    _COLUMNS: ClassVar = ("pose", "probability", "fit")
    pose: Array
    covariance: Array
    probability: Array
    fit: Array
    updated: Array
    searched: Array


def first_belief(cloud: Array, elsewhere: float, cell_size: ArrayLike) -> Belief:
    dtype, size = cloud.dtype, cloud.shape[1]
    return Belief(
        cloud=cloud,
        log_weights=jnp.full(size, -np.log(size), dtype),
        travel=jnp.zeros(3, dtype),
        elsewhere=jnp.array(elsewhere, dtype),
        running_fit=jnp.ones((), dtype),
        since_search=jnp.int32(MEMORY),
        num_updates=jnp.int32(0),
        cell_size=jnp.asarray(cell_size, dtype),
    )
