"""The statistics behind a verdict, at a cost that does not grow with the length of the run.

They are the usual ones with two short cuts: ranks come from bins, and long runs are thinned.
Thinning can only lower the ESS, so the verdict errs on the safe side.
"""

import math
from statistics import NormalDist

import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxsample._core.numerics.namespace import map_rows, namespace_of
from jaxsample._core.struct import Struct
from jaxsample.diagnostics._dependence import design_effect
from jaxsample.diagnostics._ess import FEWEST_DRAWS, TAIL_PROBABILITY, effective_size
from jaxsample.diagnostics._outliers import beyond_fences, longest_stay
from jaxsample.diagnostics._quantities import Chains, tabulate
from jaxsample.diagnostics._ranks import binned_scores, pilot_quartiles
from jaxsample.diagnostics._rhat import cyclic_membership, superchain_variances

SCREENED_DRAWS = 2**14
_MOST_ESS_CHAINS = 512
_HUGE = 2.0**64
_TAIL_SCORE = NormalDist().inv_cdf(TAIL_PROBABILITY)


class Effect(Struct):
    """A departure from equilibrium, in a quantity's normal scores and in their sizes.

    `size` is in units of the quantity's spread, and `score` in standard errors.
    """

    size: Array
    score: Array


class Screen(Struct):
    """Statistics of each quantity."""

    finite: Array
    ess_bulk: Array
    ess_tail: Array
    num_outlying: Array
    longest_stay: Array
    ranges: Array  # the least draw, the quartiles and the largest draw
    rhat: Array  # split; 0 for chains too short to have one
    between_starts: Effect | None  # variance between superchains (if any) beyond that of chance
    memory: Effect  # correlation between a chain's anchor and its later draws
    drift: Effect  # change from the first half of the draws to the second


def screened_per_chain(num_chains: int) -> int:
    return max(math.ceil(SCREENED_DRAWS / num_chains), 16)


def screening_stride(num_chains: int, num_draws: int) -> int:
    """Screen every so many draws of each chain."""
    return math.ceil(num_draws / screened_per_chain(num_chains))


def screen(
    history: PyTree,
    num_superchains: int | None,
    num_groups: int | None = None,
) -> Screen:
    """Screen draws that each follow an anchor: a much earlier state of the same chain.

    The leaves are chain x draw x ..., with the anchor as the first draw.
    Chain i is in superchain i % num_superchains, if there are any, and in group i % num_groups.
    """
    sizes = {"num_superchains": num_superchains, "num_groups": num_groups}
    return tabulate(_screen_quantity, history, **sizes)


def _screen_quantity(
    history: Chains, num_superchains: int | None, num_groups: int | None
) -> Screen:
    xp = namespace_of(history)
    num_chains, num_draws = history.shape[0], history.shape[1] - 1
    least, most, finite = (
        history[:, 1:].min(),
        history[:, 1:].max(),
        xp.isfinite(history[:, 1:]).all(),
    )
    # Differences and sums of huge draws would overflow, and all would pass for one constant.
    unit = xp.where(xp.maximum(-least, most) > _HUGE, _HUGE, 1).astype(history.dtype)
    history = history / unit
    quartiles = pilot_quartiles(history[:, 1:])
    scores = binned_scores(history, quartiles)
    # With a single draw, the anchor serves as the first half.
    half, first = max(num_draws // 2, 1), int(num_draws > 1)
    halves = xp.concatenate([scores[:, first : first + half], scores[:, -half:]])
    # The ESS per chain needs only some of the chains.
    some = halves.reshape(2, num_chains, half)[:, :_MOST_ESS_CHAINS].reshape(-1, half)
    sizes = map_rows(_ess, xp.stack([some, some < _TAIL_SCORE, some > -_TAIL_SCORE]))
    sizes *= len(halves) / len(some)
    sizes = sizes if num_draws > 1 else xp.full_like(sizes, num_chains)
    sizes /= design_effect(scores[:, 1:], num_groups or num_chains)
    mean_square = xp.mean(halves**2)

    def compare(anchor: Array, means: Array) -> tuple[Array, Effect | None, Effect, Effect]:
        centre = means.mean()
        scale = xp.maximum(mean_square - centre**2, 1e-4) ** -0.5
        anchor, means = (anchor - anchor.mean()) * scale, (means - centre) * scale
        early, late = means[:num_chains], means[num_chains:]
        between = xp.mean(means**2)
        ratio = between * means.size / (means.size - 1) / xp.maximum(1 - between, 1e-6)
        return (
            xp.sqrt((1 + ratio) * (half - 1) / half),
            _between_starts((early + late) / 2, num_superchains) if num_superchains else None,
            _mean_effect(anchor * late),
            _mean_effect(late - early),
        )

    rhat, between_starts, memory, drift = map_rows(
        compare,
        xp.stack([scores[:, 0], xp.abs(scores[:, 0])]),
        xp.stack([halves.mean(1), xp.abs(halves).mean(1)]),
    )
    return Screen(
        finite=finite,
        ess_bulk=sizes[0],
        ess_tail=sizes[1:].min(),
        num_outlying=beyond_fences(history, quartiles).sum(),
        longest_stay=longest_stay(history, quartiles),
        ranges=xp.stack([least, *(unit * each for each in quartiles), most]),
        rhat=rhat.max(),
        between_starts=between_starts,
        memory=memory,
        drift=drift,
    )


def _ess(halves: Chains) -> Array:
    xp = namespace_of(halves)
    if 2 * halves.shape[1] >= FEWEST_DRAWS:
        return effective_size(halves)
    # Many chains show the error of their mean directly, however short they are.
    means = halves.mean(1).reshape(2, -1).mean(0)
    return xp.fmin(means.size * halves.var() / means.var(), halves.size)


def _mean_effect(values: Float[Array, " chain"]) -> Effect:
    """Student's test that independent values average zero."""
    xp = namespace_of(values)
    mean, count = values.mean(), values.size
    t = mean * xp.sqrt(max(count - 1, 1) / (values.var() + 1e-12))
    # Wallace's normal approximation.
    return Effect(xp.abs(mean), xp.sqrt((count - 1.5) * xp.log1p(t**2 / max(count - 1, 1))))


def _between_starts(means: Float[Array, " chain"], num_superchains: int) -> Effect:
    """Nested R-hat as an analysis of variance, whose null law holds at any autocorrelation."""
    xp = namespace_of(means)
    membership = cyclic_membership(means.size, num_superchains, xp)
    between, within = superchain_variances(means, membership)
    sizes = -((np.arange(num_superchains) - means.size) // num_superchains)
    by_chance = within * np.mean(1 / sizes) + 1e-12
    # Paulson's normal approximation to the F distribution.
    a, b = 2 / (9 * (len(sizes) - 1)), 2 / (9 * (means.size - len(sizes)))
    root = xp.cbrt(between / by_chance)
    return Effect(between - by_chance, ((1 - b) * root - (1 - a)) / xp.sqrt(b * root**2 + a))
