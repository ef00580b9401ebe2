"""How long HMC's trajectories are.

The length climbs the SNAPER criterion (Sountsov and Hoffman, 2021): the squared change of the
squared distance along the widest whitened direction. For a normal, that peaks at a quarter turn
of the orbit, pi / 2 times the direction's sd.
"""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.numerics.namespace import namespace_of, repeat
from jaxsample._core.struct import Struct
from jaxsample.mcmc._flat import Matrix
from jaxsample.mcmc._kernel import Info
from jaxsample.mcmc._tuning.metric import Columns, Metric

# Past a half turn the criterion has further, wasteful peaks.
_MOST_ANGLE = 1.8
# Each step has a fixed cost too, which favours a little more length than the criterion's peak.
_LENGTH_BONUS = 0.5
_POWER_STEPS = 8
# In sds.
_FARTHEST = 3.5


class HMCInfo(Info):
    """Adds each trajectory's ends, its final momentum and duration, and if it left the support."""

    diverged: Bool[Array, " chain"]
    outside: Bool[Array, " chain"]
    start: Matrix
    end: Matrix
    momentum: Matrix
    duration: Float[Array, " chain"]


class TrajectoryTuning(Struct):
    """`centre` is the chains' mean after the last step. Cached to avoid an all-reduce."""

    centre: Float[Array, "dimension 1"]
    length: Float[Array, ""]
    widest: Float[Array, " dimension"]
    variance: Float[Array, ""]
    criterion: Float[Array, ""]

    @classmethod
    def initial(cls, flat: Matrix) -> Self:
        xp = namespace_of(flat)
        direction = np.cos(np.arange(len(flat)))
        direction /= np.linalg.norm(direction)
        values = (flat.mean(1, keepdims=True), math.pi / 2, direction, 1, 4)
        return cls(*(xp.asarray(value, flat.dtype) for value in values))

    def learn(self, flat: Matrix, info: HMCInfo, metric: Metric, rate: Array) -> Self:
        """One gradient step, and an update of the variance that bounds the length."""
        start, end = (
            matmul(self.widest, metric.whiten(x - self.centre)) for x in (info.start, info.end)
        )
        jump = end**2 - start**2
        growth = 4 * jump * end * matmul(self.widest, info.momentum) * info.duration
        counted = jnp.isfinite(growth) & (info.acceptance > 0)
        terms = jnp.where(counted, info.acceptance * jnp.stack([jump**2, growth]), 0)
        # A chain that is stuck far away would make all take trajectories that could reach it.
        spread = jnp.minimum(start**2, _FARTHEST**2 * self.variance)
        squared, growth, variance, outside = jnp.vstack([terms, spread, info.outside]).mean(1)

        criterion = self.criterion + rate * (squared - self.criterion)
        # The last term is what a longer trajectory loses by ending outside the support.
        slope = (growth + _LENGTH_BONUS * squared) / criterion + 2 * jnp.log(1 - 0.99 * outside)
        length = self.length * jnp.exp(0.2 * rate * jnp.clip(jnp.nan_to_num(slope), -2, 2))
        ratio = jnp.clip(jnp.nan_to_num(variance / self.variance), 0, 4)
        # A single chain shows no variance.
        ratio = ratio * start.size / (start.size - 1) if start.size > 1 else jnp.ones_like(ratio)
        variance = self.variance * (1 + 0.5 * rate * (ratio - 1))
        return self.replace(
            centre=flat.mean(1, keepdims=True),
            length=jnp.minimum(length, _MOST_ANGLE * jnp.sqrt(variance)),
            variance=variance,
            criterion=jnp.where(jnp.isfinite(criterion), criterion, self.criterion),
        )

    def reorient(self, whitened: Columns) -> Self:
        """Find the widest direction of centred, whitened draws by power iteration."""
        xp = namespace_of(whitened)

        def power_step(_: Array, direction: Array) -> Array:
            direction = matmul(whitened, matmul(direction, whitened))
            return direction / xp.linalg.norm(direction)

        widest = repeat(_POWER_STEPS, power_step, self.widest)
        return self.replace(widest=xp.where(xp.isfinite(widest.sum()), widest, self.widest))
