"""Parts of the state that the transition does not move. No step's weights show the harm."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.moves import is_coarse, lost_moves, try_moves
from jaxsample._core.numerics.rounding import spacing
from jaxsample._core.numerics.sensitivity import is_real
from jaxsample._core.report.problems import Problem, doubtful
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import any_of, take
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.smc._faults import fewest_effective

# Floats this close, as a share of the cloud's width, need no trial.
_FINE_ENOUGH = 1e-4
_NUM_PAIRS, _MOST_CLUMPS = 128, 32


def is_clumped(cloud: PyTree) -> Array:
    """Whether most particles lie much nearer their relatives than the others, in some element.

    Systematic resampling keeps relatives side by side. Exact copies are for `stuck_problems`.
    """

    def has_clumps(leaf: Array) -> Array:
        size = leaf.shape[-1]
        if not is_real(leaf) or size < _NUM_PAIRS:
            return jnp.array(False)
        places = np.arange(_NUM_PAIRS) * size // _NUM_PAIRS
        places = (places + np.array([[0], [size // _MOST_CLUMPS], [size // 2]])) % size
        own, near, far = jnp.unstack(take(leaf, (..., places.astype(np.int32))), axis=-2)
        is_close = (own != near) & (abs(own - near) < 0.05 * abs(own - far))
        return is_close.sum(-1) > 0.55 * _NUM_PAIRS

    return any_of(jax.tree.map(has_clumps, lax.stop_gradient(cloud)))


def stuck_problems(
    key: Array, transition: TracedFunction, first: PyTree, last: PyTree, inputs: PyTree
) -> tuple[Problem, Problem]:
    """From the first and last clouds. The trial moves compile only if those give cause."""
    x, coarse, dwindled, is_suspect = _inspect(first, last)
    is_lost: Array | np.bool_ = np.False_
    has_collapsed = is_lost
    if not is_concrete(is_suspect) or is_suspect:
        still, is_lost = try_moves(transition, key, x, inputs, coarse)
        has_collapsed = any_of(jax.tree.map(jnp.logical_and, still, dwindled))
    return lost_moves(is_lost), doubtful(
        has_collapsed,
        "The transition never changes part of the state, and resampling has left only a few of "
        "its values, so its mean, its variance and the evidence are wrong. Give it a little "
        "noise, use more particles, or run one filter for each value with jax.vmap.",
    )


@tuned_jit()
def _inspect(first: PyTree, last: PyTree) -> tuple[PyTree, PyTree, PyTree, Array]:
    def num_values(leaf: Array) -> Array:
        # Systematic resampling keeps a particle's copies side by side.
        return 1 + (leaf[..., 1:] != leaf[..., :-1]).sum(-1)

    def has_dwindled(before: Array, after: Array) -> Array:
        size = before.shape[-1]
        return (num_values(before) > 0.99 * size) & (num_values(after) < 3 * fewest_effective(size))

    def farther(before: Array, after: Array) -> Array:
        is_farther = is_real(after) & (abs(after[..., 0]) > abs(before[..., 0]))
        return jnp.where(is_farther & jnp.isfinite(after[..., 0]), after[..., 0], before[..., 0])

    def is_coarse_for(value: Array, cloud: Array) -> Array:
        if not is_real(value):
            return is_coarse(value)
        return is_coarse(value) | (spacing(abs(value)) > _FINE_ENOUGH * jnp.ptp(cloud, axis=-1))

    first, last = lax.stop_gradient((first, last))
    x = jax.tree.map(farther, first, last)
    coarse = jax.tree.map(is_coarse_for, x, last)
    dwindled = jax.tree.map(has_dwindled, first, last)
    return x, coarse, dwindled, any_of((dwindled, coarse))
