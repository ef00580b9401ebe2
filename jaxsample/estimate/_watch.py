"""Keeping some of an estimate's draws, to judge afterwards what rounding did to them."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxsample.direct._shared import Watched, rounding_problems
from jaxsample.estimate._result import Estimate


def no_draws(point: PyTree, *shape: int) -> PyTree:
    """Room for draws like `point`, shaped group x draw."""
    return jax.tree.map(lambda leaf: jnp.zeros((*shape, *leaf.shape), leaf.dtype), point)


def first_draws(points: PyTree, room: PyTree) -> PyTree:
    """As many of a batch as fit in `room`, which holds one group."""
    points = lax.stop_gradient(points)
    return jax.tree.map(lambda leaf, like: leaf[None, : like.shape[1]], points, room)


def of_first_device(draws: PyTree) -> PyTree:
    """It always has a block."""
    return jax.tree.map(lambda leaf: leaf[..., 0], draws)


def with_rounding_checked[E: Estimate](estimate: E, watched: Watched | None) -> E:
    problems = () if watched is None else rounding_problems(watched)
    return estimate.replace(checks=(*problems, *estimate.checks))
