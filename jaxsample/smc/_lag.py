"""Whether the particles have fallen behind the data.

When the data move faster than the transition allows, each step favours the leading edge of the
cloud a little. The ESS stays high, but the answer lies where no particle has been. Two signs
together show it. The particles soon descend from a few ancestors, as also happens by chance in a
small cloud. And the data go on favouring the children of the particles that they favoured before.
Under a right model they do not, since each normalised weight is a martingale.

After a sudden jump the cloud catches up too soon for that to show. Observations that were far less
likely than usual, and that only the cloud's edge could explain, then make up the case.
"""

import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsample._core.parallel.devices import Devices
from jaxsample._core.struct import Struct, static
from jaxsample._core.trees import take, tree_where
from jaxsample.smc._cloud import Weighing

_WATCHED = 256
# Chance adds about 2 / ESS to the families' variance in each round; this much is always allowed.
_LEAST_ALLOWANCE, _MOST_ALLOWANCE = 0.004, 0.02
# Excesses at which the loss of ancestors begins to count, counts in full, and is capped.
_SOME_EXCESS, _FULL_EXCESS, _MOST_EXCESS = 0.04, 0.13, 0.2
# Two rivals bet on the favoured particles. One expects each step to move this many typical steps
# toward them; the other's cloud stands this many standard deviations ahead.
_BET, _LEAD = 0.6, 2.0
_STEPS_REMEMBERED = 16
# So that a filter which has caught up soon forgets.
_MOST_ODDS, _MOST_SHOCK = 25, 8
# A fall in the log likelihood counts in units of this many usual deviations. Each step's is capped,
# so that one outlier is not enough, and the shock fades by a little at each.
_DEVIATIONS, _LARGEST_FALL, _FADING = 3, 4, 0.5
# The log likelihood also falls when more is observed. So a fall counts only as the heaviest
# particle's log weight passes the mean by this much, and in full one nat later.
_LEAST_EDGE = 2.5


class Shock(Struct):
    """A CUSUM of how far the steps' log likelihoods fell below `usual`, in rough log odds."""

    odds: Array
    usual: Array
    deviation: Array
    count: Array

    def after(self, weighing: Weighing, is_missing: Array) -> "Shock":
        log_likelihood, total = lax.stop_gradient((weighing.log_total, weighing.total))
        usual = jnp.where(self.count > 0, self.usual, log_likelihood)
        unit = _DEVIATIONS * jnp.maximum(self.deviation, 1)
        fall = (usual - log_likelihood) / unit
        edge = jnp.clip(jnp.log(len(weighing.relative) / total) - _LEAST_EDGE, 0, 1)
        odds = self.odds + jnp.clip(fall, 0, _LARGEST_FALL * edge) - _FADING
        # Clipped, or a jump would soon pass for usual.
        change = -unit * jnp.clip(fall, -1, 1)
        count = jnp.minimum(self.count + 1, _STEPS_REMEMBERED)
        deviation = self.deviation + (abs(change) - self.deviation) / count
        new = Shock(jnp.clip(odds, 0, _MOST_SHOCK), usual + change / count, deviation, count)
        return tree_where(~is_missing & jnp.isfinite(log_likelihood), new, self)


