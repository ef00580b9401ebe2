"""Whether floating-point numbers are fine enough for the target."""

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxsample._core.problems import Problem, doubtful
from jaxsample._core.rounding import USE_FLOAT64, spacing

_COARSEST_POSITION = 0.2


def coarse_positions(positions: PyTree) -> Problem:
    """Rounding that is as wide as the spread of the chains distorts the draws."""
    shares = [
        (spacing(jnp.abs(leaf[..., 0])) / (jnp.ptp(leaf, axis=-1) + 1e-30)).max(initial=0)
        for leaf in jax.tree.leaves(positions)
        if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.shape[-1] >= 4
    ]
    return doubtful(
        jnp.max(jnp.array([0.0, *shares])) > _COARSEST_POSITION,
        "The chains stand on only a few floating-point values of a parameter. If it is far from "
        f"zero for its spread, subtract a typical value from it, {USE_FLOAT64}",
    )
