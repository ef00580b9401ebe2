"""Whether floating-point numbers are fine enough for a log density and its positions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.numerics.narrowing import USE_FLOAT64
from jaxsample._core.report.problems import Problem, doubtful

COARSEST_LOG_DENSITY = 0.25
_COARSEST_POSITION = 0.05


def imprecise(occurred: ArrayLike, cause: str, advice: str, **details: Any) -> Problem:
    """A doubt that rounding causes. `advice` is a sentence without its end, where the cure goes."""
    cure = "and keep every array in float64." if jax.enable_x64.value else USE_FLOAT64
    return doubtful(occurred, f"{cause} {advice}, {cure}", **details).replace(rounding=cause)


def coarse_density(log_density: Array) -> Problem:
    size = abs(log_density).min()
    return imprecise(
        spacing(size) > COARSEST_LOG_DENSITY,
        f"The log density is about {{size:.1e}} in size, where {log_density.dtype} moves in steps "
        "of {spacing:g}, too coarse to compare positions.",
        "Drop its constant terms",
        size=size,
        spacing=spacing(size),
    )


def spacing(size: Array) -> Array:
    return namespace_of(size).nextafter(size, np.inf) - size


def coarse_positions(positions: PyTree) -> Problem:
    """Rounding that is as wide as the spread of the chains distorts the draws."""
    xp = namespace_of(*jax.tree.leaves(positions))
    shares = [
        (spacing(xp.abs(leaf[..., 0])) / (xp.ptp(leaf, axis=-1) + 1e-30)).max(initial=0)
        for leaf in jax.tree.leaves(positions)
        if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.shape[-1] >= 4
    ]
    return imprecise(
        xp.max(xp.array([0.0, *shares])) > _COARSEST_POSITION,
        "The chains stand on only a few floating-point values of a parameter.",
        "If it is far from zero for its spread, subtract a typical value from it",
    )
