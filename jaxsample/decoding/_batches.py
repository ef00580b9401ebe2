"""Running a function of one row on a batch, a few rows at a time and only where needed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxsample._core.batches import map_batches
from jaxsample._core.platform import cache_batch_size
from jaxsample._core.trees import tree_where


def batch_for_one_pass(width: int) -> int:
    """On a CPU, the rows that stay in its last cache."""
    return cache_batch_size(width, 2**20)


def batch_for_many_passes(width: int) -> int:
    """On a CPU a long row goes alone: it stays in the core's cache, and waits for no other."""
    return cache_batch_size(width, 2**13)


def where_needed(
    needed: Bool[Array, " rows"],
    function: Callable[..., PyTree],
    arguments: tuple[PyTree, ...],
    otherwise: PyTree,
    batch: int,
) -> PyTree:
    """`function` of each row that needs it, and `otherwise` for the rest."""

    def run_batch(rows: Array, needed: Array, otherwise: PyTree) -> PyTree:
        # Read inside the `cond`: a skipped batch costs nothing, and a slice fuses with its use.
        def read(leaf: Array) -> Array:
            return lax.dynamic_slice_in_dim(leaf, rows[0], len(rows), allow_negative_indices=False)

        def compute() -> PyTree:
            batched = arguments if len(rows) == num_rows else jax.tree.map(read, arguments)
            if len(rows) > 1:
                return tree_where(needed, jax.vmap(function)(*batched), otherwise)
            # Outside `vmap`, a `cond` in the function skips work too.
            alone = function(*jax.tree.map(lambda leaf: leaf[0], batched))
            return jax.tree.map(lambda leaf: leaf[None], alone)

        return lax.cond(needed.any(), compute, lambda: otherwise)

    num_rows = len(needed)
    if not num_rows:
        return otherwise
    everything = (jnp.arange(num_rows), needed, otherwise)
    if num_rows <= batch:
        return run_batch(*everything)
    return lax.cond(
        needed.any(), lambda: map_batches(run_batch, everything, batch), lambda: otherwise
    )
