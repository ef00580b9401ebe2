"""Whether a quantity has a mean and a variance at all, for runs that store nothing else."""

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxsample._core.report.names import Label, leaves_of, named_leaves
from jaxsample._core.report.problems import Problem, doubtful
from jaxsample._core.xla.fusion import top_k
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.diagnostics._shared import (
    FEWEST_WEIGHTS,
    fit_tail,
    map_stacked,
    pilot_quartiles,
    stack,
    tail_length,
)

_HEAVY_K, _HEAVY_SHARE = 0.7, 0.02
# Among few draws the largest has a large share by chance: up to about this over their number.
_CHANCE_SHARE = 50
_MOST_CHAINS = 4096
_WIDEST_ANGLES = 6.2


@tuned_jit(static_argnums=1)
def heavy_tails(history: PyTree, names: tuple[str, ...]) -> tuple[Problem, ...]:
    """Of the named leaves of a `screened_history`."""
    real = {
        name: leaf[:_MOST_CHAINS, 1:]
        for name, leaf in named_leaves(history).items()
        if name in names and leaf.dtype.kind == "f" and leaf.size
    }
    if not real or (values := stack(real))[0].size < FEWEST_WEIGHTS:
        return ()
    k = map_stacked(_alarming_shape, values)
    problem = doubtful(
        k.max() > _HEAVY_K,
        "The tail of {name} is heavy (Pareto k = {k:.2f}), so its mean and variance may not exist. "
        "Store draws and use quantiles, or keep= a bounded function of it.",
        name=Label(k.argmax(), leaves_of(real)),
        k=k.max(),
    )
    return (problem,)


def cut_angles(history: PyTree, names: tuple[str, ...]) -> tuple[Problem, ...]:
    """Of the named leaves of a `screened_history`."""
    angles = {name: leaf for name, leaf in named_leaves(history).items() if name in names}
    if not angles:
        return ()
    is_cut = jnp.ptp(stack(angles), axis=(1, 2)) > _WIDEST_ANGLES
    problem = doubtful(
        is_cut.any(),
        "The angle {name} passes over pi, so its mean and variance say little. Store draws, or "
        "keep= its sine and cosine.",
        name=Label(is_cut.argmax(), leaves_of(angles)),
    )
    return (problem,)


def _alarming_shape(chains: Array) -> Array:
    """Pareto k, where one draw holds a good share of the variance; else 0."""
    sizes = abs(chains - pilot_quartiles(chains)[1]).ravel()
    largest = top_k(sizes, tail_length(sizes.size) + 1)[0]
    share = 1 / jnp.sum((sizes / largest[0]) ** 2)
    # A rare event's indicator has no tail to fit.
    is_spread = (largest[-1] > 0) & (share > max(_HEAVY_SHARE, _CHANCE_SHARE / sizes.size))
    return jnp.where(is_spread, jnp.nan_to_num(fit_tail(largest)[0]), 0)
