"""Running means and spreads that stay right in float32, at any count, offset and scale."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsample._core.numerics.elementary import two_sum
from jaxsample._core.struct import Struct
from jaxsample._core.xla.fusion import fused_sum_length, materialize


class RunningMoments(Struct):
    """Of weighted values. Only the mean carries a gradient.

    Attributes:
        mass: the sum of the weights.
        high: with `low`, the mean, in two words so that a late block still moves it.
        sd: the weighted root mean square deviation. It is never squared, so it cannot underflow.
        peak: the largest deviation, times the root of its weight.
    """

    mass: Array
    high: Array
    low: Array
    sd: Array
    peak: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: np.dtype) -> Self:
        return cls(*(jnp.zeros(shape, dtype) for _ in range(5)))

    @classmethod
    def of(cls, values: Float[Array, "... n"], weights: Array | None = None) -> Self:
        """Along the last axis. A value whose weight is zero has to be finite."""

        def weigh(terms: Array) -> Array:
            return terms if weights is None else weights * terms

        # XLA would fuse short sums into each other, and repeat the first for each term of the next.
        once = (
            materialize if fused_sum_length(values.shape[-1]) == values.shape[-1] else lambda x: x
        )
        values = once(values)
        total = values.shape[-1] if weights is None else weights.sum(-1)
        mass = jnp.full(values.shape[:-1], total, values.dtype)
        divisor = jnp.where(mass == 0, 1, mass)
        high = once(lax.stop_gradient(weigh(values).sum(-1) / divisor))
        offsets = values - high[..., None]
        low = weigh(offsets).sum(-1) / divisor
        sizes = lax.stop_gradient(jnp.abs(offsets) * (1 if weights is None else jnp.sqrt(weights)))
        peak = once(sizes.max(-1))
        unit = jnp.where(peak > np.finfo(peak.dtype).tiny, peak, 1)
        squares = jnp.square(sizes * (1 / unit[..., None])).sum(-1) / divisor
        sd = unit * jnp.sqrt(jnp.maximum(squares - (low / unit) ** 2, 0))
        return once(cls(mass, high, low, lax.stop_gradient(sd), peak))

    @property
    def mean(self) -> Array:
        return self.high + self.low

    @property
    def is_constant(self) -> Array:
        """The rounding of the mean can leave a trace of spread, far below one float's step."""
        return self.sd <= 0.01 * np.finfo(self.sd.dtype).eps * abs(self.mean)

    @property
    def peak_share(self) -> Array:
        """The share of the variance that comes from one value."""
        return jnp.where(self.sd > 0, (self.peak / self.sd) ** 2 / self.mass, 0)

    def merged(self, other: "RunningMoments") -> "RunningMoments":
        """Chan, Golub and LeVeque (1979), moving from the heavier side's mean."""
        mass = self.mass + other.mass
        is_heavier = self.mass >= other.mass
        ours, theirs = (part / jnp.where(mass == 0, 1, mass) for part in (self.mass, other.mass))
        gap = (other.high - self.high) + (other.low - self.low)
        step = jnp.where(is_heavier, self.low + theirs * gap, other.low - ours * gap)
        high, low = two_sum(jnp.where(is_heavier, self.high, other.high), step)
        within = jnp.hypot(jnp.sqrt(ours) * self.sd, jnp.sqrt(theirs) * other.sd)
        sd = jnp.hypot(within, jnp.sqrt(ours * theirs) * gap)
        return RunningMoments(
            mass, high, low, lax.stop_gradient(sd), jnp.maximum(self.peak, other.peak)
        )

    def combined(self) -> "RunningMoments":
        """Merged over the last axis, whatever the masses."""
        parts = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), self)
        empty = RunningMoments.empty(self.mass.shape[:-1], self.mass.dtype)
        return lax.scan(lambda total, part: (total.merged(part), None), empty, parts)[0]

    def scaled(self, factor: Array) -> "RunningMoments":
        """With each value multiplied by `factor`."""
        return RunningMoments(
            self.mass, *(factor * v for v in (self.high, self.low, self.sd, self.peak))
        )

    def reweighted(self, factor: Array) -> "RunningMoments":
        """With each weight multiplied by `factor`."""
        return self.replace(mass=self.mass * factor, peak=self.peak * jnp.sqrt(factor))

    def of_means(self) -> "RunningMoments":
        """Of the means along the last axis, measured from the first."""
        return RunningMoments.of((self.high - self.high[..., :1]) + self.low)

    def pooled(self) -> "RunningMoments":
        """Over the last axis, whose masses are equal."""
        of_means = self.of_means()
        within = RunningMoments.of(self.sd)
        return RunningMoments(
            self.mass.sum(-1),
            *two_sum(self.high[..., 0], of_means.mean),
            lax.stop_gradient(jnp.hypot(of_means.sd, jnp.hypot(within.mean, within.sd))),
            (self.peak + lax.stop_gradient(of_means.peak[..., None])).max(-1),
        )


def standard_error(sd: Array, count: Array | int) -> Array:
    """Of a mean. Dividing by n - 3 gives the spread of Student's t, so 1.96 of them cover 95%."""
    return sd / jnp.sqrt(jnp.maximum(jnp.asarray(count, sd.dtype) - 3, 1))


def rounding_error(moments: RunningMoments) -> Array:
    """The error that rounding in the values shares between them all, and no count removes."""
    return np.finfo(moments.sd.dtype).eps * lax.stop_gradient(jnp.hypot(moments.mean, moments.sd))
