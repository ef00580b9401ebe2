"""How far the rounding of draws can move a mean over them.

Draws are rounded in two ways that matter. Far from zero, they stand on a grid that is coarse for
their spread. Against a bound, all that lie nearer than floating point can hold pile up on one
value. Either does harm only if the terms of the mean change over the distance that was lost, so
that is measured, on some of the draws.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.numerics.rounding import imprecise
from jaxsample._core.numerics.sensitivity import is_real, shifted
from jaxsample._core.report.problems import Problem
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.dependence import may_vary
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import count_rows, dimension_of
from jaxsample._core.xla.tuned_jit import tuned_jit

_FEWEST_WATCHED, _MOST_WATCHED = 1024, 2**14
_MOST_ON_HOST = 2**15
_NUM_NEIGHBOURS = 8
# Draws within this many floats of a pile are near it, and the pile is moved by the second number.
_NEAR, _INWARD = 256, 4
# For a term like log(x), the change over the near stretch is this many times that of the move.
_STRETCH = 4.4


class Watched(Struct):
    """Draws in groups of unequal weight, such as strata, and the mean that they belong to.

    Attributes:
        draws: leaves are group x draw x ....
        terms: from a batch of draws, the terms of the mean, output x draw.
        stderr: of each output. A smaller effect of rounding is let pass.
    """

    draws: PyTree
    shares: Float[Array, " group"]
    sample: TracedFunction
    terms: Callable[[PyTree], Array]
    stderr: Float[Array, " output"]


def num_watched(num_samples: int, width: int) -> int:
    """Rounding matters once it touches about one draw in the root of their number."""
    return min(width, max(_FEWEST_WATCHED, 8 * math.isqrt(num_samples)), _MOST_WATCHED)


def rounding_problems(watched: Watched) -> tuple[Problem, Problem]:
    """Outside `jit`, the terms are compiled again only if the draws give cause."""
    is_harmful: Array | np.ndarray = np.zeros(2, bool)
    leaves = [leaf for leaf in jax.tree.leaves(watched.draws) if is_real(leaf) and leaf.size]
    is_suspect: Any
    if not leaves:
        is_suspect = False
    elif is_concrete(leaves) and dimension_of(leaves) <= _MOST_ON_HOST:
        # This spares a compilation.
        with np.errstate(all="ignore"):
            is_suspect = _is_suspect([np.asarray(leaf) for leaf in leaves])
    else:
        is_suspect = _is_suspect_on_device(leaves)
    if not is_concrete(is_suspect) or is_suspect:
        is_harmful = _measure(watched, is_suspect)
    return (
        imprecise(
            is_harmful[0],
            "The draws are so far from zero for their spread that rounding changes the result.",
            "Subtract a typical value from them",
        ),
        imprecise(
            is_harmful[1],
            "The distribution has mass nearer to a bound than floating point can hold, and "
            "rounding it there changes the result.",
            "Draw the logarithm of the distance from the bound",
        ),
    )


def _is_suspect(leaves: list[Any]) -> Any:
    """For NumPy's or JAX's arrays."""

    def of_leaf(leaf: Any) -> Any:
        draws = leaf.swapaxes(0, 1)
        return (_is_coarse(draws).mean(0) > 0.25).any() | (_piles(draws)[1] > 0).any()

    return functools.reduce(operator.or_, map(of_leaf, leaves))


_is_suspect_on_device = tuned_jit()(_is_suspect)


@tuned_jit()
def _measure(watched: Watched, is_suspect: Array) -> Bool[Array, " 2"]:
    watched = lax.stop_gradient(watched)

    def is_harmful() -> Array:
        effects, errors = lax.map(lambda draws: _effects(watched, draws), watched.draws)
        shares = watched.shares[:, None, None]
        effect = abs((shares * effects).sum(0)) - 2 * jnp.linalg.norm(shares * errors, axis=0)
        # Half a float is the worst case, but a pile's effect is the likely one.
        limits = np.array([[1], [1], [0.5]], np.float32) * watched.stderr
        up, down, inward = ((effect > limits) | (effect == np.inf)).any(-1)
        return jnp.stack([(up | down) & ~inward, inward])

    return lax.cond(is_suspect, is_harmful, lambda: jnp.zeros(2, bool))


def _effects(watched: Watched, draws: PyTree) -> tuple[Float[Array, "3 output"], Array]:
    """Of half a float up, half a float down and the piles' true places; with standard errors."""
    count = count_rows(draws)

    def step_of(leaf: Array, is_random: Array) -> Array:
        return jnp.where(_is_coarse(leaf) & is_random, _step_at(leaf), 0) if is_real(leaf) else leaf

    steps = jax.tree.map(step_of, draws, may_vary(watched.sample))
    leaves, structure = jax.tree.flatten(draws)
    moved, depths = zip(
        *(_piles(x) if is_real(x) else (x, jnp.zeros(count)) for x in leaves), strict=True
    )
    up, down = (jax.vmap(shifted, (0, 0, None))(draws, steps, np.int32(way)) for way in (1, -1))
    inward = jax.tree.unflatten(structure, moved)
    terms = lax.map(watched.terms, jax.tree.map(lambda *x: jnp.stack(x), draws, up, down, inward))
    factors = jnp.stack([jnp.full(count, 0.5)] * 2 + [_STRETCH * jnp.stack(depths).max(0)])
    changes = (terms[1:] - terms[0]) * factors[:, None]
    changes = jnp.where(jnp.isfinite(changes), changes, 0)
    is_cured = (~jnp.isfinite(terms[0]) & jnp.isfinite(terms[3])).any(-1)
    effects = changes.mean(-1)
    # A pile is moved only if it is real, so chance is not allowed for.
    errors = changes.std(-1).at[2].set(0) / math.sqrt(count)
    return effects.at[2].set(jnp.where(is_cured, np.inf, effects[2])), errors


