"""A traced function many times over, in batches that bound its working memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.batches import even_batches, widest_array
from jaxsample._core.memory import require_room
from jaxsample._core.numerics.elementary import two_sum
from jaxsample._core.platform import cache_batch_size
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import num_bytes
from jaxsample.random._shared import draw_batch

_VALUES_IN_A_BATCH = 2**21


def batches_for(function: TracedFunction, count: int) -> tuple[int, int]:
    """The number and the size of batches that cover `count` calls."""
    return even_batches(count, cache_batch_size(widest_array(function), _VALUES_IN_A_BATCH))


def for_keys(function: TracedFunction, key: Array, count: int) -> PyTree:
    """`function(key)` for `count` keys, stacked."""
    require_room("The values", count * num_bytes(function.output), "Use fewer samples.")
    num_batches, width = batches_for(function, count)
    if num_batches == 1:
        return draw_batch(function, key, count)
    draw = jax.checkpoint(lambda key: draw_batch(function, key, width))
    batches = lax.map(draw, random.split(key, num_batches))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], batches)


def sum_for_keys(function: TracedFunction, key: Array, count: int) -> PyTree:
    def batch(indices: Array) -> PyTree:
        return draw_batch(function, random.fold_in(key, indices[0]), len(indices))

    return _summed(batch, function, count)


def sum_for_indices(function: TracedFunction, count: int) -> PyTree:
    return _summed(jax.vmap(function), function, count)


def _summed(batch: Callable[[Array], PyTree], function: TracedFunction, count: int) -> PyTree:
    """A backward pass works each batch out again, rather than keep them all."""
    num_batches, width = batches_for(function, count)

    def total_of(first: Array | int) -> PyTree:
        indices = first + lax.iota(np.int32, width)

        def total(leaf: Array) -> Array:
            is_wanted = jnp.expand_dims(indices < count, range(1, leaf.ndim))
            return jnp.where(is_wanted, leaf, 0).sum(0)

        return jax.tree.map(total, batch(jnp.minimum(indices, count - 1)))

    def add(sums: tuple[PyTree, PyTree], first: Array) -> tuple[PyTree, None]:
        more = jax.tree.map(jnp.add, jax.checkpoint(total_of)(first), sums[1])
        totals = jax.tree.map(jnp.add, sums[0], more)
        return (totals, jax.tree.map(_rounding, sums[0], more, totals)), None

    if num_batches == 1:
        return total_of(0)
    zeros = jax.tree.map(jnp.zeros_like, function.output)
    return lax.scan(add, (zeros, zeros), width * lax.iota(np.int32, num_batches))[0][0]


def _rounding(before: Array, more: Array, total: Array) -> Array:
    lost = lax.stop_gradient(two_sum(before, more)[1])
    return jnp.where(jnp.isfinite(total), lost, 0)
