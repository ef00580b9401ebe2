"""The search for a target's local maxima, which tempering can pass by if they are narrow.

A narrow mode has a small basin, which few draws of a reference fall in. So after a first round of
climbs, many trial points are screened, at one gradient each, and only those whose slope the known
maxima do not explain are climbed from.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxsample import random
from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import NOT_DIFFERENTIABLE
from jaxsample._core.trees import dimension_of, one_of, tree_where
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._flat import Layout, Matrix, flatten
from jaxsample.mcmc._kernel import LogDensity
from jaxsample.mcmc._modes.climb import FlatDensity, climb
from jaxsample.mcmc._modes.components import by_component

MOST_MAXIMA, NUM_DRAWS = 16, 512
_MOST_DIMENSIONS, _MOST_ROUNDS = 256, 5
_NUM_CLIMBERS = 64
# The last climbers start on lines through a known maximum: this many for each of four kinds.
_NUM_ON_LINE = 4
# Two points are on one hill unless the density between them dips by this much. Half-way might be
# a third mode.
_LEAST_DIP, _BETWEEN = 0.3, 0.41
_FIRST_REACH = 0.02


class Maxima(Struct):
    """The highest that were found, in order. The slots beyond them have a log density of -inf.

    Attributes:
        spread: of the reference, in each coordinate.
        has_mixture: whether the target is written with one.
    """

    flat: Matrix
    log_density: Float[Array, " slot"]
    spread: Float[Array, " dimension"]
    has_mixture: bool = static()

    @property
    def count(self) -> Array:
        return (self.log_density > -jnp.inf).sum()

    def joined(self, density: FlatDensity, ends: Matrix, heights: Array) -> Self:
        """With the ends of more climbs. Only the highest point of each hill is kept."""
        flat, heights = jnp.hstack([self.flat, ends]), jnp.hstack([self.log_density, heights])

        def take_highest(at: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, chosen, left = at
            best = left.argmax()
            between = flat + _BETWEEN * (flat[:, best, None] - flat)
            is_apart = density(between) < left - _LEAST_DIP - 1e-6 * abs(left)
            left = jnp.where(is_apart & (np.arange(len(left)) != best), left, -jnp.inf)
            return count + 1, jnp.where(slots == count, best, chosen), left

        slots = np.arange(MOST_MAXIMA)
        count, chosen, _ = lax.while_loop(
            lambda at: (at[0] < MOST_MAXIMA) & (at[2].max() > -jnp.inf),
            take_highest,
            (jnp.int32(0), jnp.zeros(MOST_MAXIMA, int), heights),
        )
        heights = jnp.where(slots < count, heights[chosen], -jnp.inf)
        return self.replace(flat=flat[:, chosen], log_density=heights)

    def surprise(self, flat: Matrix, log_density: Array, gradient: Matrix) -> Array:
        """How little each point's slope suits any of the maxima: 0 for a normal, over 2 if away.

        Whatever a normal's covariance, its slope toward the top is twice the height that is left.
        """
        slopes = matmul(self.flat.T, gradient) - (flat * gradient).sum(0)
        heights = self.log_density[:, None] - log_density + 1
        ratios = (slopes + 2) / heights
        misfits = jnp.where(ratios < 2, 2 - ratios, 2 - 4 / ratios)
        least = jnp.where(heights > 0, misfits, jnp.inf).min(0)
        return jnp.where(log_density > -jnp.inf, least, -jnp.inf)


class _Region(Struct):
    """The middle and the spread of the reference's draws, each as one column."""

    centre: Matrix
    spread: Matrix

    @classmethod
    def of(cls, draws: Matrix) -> Self:
        """By quartiles, as the draws may have heavy tails, or be NaN."""
        last = jnp.isfinite(draws).sum(1, keepdims=True) - 1
        ordered = jnp.sort(jnp.where(jnp.isfinite(draws), draws, jnp.inf))
        quartiles = jnp.take_along_axis(ordered, last * np.arange(1, 4) // 4, 1)
        low, centre, high = jnp.split(jnp.where(last < 0, 0, quartiles), 3, 1)
        return cls(centre, jnp.where(high > low, (high - low) / 1.35, 1))

    def distance(self, flat: Matrix) -> Array:
        """From the centre, in spreads for each coordinate."""
        return jnp.sqrt((((flat - self.centre) / self.spread) ** 2).mean(0))

    def first_reach(self, flat: Matrix) -> Matrix:
        return _FIRST_REACH * self.spread * (self.distance(flat) + 0.01)

    def trials(self, key: Array, known: Maxima) -> Matrix:
        """One point for each climber."""
        dimension, columns = len(self.centre), np.arange(_NUM_CLIMBERS)
        bits = random.bits(key, (dimension + 3, _NUM_CLIMBERS), self.centre.dtype)
        normal, (size, which, axis) = (
            random.bits_to_normal(bits[3:]),
            random.bits_to_uniform(bits[:3]),
        )
        top = known.flat[:, (which * known.count).astype(np.int32)]
        # Modes of like mass tend to lie about as far out as each other.
        any_radius = 1.3 * jnp.exp(-math.log(30) * size)
        radius = jnp.where(columns % 2, any_radius, self.distance(top) * (0.8 + 0.6 * size))
        scattered = self.centre + radius * self.spread * normal

        # Symmetries put modes on lines: mirrored, or shifted in all coordinates or in one.
        mirror, shift = 5 * size - 1, 2 * any_radius * normal[0]
        is_on_axis = np.arange(dimension)[:, None] == (axis * dimension).astype(np.int32)
        offsets = (
            mirror * (self.centre - top),
            mirror * -top,
            shift * self.spread.mean(),
            shift * self.spread * is_on_axis,
        )
        for kind, offset in enumerate(offsets):
            scattered = jnp.where(columns[::-1] // _NUM_ON_LINE == kind, top + offset, scattered)
        return scattered


@tuned_jit()
def find_maxima(key: Array, target: LogDensity, draws: PyTree, num_trials: int) -> Maxima | None:
    """Search among and around `draws` of a reference. None if the target cannot be climbed."""
    target, draws = lax.stop_gradient((target, draws))
    density = FlatDensity(target, Layout.of(draws))
    if not _can_climb(density, draws):
        return None
    flat = flatten(draws)[:, :NUM_DRAWS]
    region = _Region.of(flat)
    first = flat[:, np.arange(_NUM_CLIMBERS) % flat.shape[1]]
    first = jnp.where(jnp.isfinite(first), first, region.centre)
    parts = by_component(target, one_of(draws), _NUM_CLIMBERS)
    if parts is not None and _can_climb(FlatDensity(parts, density.layout), draws):
        tops, _ = climb(FlatDensity(parts, density.layout), first, region.first_reach(first))
        first = jnp.where(np.arange(_NUM_CLIMBERS) < _NUM_CLIMBERS // 2, first, tops)

    def search(at: tuple[Array, Maxima, Array]) -> tuple[Array, Maxima, Array]:
        turn, known, _ = at

        def screen(index: Array, best: tuple[Matrix, Array]) -> tuple[Matrix, Array]:
            trials = region.trials(random.fold_in(key, index * _MOST_ROUNDS + turn), known)
            surprise = known.surprise(trials, *density.with_gradient(trials))
            return tree_where(surprise > best[1], (trials, surprise), best)

        num_batches = jnp.where(turn == 0, 0, num_trials // _NUM_CLIMBERS)
        starts, _ = lax.fori_loop(0, num_batches, screen, (first, jnp.full_like(first[0], -np.inf)))
        found = known.joined(density, *climb(density, starts, region.first_reach(starts)))
        return turn + 1, found, (turn == 0) | (found.count > known.count)

    blank = jnp.zeros((len(flat), MOST_MAXIMA), flat.dtype)
    none = Maxima(blank, blank[0] - np.inf, region.spread[:, 0], parts is not None)
    start = (jnp.int32(0), none, jnp.array(True))
    return lax.while_loop(lambda at: (at[0] < _MOST_ROUNDS) & at[2], search, start)[1]


def _can_climb(density: FlatDensity, draws: PyTree) -> bool:
    is_real = all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(draws))
    if not is_real or dimension_of(one_of(draws)) > _MOST_DIMENSIONS:
        return False
    flat = flatten(draws)
    try:
        batch = jax.ShapeDtypeStruct((len(flat), _NUM_CLIMBERS), flat.dtype)
        jax.eval_shape(FlatDensity.with_gradient, density, batch)
    except NOT_DIFFERENTIABLE:
        return False
    return True
