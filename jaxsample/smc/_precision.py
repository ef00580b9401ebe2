"""Whether floating point is fine enough for a filter's likelihood and evidence."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.moves import is_coarse
from jaxsample._core.numerics.rounding import imprecise, spacing
from jaxsample._core.numerics.sensitivity import is_real, largest_size, roughness
from jaxsample._core.report.problems import Problem
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import count_rows
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.smc._filter import FilterInfo

_NUM_STEPS_TRIED = 16
_MOST_NOISE = 0.05
# Terms large enough to cancel come from numbers of at least this size.
_LARGE = 1e4


def coarse_evidence(log_evidence: Array, stderr: Array) -> Problem:
    size = abs(lax.stop_gradient(log_evidence))
    return imprecise(
        spacing(size) > jnp.maximum(2 * stderr, _MOST_NOISE),
        "The log evidence is about {size:.1e} in size, so its rounding exceeds its stderr.",
        "Drop the log likelihood's constant terms",
        size=size,
    )


def rough_likelihood(
    log_likelihood: TracedFunction, y: PyTree, u: PyTree, info: FilterInfo, cloud: PyTree
) -> Problem:
    """Measured beside the means of some steps. It compiles only if large numbers give cause."""
    noise: Array | np.float32 = np.float32(0)
    is_suspect = _has_large((y, u, info.mean))
    if not is_concrete(is_suspect) or is_suspect:
        noise = _measure(log_likelihood, y, u, info.mean, info.variance, cloud)
    return imprecise(
        noise > _MOST_NOISE,
        "Rounding moves the log likelihood by about {noise:.1g} between neighbouring states.",
        "Subtract a local origin from the states and the data, avoid large terms that cancel",
        noise=noise,
    )


@tuned_jit()
def _has_large(tree: PyTree) -> Array:
    return largest_size(tree) > _LARGE


@tuned_jit()
def _measure(*arguments: PyTree) -> Array:
    log_likelihood, *series, cloud = lax.stop_gradient(arguments)

    def at_step(y: PyTree, u: PyTree, mean: PyTree, variance: PyTree) -> Array:
        x = jax.tree.map(
            lambda m, leaf: (m if is_real(leaf) else m.round()).astype(leaf.dtype), mean, cloud
        )
        # An element that all particles share may be a label, unless it is too large to move.
        spread = jax.tree.map(lambda value, v: jnp.sqrt(v) + 1e-9 * is_coarse(value), x, variance)
        value, noise = roughness(
            lambda x: log_likelihood(y, x, u), x, spread, largest_size((y, u, x))
        )
        return jnp.where(jnp.isnan(value), np.nan, noise)

    steps = np.linspace(0, count_rows(series) - 1, _NUM_STEPS_TRIED).astype(int)
    return jnp.nanmean(jax.vmap(at_step)(*jax.tree.map(lambda leaf: leaf[steps], series)))
