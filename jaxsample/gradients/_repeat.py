"""A traced function many times over, in batches that bound its working memory."""

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.batches import widest_array
from jaxsample._core.functions import TracedFunction, num_bytes
from jaxsample._core.platform import require_room, tile_rows
from jaxsample.random._draws import draw_batch

_VALUES_IN_A_BATCH = 2**21


def even_batches(function: TracedFunction, count: int) -> tuple[int, int]:
    """How many batches, and how wide, to cover `count` with the least left over."""
    num_batches = -(-count // tile_rows(widest_array(function), _VALUES_IN_A_BATCH))
    return num_batches, -(-count // num_batches)


def for_keys(function: TracedFunction, key: Array, count: int) -> PyTree:
    """`function(key)` for `count` keys, stacked."""
    _require_room(function, count)
    num_batches, width = even_batches(function, count)
    if num_batches == 1:
        return draw_batch(function, key, count)
    batches = lax.map(lambda key: draw_batch(function, key, width), random.split(key, num_batches))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], batches)


def for_indices(function: TracedFunction, count: int) -> PyTree:
    """`function(index)` for each index below `count`, stacked."""
    _require_room(function, count)
    return lax.map(function, lax.iota(np.int32, count), batch_size=even_batches(function, count)[1])


def _require_room(function: TracedFunction, count: int) -> None:
    require_room("The values", count * num_bytes(function.output), "Use fewer samples.")
