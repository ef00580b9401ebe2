"""The course of HMC's default warm-up outside `jit`, where it can react to the chains.

It goes in laps, so that a longer one goes on from a shorter. Its cheap search is repeated while
chains still climb, as one that is left behind would spoil the tuning of all.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxsample._core.platform import is_eager
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.programs import Chains, review_steps
from jaxsample.mcmc._kernels.hmc import HMC

WARMUP_GROWTH, MOST_WARMUP_RETRIES = 4, 2
# Of the search's length.
_MOST_SEARCHING = 6
_MOST_CLIMBING_SHARE = 0.02


class Course(NamedTuple):
    """
    Attributes:
        laps: the steps at which they end. Each is the rest of a warm-up of that length.
        repeatable: the steps of the search that may be taken again.
    """

    laps: list[int]
    repeatable: range = range(0)

    @classmethod
    def of(cls, job: Job, num_warmup: int) -> Self:
        """A length that a run can grow to takes the same course, and so gives the same draws."""
        if not is_eager() or type(job.kernel) is not HMC:
            return cls([num_warmup])
        laps = [job.usual_warmup * WARMUP_GROWTH**i for i in range(MOST_WARMUP_RETRIES + 1)]
        if num_warmup not in laps:
            return cls([num_warmup])
        first, _, _, fourth, *_ = review_steps(laps[0]).tolist()
        return cls(laps[: laps.index(num_warmup) + 1], range(first + 1, fourth))

    def length_at(self, step: int) -> int:
        """Of the warm-up that this step is a part of."""
        return next((end for end in self.laps[:-1] if step < end), self.laps[-1])

    def repeats(self, job: Job, chains: Chains) -> bool:
        """At the end of `repeatable`: whether some chains have climbed since their last review."""
        values = (
            chains.state.log_density,
            chains.anchor_log_density,
            chains.tuning.history.num_steps,
        )
        now, before, num_steps = job.devices.to_host(values)
        # At equilibrium, the difference has an sd of about the root of the dimension.
        climbs = now > before + 10 + 4 * len(chains.state.flat) ** 0.5
        is_affordable = num_steps < _MOST_SEARCHING * self.repeatable.stop
        return bool(is_affordable and np.mean(climbs) > _MOST_CLIMBING_SHARE)