def _is_coarse(leaf: Float[Array, "draw ..."]) -> Array:
    """Whether other draws lie so few floats away that a step of one could matter."""
    xp = leaf.__array_namespace__()
    step, width = _step_at(leaf), xp.ptp(leaf, axis=0)
    gaps = abs(leaf - leaf[:_NUM_NEIGHBOURS, None])
    nearest = xp.where(gaps > 0, gaps, width).min(0)
    # Counts and labels that are held as floats are exact.
    is_whole = (leaf == leaf.round()).all(0) & (step < xp.where(width > 0, 1, 1e-3))
    return (nearest <= step * (len(leaf) // 4)) & ~is_whole


def _piles(leaf: Float[Array, "draw ..."]) -> tuple[Array, Float[Array, " draw"]]:
    """The draws with each pile moved inward, and how many near stretches deep its mass lies.

    A true atom, as censoring makes, is told from a pile by having no crowd of draws beside it.
    """
    xp, tiny, count = leaf.__array_namespace__(), float(jnp.finfo(leaf.dtype).tiny), len(leaf)
    low, high = leaf.min(0), leaf.max(0)
    moved, depth = leaf, xp.zeros_like(leaf)
    for edge, way in ((low, 1), (high, -1)):
        has_underflowed = abs(edge) < tiny**0.5
        reach = xp.where(has_underflowed, tiny**0.5, _NEAR * _step_at(edge))
        is_piled = leaf == edge
        num_piled = is_piled.sum(0)
        num_near = (abs(leaf - edge) <= reach).sum(0) - num_piled
        by_chance = count * reach / (high - low)
        is_crowded = num_near > 10 * by_chance + 2 * (by_chance > 1e-3)
        # NumPyro clips its draws to these.
        is_clipped = (edge == tiny) | (edge == 1 - jnp.finfo(leaf.dtype).eps)
        is_piled &= (num_piled > 1) & (is_crowded | is_clipped)
        step = xp.where(
            has_underflowed,
            tiny ** (-0.5 / _STRETCH) * xp.maximum(abs(edge), tiny),
            _INWARD * _step_at(edge),
        )
        moved = xp.where(is_piled, leaf + way * step, moved)
        depth = xp.where(is_piled, xp.maximum(num_piled / xp.maximum(num_near, 1), 1), depth)
    return moved, depth.reshape(count, -1).max(1, initial=0).astype(np.float32)


def _step_at(values: Any) -> Any:
    return abs(values.__array_namespace__().spacing(values))