class Lag(Struct):
    """A round is the time between two resamplings. Every `stride`-th particle is watched.

    A particle's favour is its log weight plus a fading sum of its ancestors'. The log odds and the
    excess are CUSUMs (Page, 1954).

    Attributes:
        inherited: the ancestors' part of each particle's favour.
        mean_square: of the recent changes in the mean favour.
        slow_odds, fast_odds: the two rivals' log odds. The first finds a weak pull over many
            steps, and the second a strong pull over a few.
        excess: the variance that the families have gained beyond chance.
        variance: that of the log evidence, at the last resampling.
        num_rounds: so far. One that ends with over half the ESS left counts for less.
        error: the largest shock that cost ancestors. Against Kalman filters, it is about the
            error in the log evidence that the families do not show.
    """

    inherited: Float[Array, " n"]
    mean_square: Array
    slow_odds: Array
    fast_odds: Array
    excess: Array
    variance: Array
    num_rounds: Array
    error: Array
    shock: Shock
    stride: int = static()

    @classmethod
    def start(cls, size: int, dtype: np.dtype, devices: Devices) -> Self:
        # A stride would move particles between devices at every step.
        stride = max(size // _WATCHED, 1) if devices.count == 1 else 1
        zero = jnp.zeros((), dtype)
        shock = Shock(zero, zero, zero, zero)
        inherited = jnp.zeros(size, dtype)
        return cls(inherited, zero + 0.1, zero, zero, zero, zero, zero, zero, shock, stride)

    def weighed(
        self, log_weights: Float[Array, " n"], weighing: Weighing, is_missing: Array
    ) -> "Lag":
        """From the normalised log weights before a step, and its weighing."""
        watched = (self.inherited, *lax.stop_gradient((log_weights, weighing.relative)))
        inherited, log_weights, after = (values[:: self.stride] for values in watched)
        before = jnp.exp(log_weights)
        before /= before.sum()
        favour = jnp.where(before > 0, inherited + log_weights, 0)
        favour -= (before * favour).sum()
        spread = jnp.sqrt((before * favour**2).sum())
        favour /= spread
        tilt = jnp.exp(_LEAD * jnp.clip(favour, -3, 2))
        change, tilt_after = ((after * values).sum() / after.sum() for values in (favour, tilt))
        square = self.mean_square + (change**2 - self.mean_square) / _STEPS_REMEMBERED
        slow = self.slow_odds + _BET * change * lax.rsqrt(square) - _BET**2 / 2
        fast = self.fast_odds + jnp.log(tilt_after / (before * tilt).sum())
        # Equal weights, or a gap in the data, say nothing.
        square, slow, fast = tree_where(
            (spread > 1e-3) & (abs(change) > 1e-4),
            (square, jnp.clip(slow, 0, _MOST_ODDS), jnp.clip(fast, 0, _MOST_ODDS)),
            (self.mean_square, self.slow_odds, self.fast_odds),
        )
        shock = self.shock.after(weighing, is_missing)
        return self.replace(mean_square=square, slow_odds=slow, fast_odds=fast, shock=shock)

    def after_round(self, ess: Array, variance: Array) -> "Lag":
        """`variance` is that of the log evidence so far."""
        ess = lax.stop_gradient(ess)
        length = jnp.clip(jnp.log2(len(self.inherited) / ess), 0, 1)
        allowance = jnp.clip(2 / ess, _LEAST_ALLOWANCE, _MOST_ALLOWANCE) * jnp.sqrt(length)
        excess = jnp.clip(self.excess + variance - self.variance - allowance, 0, _MOST_EXCESS)
        error = jnp.maximum(self.error, self.shock.odds * jnp.minimum(excess / _FULL_EXCESS, 1))
        num_rounds = self.num_rounds + length
        return self.replace(excess=excess, variance=variance, num_rounds=num_rounds, error=error)

    def resampled(
        self, log_weights: Float[Array, " n"], ess: Array, ancestors: Int[Array, " n"]
    ) -> "Lag":
        size = len(log_weights)
        favour = (self.inherited + log_weights + math.log(size)) * jnp.sqrt(ess / size)
        return self.replace(inherited=take(favour, ancestors))

    @property
    def is_behind(self) -> Array:
        # A long series has more chances, and a large cloud seldom loses its ancestors by chance.
        # The numbers were set against Kalman filters, for under 1 false alarm in 200 runs.
        odds = jnp.maximum(self.slow_odds - 2, self.fast_odds + self.shock.odds + 1)
        surprise = odds - jnp.log(10 + self.num_rounds)
        limit = np.interp(math.log10(len(self.inherited)), [3, 4], [4.5, 1.5]).item()
        loss = jnp.minimum(self.excess / _FULL_EXCESS, 1)
        return (self.excess > _SOME_EXCESS) & (surprise * loss > limit)
