"""A few chains stuck far from the rest, which barely move R-hat."""

from jaxtyping import Array, Bool, Float, PyTree

from jaxsample._core.numerics.float64 import keeps_float64
from jaxsample._core.numerics.namespace import namespace_of
from jaxsample.diagnostics._quantities import Chains, as_draws, for_each_quantity
from jaxsample.diagnostics._ranks import pilot_quartiles

# Tukey's far fence, in interquartile ranges: 4.7 sd for a normal.
_FENCE = 3.0
_FEWEST_VISITS, _HARMLESS_VARIANCE = 4, 0.05
# Among n draws, one healthy trip into a tail can hold this share of the variance, over sqrt(n).
_CHANCE_VARIANCE = 6.0


@keeps_float64
def outlying_chains(draws: PyTree) -> PyTree:
    """Which chains lie wholly where the others hardly go, shaped chain x ....

    A chain is outlying if all its draws are over three interquartile ranges beyond a quartile,
    and such chains hold most of the draws out there. A heavy tail that many chains visit is not.
    """
    return for_each_quantity(_outlying_chains, as_draws(draws, minimum=2))


def beyond_fences(chains: Chains, quartiles: tuple[Array, Array, Array]) -> Bool[Array, " chain"]:
    visits = _is_far(chains, quartiles).sum(1)
    stuck = visits == chains.shape[1]
    return stuck & (2 * (visits * stuck).sum() > visits.sum())


def longest_stay(history: Chains, quartiles: tuple[Array, Array, Array]) -> Float[Array, ""]:
    """The share of its draws that one chain spent far out, if that stay does harm; else 0.

    It does if it holds much of all the draws out there, and of the variance. A chain that was
    there at its anchor, which is the first column, has not finished warming up.
    """
    xp = namespace_of(history)
    lower, median, upper = quartiles
    is_far = _is_far(history, quartiles)
    was_far, is_far = is_far[:, 0] & is_far[:, 1], is_far[:, 1:]
    offsets = history[:, 1:] - median
    squares = (offsets / abs(offsets).max()) ** 2
    visits, weights = is_far.sum(1), xp.where(is_far, squares, 0).sum(1)
    harmless = max(_HARMLESS_VARIANCE, _CHANCE_VARIANCE / squares.size**0.5)
    is_harmful = (
        (upper > lower)
        & (was_far | (visits >= _FEWEST_VISITS))
        & (visits > (1 / 3 + 2 / len(visits)) * visits.sum())
        & (weights > harmless * squares.sum())
        & (visits < is_far.shape[1])
    )
    return xp.where(is_harmful, visits, 0).max() / is_far.shape[1]


def _is_far(chains: Chains, quartiles: tuple[Array, Array, Array]) -> Bool[Array, "chain draw"]:
    lower, _, upper = quartiles
    reach = _FENCE * (upper - lower)
    return (chains < lower - reach) | (chains > upper + reach)


def _outlying_chains(chains: Chains) -> Bool[Array, " chain"]:
    return beyond_fences(chains, pilot_quartiles(chains))
