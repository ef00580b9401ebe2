"""Finding the largest ratio of target to proposal, with no derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxsample import random
from jaxsample._core.struct import Struct
from jaxsample._core.xla.fusion import top_k
from jaxsample.direct._proposals import Pair, log_ratio, nudge, spread_of

MARGIN = np.log(1.05)
_CLIMBERS = 16
_TRIES = 16
_ROUNDS = 64
# A peak this many spreads from the proposal's draws, and this much above them all, is no peak.
_FAR = 1e3
_HIGH = np.log(100)


class Bound(Struct):
    log_value: Array
    is_endless: Array


def surely_at_least(log_target: Array, log_proposal: Array) -> Array:
    """The log ratio, less what rounding in its two terms could have added."""
    ratio = log_ratio(log_target, log_proposal)
    rounding = 4 * np.finfo(ratio.dtype).eps * (jnp.abs(log_target) + jnp.abs(log_proposal))
    return jnp.where(jnp.isfinite(ratio), ratio - rounding, ratio)


def find_bound(key: Array, pair: Pair, pilot: PyTree) -> Bound:
    """Climb from the best points of `pilot`, by random steps of every size."""

    def score(points: PyTree) -> Float[Array, " n"]:
        return surely_at_least(*pair.log_densities(points))

    def rows(points: PyTree, places: ArrayLike) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[places], points)

    centre, spread = spread_of(pilot)
    pilot_scores, best = top_k(score(pilot), _CLIMBERS)

    def climb(turn: Array, climbers: PyTree) -> PyTree:
        size_key, nudge_key = random.split(random.fold_in(key, turn))
        starts = rows(climbers, np.repeat(np.arange(_CLIMBERS), _TRIES))
        # Steps grow with the distance, so that a ratio without bound is followed far out.
        scales = jax.tree.map(lambda x, c, s: s + jnp.abs(x - c), starts, centre, spread)
        sizes = 10 ** (0.5 - 5 * random.uniform(size_key, _CLIMBERS * _TRIES) ** 2)
        # Each climber's first try is to stay.
        tries = nudge(nudge_key, starts, scales, sizes.at[::_TRIES].set(0))
        winners = score(tries).reshape(_CLIMBERS, _TRIES).argmax(1)
        return rows(tries, np.arange(_CLIMBERS) * _TRIES + winners)

    climbers = lax.fori_loop(0, _ROUNDS, climb, rows(pilot, best))
    scores = score(climbers)
    peak = rows(climbers, scores.argmax(keepdims=True))
    is_far = jax.tree.map(lambda x, c, s: (jnp.abs(x - c) > _FAR * s).any(), peak, centre, spread)
    has_run_off = jnp.stack(jax.tree.leaves(is_far)).any() & (
        scores.max() > pilot_scores[0] + _HIGH
    )
    return Bound(scores.max() + MARGIN, has_run_off | (scores.max() == np.inf))
