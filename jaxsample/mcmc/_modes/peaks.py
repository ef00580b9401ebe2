"""A mixture that is fitted to a target's maxima, and their masses by importance sampling.

Each peak claims the region where its own component explains the target's density. The weights there
are bounded, so the region's mass is known well, and tempering must have given it that share. A
funnel's neck or a spike is high, but its region has no mass.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsample import random
from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.report.problems import Problem, doubtful
from jaxsample._core.struct import Struct
from jaxsample._core.trees import read_row, write_row
from jaxsample.mcmc._flat import Matrix
from jaxsample.mcmc._modes.climb import FlatDensity
from jaxsample.mcmc._modes.search import MOST_MAXIMA, Maxima

PerPeak = Float[Array, " peak"]
# Which peak's region each point is in, if any.
Claims = Bool[Array, "peak point"]

FEWEST_DRAWS = 2**14
_DEGREES = 6
# A fit starts far narrower than any peak, or it might not see a spike that stands on a slab.
_NUM_FITS, _FIRST_WIDTH, _LEAST_PRECISION = 20, 1e-6, 0.003
# A weight may be this many nats above those that are usual at its peak.
_HEADROOM = 4.0
# A fit is good if this much of the mass about its peak is left unclaimed, and is uncertain.
_MOST_UNCLAIMED, _LARGEST_ERROR = 0.03, 0.05
# A mode is missed if the draws lack this much of the whole mass, and two thirds of its own.
_LEAST_MISSED = 0.01
# If every slot holds a peak, and this much mass was missed in them, there may be more like them.
_MISSED_IN_MANY = 0.2
_MOST_SHOWN = 10


class _Place(Struct):
    """A flat position, which a message shows briefly."""

    flat: Array

    def __format__(self, spec: str) -> str:
        shown = ", ".join(f"{value:.3g}" for value in self.flat[:_MOST_SHOWN])
        return f"[{shown}{', ...' * (len(self.flat) > _MOST_SHOWN)}]"


class Mixture(Struct):
    """Student t components, of which the first `count` are in use.

    Attributes:
        roots, whiteners: a root of each one's scale matrix, and its inverse.
        log_norms: the log density of each at its mean.
        log_bounds: the largest ratio of the target's density to its own that each explains.
    """

    means: Float[Array, "peak dimension"]
    roots: Float[Array, "peak dimension dimension"]
    whiteners: Float[Array, "peak dimension dimension"]
    log_norms: PerPeak
    log_bounds: PerPeak
    count: Array

    @classmethod
    def fitted(cls, density: FlatDensity, maxima: Maxima) -> Self:
        def fit(slot: Array, rows: tuple[Array, ...]) -> tuple[Array, ...]:
            own = _fit(density, maxima.flat[:, slot], maxima.spread)
            return tuple(write_row(all_, slot, one) for all_, one in zip(rows, own, strict=True))

        means, blank = maxima.flat.T, jnp.zeros_like(maxima.log_density)
        matrices = jnp.zeros((*means.shape, means.shape[1]), means.dtype)
        rows = lax.fori_loop(
            0, maxima.count, fit, (means, matrices, matrices, blank, blank - np.inf)
        )
        return cls(*rows, maxima.count)  # type: ignore[call-arg]

    @property
    def shares(self) -> PerPeak:
        """Mostly by a rough guess of the masses, and partly even."""
        is_used = (self.log_bounds > -jnp.inf).astype(self.log_bounds.dtype)
        return jnp.nan_to_num(0.7 * jax.nn.softmax(self.log_bounds) + 0.3 * is_used / is_used.sum())

    def draw(self, key: Array, size: int) -> Matrix:
        dimension, dtype = self.means.shape[1], self.means.dtype
        bits = random.bits(key, (dimension + _DEGREES // 2 + 1, size), dtype)
        uniforms = random.bits_to_uniform(bits[dimension:])
        chi_squared = -2 * jnp.log1p(-uniforms[1:]).sum(0)
        white = random.bits_to_normal(bits[:dimension]) * jnp.sqrt(_DEGREES / chi_squared)
        ends = jnp.cumsum(self.shares)
        chosen = (ends[:, None] <= uniforms[0] * ends[-1]).sum(0)

        def place(slot: Array, flat: Matrix) -> Matrix:
            mean, root = read_row((self.means, self.roots), slot)
            return jnp.where(chosen == slot, mean[:, None] + matmul(root, white), flat)

        return lax.fori_loop(0, self.count, place, jnp.zeros_like(white))

    def log_components(self, flat: Matrix) -> Float[Array, "peak point"]:
        def evaluate(slot: Array, rows: Array) -> Array:
            mean, whitener, log_norm = read_row((self.means, self.whiteners, self.log_norms), slot)
            return write_row(
                rows, slot, log_norm + _t_shape(matmul(whitener, flat - mean[:, None]))
            )

        blank = jnp.full((MOST_MAXIMA, flat.shape[1]), -np.inf, flat.dtype)
        return lax.fori_loop(0, self.count, evaluate, blank)

    def log_density(self, log_components: Float[Array, "peak point"]) -> Array:
        return jax.nn.logsumexp(log_components + jnp.log(self.shares)[:, None], 0)

    def claims(self, log_components: Array, log_target: Array) -> tuple[Claims, Claims]:
        """Each point's nearest peak, and the same where that explains the target's density."""
        ceilings = log_components + self.log_bounds[:, None]
        nearest = np.arange(MOST_MAXIMA)[:, None] == ceilings.argmax(0)
        return nearest, nearest & (log_target <= ceilings.max(0))


class Peaks(Struct):
    """
    Attributes:
        log_masses, errors: of each peak's region, and their relative standard errors.
        is_whole: whether the region holds nearly all of its mode.
    """

    mixture: Mixture
    log_masses: PerPeak
    errors: PerPeak
    is_whole: Bool[Array, " peak"]

    @classmethod
    def weighed(
        cls, density: FlatDensity, mixture: Mixture, draws: Matrix
    ) -> tuple[Self, Array, Claims]:
        """From draws of the mixture. Also their claims, and log weights that sum to the masses."""
        log_target, components = density(draws), mixture.log_components(draws)
        log_weights = log_target - mixture.log_density(components) - math.log(len(log_target))
        log_weights = jnp.where(jnp.isfinite(log_weights), log_weights, -jnp.inf)
        nearest, claims = mixture.claims(components, log_target)
        # Each peak has its own unit, as their masses may be thousands of nats apart.
        units = jnp.where(mixture.log_bounds > -jnp.inf, mixture.log_bounds, 0)
        weights = jnp.exp(log_weights - jnp.where(nearest, units[:, None], 0).sum(0))
        masses, squares, about = (
            jnp.where(mask, values, 0).sum(1)
            for mask, values in ((claims, weights), (claims, weights**2), (nearest, weights))
        )
        errors = jnp.where(masses > 0, jnp.sqrt(squares) / masses, 1)
        unclaimed = 1 - masses / about
        is_whole = (unclaimed < _MOST_UNCLAIMED) & (errors < _LARGEST_ERROR)
        errors = jnp.where(is_whole, jnp.hypot(errors, unclaimed), errors)
        return cls(mixture, units + jnp.log(masses), errors, is_whole), log_weights, claims

    def due_shares(self, seen: PerPeak, log_evidence: Array) -> PerPeak:
        """Of the whole mass, given the shares and the evidence that tempering found."""
        log_rest = log_evidence + jnp.log(jnp.maximum(1 - seen.sum(), 0))
        return jax.nn.softmax(jnp.append(self.log_masses, log_rest))[:-1]

    def missed(self, seen: PerPeak, due: PerPeak, is_added: Array) -> Problem:
        """Modes that hold far more mass than draws, unless they have been added since."""
        lacking = due * (1 - 2 * self.errors) - seen
        lacking = jnp.where((lacking > _LEAST_MISSED) & (3 * seen < due), lacking, 0)
        is_crowded = (self.mixture.count == MOST_MAXIMA) & (lacking.sum() > _MISSED_IN_MANY)
        lacking = jnp.where(is_added & ~is_crowded, 0, lacking)
        worst = lacking.argmax()
        return doubtful(
            lacking.any(),
            "Tempering passed by a mode that holds about {due:.0%} of the mass, and gave it "
            "{seen:.1%} of the draws, so the modes' weights and the evidence are off. It lies near "
            "{place}, in unconstrained space, and there may be others. Use ParallelTempering with "
            "a reference that is a mixture around all the modes.",
            due=due[worst],
            seen=seen[worst],
            place=_Place(self.mixture.means[worst]),
        )


def _fit(density: FlatDensity, top: Array, spread: Array) -> tuple[Array, ...]:
    """One component, from the normal whose gradients match the target's on average.

    Unlike Laplace's approximation, it suits a skewed or pointed peak, and needs no Hessian.
    """
    design = jnp.asarray(_design(len(top)), top.dtype)

    def refit(_: Array, at: tuple[Array, ...]) -> tuple[Array, ...]:
        mean, root, whitener, log_norm, _ = at
        log_target, gradient = density.with_gradient(mean[:, None] + matmul(root, design))
        log_weights = log_target - log_norm - _t_shape(design)
        white = matmul(root.T, gradient)
        precisions, axes = jnp.linalg.eigh(-matmul(white, design.T) / design.shape[1])
        precisions = jnp.maximum(precisions, _LEAST_PRECISION)
        shift = matmul(axes, matmul(axes.T, white.mean(1)) / precisions)
        shift /= jnp.maximum(1, jnp.linalg.norm(shift) / len(top) ** 0.5)
        # Damped, as a steep side would make whole steps swing.
        factors = precisions**-0.35
        return (
            mean + 0.7 * matmul(root, shift),
            matmul(root, axes) * factors,
            matmul(axes.T, whitener) / factors[:, None],
            log_norm - jnp.log(factors).sum(),
            log_weights,
        )

    widths, half = _FIRST_WIDTH * (spread + abs(top)), len(top) / 2
    constant = math.lgamma(_DEGREES / 2 + half) - math.lgamma(_DEGREES / 2)
    log_norm = constant - half * math.log(_DEGREES * math.pi) - jnp.log(widths).sum()
    start = (top, jnp.diag(widths), jnp.diag(1 / widths), log_norm, design[0])
    *fit, log_weights = lax.fori_loop(0, _NUM_FITS, refit, start)
    log_bound = jnp.sort(log_weights)[len(log_weights) * 9 // 10] + _HEADROOM
    is_usable = jnp.isfinite(log_bound + sum(part.sum() for part in fit))
    return *(jnp.where(is_usable, x, 0) for x in fit), jnp.where(is_usable, log_bound, -jnp.inf)


def _design(dimension: int) -> np.ndarray:
    """Points like a standard normal's draws, with exactly its mean and covariance."""
    half = np.random.default_rng(0).standard_normal((dimension, max(128, 2 * dimension)))
    white = np.linalg.solve(np.linalg.cholesky(half @ half.T / half.shape[1]), half)
    return np.hstack([white, -white])


def _t_shape(white: Matrix) -> Array:
    return -(_DEGREES + len(white)) / 2 * jnp.log1p((white**2).sum(0) / _DEGREES)
