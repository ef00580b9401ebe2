"""Running sums of importance weights, and of a function's values under them."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsample._core.numerics.moments import RunningMoments, rounding_error, standard_error
from jaxsample._core.report.names import Name
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.struct import Struct
from jaxsample.estimate._integrand import Integrand
from jaxsample.estimate._verdict import never_varied, tail_problems, tail_shape, value_problems


class Figures(NamedTuple):
    value: Array
    stderr: Array
    ess: Array
    log_normalizer: Array
    log_normalizer_stderr: Array


class WeightedSums(Struct):
    """Weights w are held relative to `exp(log_scale)`, the largest so far.

    Attributes:
        terms: the moments of f w, or, when self-normalising, of f weighted by w.
        by_squares: when self-normalising, those of f weighted by w².
        lowest, highest: of f where w is above zero; kept only until every output has varied.
        largest: for each lane, the largest |f w|; when self-normalising, then the largest w.
    """

    log_scale: Array
    weights: RunningMoments
    terms: RunningMoments
    by_squares: RunningMoments | None
    largest: Array
    lowest: Array
    highest: Array

    @classmethod
    def empty(cls, outputs: int, lanes: int, dtype: np.dtype, self_normalize: bool) -> Self:
        return cls(
            jnp.full((), -np.inf, dtype),
            RunningMoments.empty((), dtype),
            RunningMoments.empty((outputs,), dtype),
            RunningMoments.empty((outputs,), dtype) if self_normalize else None,
            jnp.zeros((outputs + self_normalize, lanes), dtype),
            jnp.full(outputs, np.inf, dtype),
            jnp.full(outputs, -np.inf, dtype),
        )

    def add(
        self,
        values: Float[Array, "output lane"],
        log_weights: Float[Array, " lane"],
        counted: Float[Array, " lane"] | None = None,
    ) -> "WeightedSums":
        """`counted` is 0 for draws that only fill up the block."""
        if counted is not None:
            log_weights = jnp.where(counted > 0, log_weights, -np.inf)
        log_scale = jnp.maximum(self.log_scale, lax.stop_gradient(log_weights).max())
        shift = jnp.where(log_scale > -np.inf, log_scale, 0)
        weights, shrink = jnp.exp(log_weights - shift), jnp.exp(self.log_scale - shift)
        # Outside the target, f may be anything.
        values = jnp.where(log_weights > -np.inf, values, 0).astype(weights.dtype)
        of_weights = self.weights.scaled(shrink).merged(RunningMoments.of(weights, counted))
        if self.by_squares is None:
            # Unshifted: the largest weights may lie where f is zero, and dwarf those that count.
            products = values * jnp.exp(
                jnp.where((values == 0) & (log_weights > 80), 0, log_weights)
            )
            terms, by_squares = self.terms.merged(RunningMoments.of(products, counted)), None
            largest = jnp.maximum(self.largest, jnp.abs(products))
        else:
            terms = self.terms.reweighted(shrink).merged(RunningMoments.of(values, weights))
            squared = RunningMoments.of(*lax.stop_gradient((values, weights**2)))
            by_squares = self.by_squares.reweighted(shrink**2).merged(squared)
            sizes = jnp.concatenate([jnp.abs(values) * weights, weights[None]])
            largest = jnp.maximum(self.largest * shrink, sizes)
        extremes = self._extremes(*lax.stop_gradient((values, log_weights)))
        return WeightedSums(
            log_scale, of_weights, terms, by_squares, lax.stop_gradient(largest), *extremes
        )

    def _extremes(self, values: Array, log_weights: Array) -> tuple[Array, Array]:
        def widened() -> tuple[Array, Array]:
            is_live = log_weights > -np.inf
            lowest = jnp.minimum(self.lowest, values.min(1, where=is_live, initial=np.inf))
            return lowest, jnp.maximum(self.highest, values.max(1, where=is_live, initial=-np.inf))

        has_varied = (self.lowest < self.highest).all()
        return lax.cond(has_varied, lambda: (self.lowest, self.highest), widened)

    def combined(self) -> "WeightedSums":
        """Of several sums, along the leaves' last axis."""
        log_scale = self.log_scale.max()
        shrink = jnp.exp(self.log_scale - jnp.where(log_scale > -np.inf, log_scale, 0))
        weights = self.weights.scaled(shrink).combined()
        extremes = self.lowest.min(-1), self.highest.max(-1)
        if self.by_squares is None:
            return WeightedSums(
                log_scale, weights, self.terms.combined(), None, self.largest.max(-1), *extremes
            )
        terms, by_squares = self.terms.reweighted(shrink), self.by_squares.reweighted(shrink**2)
        largest = (self.largest * shrink).max(-1)
        return WeightedSums(
            log_scale, weights, terms.combined(), by_squares.combined(), largest, *extremes
        )

    def figures(self) -> Figures:
        count, spread = self.weights.mass, lax.stop_gradient(self.weights.sd / self.weights.mean)
        ess = count / (1 + spread**2)
        eps = np.finfo(ess.dtype).eps
        return Figures(
            self.terms.mean,
            jnp.hypot(self._sampling_error(ess), rounding_error(self.terms)),
            ess,
            self.log_scale + jnp.log(self.weights.mean),
            jnp.hypot(standard_error(spread, count), eps * (1 + jnp.abs(self.log_scale))),
        )

    def judge(
        self, num_samples: int, f: Integrand, may_vary: Array, advice: str
    ) -> tuple[Float[Array, ""], tuple[Problem, ...]]:
        """The largest Pareto k that bears on the estimate, and any problems."""
        value, stderr, ess, log_normalizer, normalizer_error = self.figures()
        name_of = f.label
        outputs, count = len(value), self.weights.mass
        k = tail_shape(self.largest, num_samples)
        spread = self.terms if self.by_squares is None else self.by_squares
        share = jnp.where(
            self._sampling_error(ess) > rounding_error(self.terms), spread.peak_share, 0
        )
        problems = tail_problems(k[:outputs], share, count, name_of, advice)
        if self.by_squares is not None:
            # A share of the squares, not of the variance: weights that hardly vary do no harm.
            share = 1 / (count * (self.weights.mean**2 + self.weights.sd**2))
            problems += tail_problems(
                k[outputs:], share[None], count, lambda _: Name("the weights"), advice
            )
        is_empty = self.log_scale == -np.inf
        is_broken = ~is_empty & ~jnp.isfinite(self.weights.mean)
        largest = self.largest[:outputs].max(1)
        is_level, is_zero = self.lowest == self.highest, largest == 0
        has_underflowed = is_zero & ~(is_level & (self.highest == 0))
        # A proposal that covers only an event has a mean weight below 1, and f need not vary.
        covers_all = (
            self.by_squares is not None or abs(log_normalizer) < 4 * normalizer_error + 1e-3
        )
        is_constant = may_vary & (is_zero | (is_level & covers_all)) | has_underflowed
        is_constant &= ~is_empty & ~is_broken
        # What follows from bad weights is not the fault of f.
        value, stderr = (jnp.where(is_empty | is_broken, 0, v) for v in (value, stderr))
        return k.max(), (
            invalid(is_empty, f"All weights are zero. {advice}"),
            invalid(
                is_broken, "A weight is infinite: the target's log density is +inf at a draw."
            ).replace(rounding="A weight is infinite."),
            *value_problems(value, stderr, largest, name_of),
            *never_varied(is_constant, is_zero, has_underflowed | ~f.is_discrete, name_of),
            *problems,
        )

    def _sampling_error(self, ess: Array) -> Array:
        if self.by_squares is None:
            return standard_error(self.terms.sd, self.terms.mass)
        # The delta method: the root of Σ w² (f - value)², over Σ w.
        gap = (self.by_squares.high - self.terms.high) + (self.by_squares.low - self.terms.low)
        return standard_error(lax.stop_gradient(jnp.hypot(self.by_squares.sd, gap)), ess)
