"""Trial moves of one state, which show what a user's dynamics cannot change."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.rounding import imprecise, spacing
from jaxsample._core.report.problems import Problem
from jaxsample._core.trees import any_of
from jaxsample._core.xla.tuned_jit import tuned_jit

_NUM_TRIALS = 16
_COARSEST_STATE = 0.01
_MOST_LOST = 0.1
_FEWEST_VALUES = 4


def is_coarse(leaf: Array) -> Array:
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return jnp.zeros(leaf.shape, bool)
    return spacing(jnp.abs(leaf)) > _COARSEST_STATE


def lost_moves(occurred: Array | np.bool_) -> Problem:
    return imprecise(
        occurred,
        "Part of the state is so large that its moves are lost in rounding.",
        "Subtract a local origin or the first time stamp in NumPy",
    )


@tuned_jit()
def try_moves(
    move: PyTree, key: Array, x: PyTree, inputs: PyTree, coarse: PyTree = None
) -> tuple[PyTree, Array]:
    """The elements that `move(key, x, u)` never changes, and whether rounding stops any.

    A move is lost if it comes out otherwise once the `coarse` elements of `x` are set to zero, or
    if all trials end on a few neighbouring floats. By default, `is_coarse` says which those are.
    """
    key, x, inputs = jax.lax.stop_gradient((key, x, inputs))
    rows = jax.tree.map(
        lambda leaf: leaf[np.linspace(0, len(leaf) - 1, _NUM_TRIALS).astype(int)], inputs
    )
    coarse = jax.tree.map(is_coarse, x) if coarse is None else coarse
    starts = jax.tree.map(lambda a, mask: jnp.stack([a, jnp.where(mask, False, a)]), x, coarse)
    over_trials = jax.vmap(move, (0, None, 0))
    ends = jax.vmap(over_trials, (None, 0, None))(jax.random.split(key, _NUM_TRIALS), starts, rows)
    ends = jax.lax.stop_gradient(ends)

    def is_lost(leaf: Array, ends: Array, coarse: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.array(False)
        has_moved, step = ends[1] != 0, spacing(abs(leaf))
        error = abs((ends[0] - leaf) - ends[1])
        lost = has_moved & (error > _MOST_LOST * abs(ends[1])) & (error <= step)
        width = jnp.ptp(ends[0], axis=0)
        is_narrow = (width > 0) & (width <= _FEWEST_VALUES * step)
        return coarse & ((2 * lost.sum(0) > has_moved.sum(0) + 1) | is_narrow)

    still = jax.tree.map(lambda leaf, ends: (ends[0] == leaf).all(0), x, ends)
    return still, any_of(jax.tree.map(is_lost, x, ends, coarse))
