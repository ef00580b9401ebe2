"""Samples in batches, each of which goes through every step while it is in cache."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_count
from jaxsample._core.batches import even_batches, widest_array
from jaxsample._core.platform import cache_batch_size, on_cpu
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.batch_last import vmap_last

_VALUES_IN_CACHE = 2**17
# A network's matrix products want this many rows, if its widest array then has no more values.
_NETWORK_ROWS, _NETWORK_VALUES = 64, 2**26
# Examples up to this size are too short to vectorise, so the samples go on the last axis.
_SHORT = 16


class Batching(Struct):
    """`num_batches` of `width` samples each, along `axis` of a batch."""

    num_samples: int = static()
    num_batches: int = static()
    width: int = static()
    axis: int = static()

    @classmethod
    def of(cls, denoiser: TracedFunction, num_samples: int, batch_size: int | None) -> Self:
        if batch_size is None:
            widest = widest_array(denoiser)
            fewest = min(_NETWORK_ROWS, _NETWORK_VALUES // widest)
            batch_size = max(cache_batch_size(widest, _VALUES_IN_CACHE), fewest)
        num_batches, width = even_batches(num_samples, as_count("batch_size", batch_size))
        axis = -1 if on_cpu() and math.prod(denoiser.output.shape) <= _SHORT else 0
        return cls(num_samples, num_batches, width, axis)

    def apply(self, function: TracedFunction, is_batched: tuple[bool, ...], *args: PyTree) -> Array:
        """For each sample of a batch."""
        if self.axis:
            return vmap_last(function, is_batched, *args)
        return jax.vmap(function, [0 if flag else None for flag in is_batched])(*args)

    def split(self, rows: PyTree) -> PyTree:
        """The last batch is filled with copies of the last row."""

        def split(leaf: Array) -> Array:
            spare = self.num_batches * self.width - self.num_samples
            leaf = jnp.pad(leaf, [(0, spare)] + [(0, 0)] * (leaf.ndim - 1), mode="edge")
            batches = leaf.reshape(self.num_batches, self.width, *leaf.shape[1:])
            return jnp.moveaxis(batches, 1, -1) if self.axis else batches

        return jax.tree.map(split, rows)

    def join(self, batches: Array) -> Array:
        batches = jnp.moveaxis(batches, -1, 1) if self.axis else batches
        return batches.reshape(-1, *batches.shape[2:])[: self.num_samples]
