"""How much of a function's change between nearby points is rounding."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.arguments import is_key
from jaxsample._core.numerics.rounding import spacing

_NUM_POINTS = 10
# Steps, as shares of the spread.
_SHORT, _LONG = 1 / 128, 1 / 8
# Long steps count only if the largest number involved is rounded by this much.
_COARSE = 0.01


def is_real(leaf: Array) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def shifted(point: PyTree, steps: PyTree, count: ArrayLike) -> PyTree:
    """With each real element moved by `count` of its steps, alternately up and down."""

    def shift(leaf: Array, step: Array) -> Array:
        if not is_real(leaf):
            return leaf
        # Or the difference between two elements would stay the same.
        signs = 1 - 2 * (np.arange(leaf.size, dtype=np.int32) % 2).reshape(leaf.shape)
        move = (count * signs).astype(leaf.dtype) * step.astype(leaf.dtype)
        return jnp.where(jnp.isfinite(move), leaf + move, leaf)

    return jax.tree.map(shift, point, steps)


def largest_size(tree: PyTree) -> Array:
    """Of the finite numbers in it."""
    sizes = [abs(leaf.astype(float)) for leaf in jax.tree.leaves(tree) if not is_key(leaf)]
    return jnp.array([0.0, *(size.max(where=size < np.inf, initial=0) for size in sizes)]).max()


def roughness(
    log_density: Callable[[PyTree], Array], point: PyTree, spread: PyTree, size: Array
) -> tuple[Array, Array]:
    """A log density's value at a point, and its rounding noise there.

    It moves the elements whose `spread` is above zero, by small parts of that. Third differences
    take out the slope and the curvature, and their median takes out one true step. Long steps find
    a wide staircase, which is rounding only if `size`, the largest number involved, can cause it.
    """

    def along(share: Array) -> Array:
        def step_of(leaf: Array, spread: Array) -> Array:
            if not is_real(leaf):
                return leaf
            step = jnp.maximum(share * spread, 2 * spacing(abs(leaf)))
            # A power of two, so that the points are evenly spaced.
            return jnp.where(spread > 0, jnp.ldexp(jnp.ones_like(step), jnp.frexp(step)[1] - 1), 0)

        steps = jax.tree.map(step_of, point, spread)
        counts = np.arange(_NUM_POINTS, dtype=np.int32)
        return jax.vmap(lambda count: log_density(shifted(point, steps, count)))(counts)

    values = jax.vmap(along)(jnp.array([_SHORT, _LONG], np.float32))
    short, long = jnp.median(jnp.nan_to_num(abs(jnp.diff(values, 3)), posinf=0), axis=1) / 3
    is_coarse = size * float(jnp.finfo(values.dtype).eps) > _COARSE
    return values[0, 0], jnp.maximum(short, jnp.where(is_coarse, long, 0))
