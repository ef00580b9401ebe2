"""Samples in tiles, each of which goes through every step while it is in cache."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_count
from jaxsample._core.batches import widest_array
from jaxsample._core.platform import on_cpu, tile_rows
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.batch_last import vmap_last

_VALUES_IN_CACHE = 2**17
# A network's matrix products want this many rows, if its widest array then has no more values.
_NETWORK_ROWS, _NETWORK_VALUES = 64, 2**26
# Examples up to this size are too short to vectorise, so the samples go on the last axis.
_SHORT = 16


class Tiling(Struct):
    """`num_tiles` of `width` samples each, along `axis` of a tile."""

    num_samples: int = static()
    num_tiles: int = static()
    width: int = static()
    axis: int = static()

    @classmethod
    def of(cls, denoiser: TracedFunction, num_samples: int, batch_size: int | None) -> Self:
        if batch_size is None:
            widest = widest_array(denoiser)
            fewest = min(_NETWORK_ROWS, _NETWORK_VALUES // widest)
            batch_size = max(tile_rows(widest, _VALUES_IN_CACHE), fewest)
        num_tiles = -(-num_samples // as_count("batch_size", batch_size))
        axis = -1 if on_cpu() and math.prod(denoiser.output.shape) <= _SHORT else 0
        return cls(num_samples, num_tiles, -(-num_samples // num_tiles), axis)

    def apply(self, function: TracedFunction, is_batched: tuple[bool, ...], *args: PyTree) -> Array:
        """For each sample of a tile."""
        if self.axis:
            return vmap_last(function, is_batched, *args)
        return jax.vmap(function, [0 if flag else None for flag in is_batched])(*args)

    def split(self, rows: PyTree) -> PyTree:
        """The last tile is filled with copies of the last row."""

        def split(leaf: Array) -> Array:
            spare = self.num_tiles * self.width - self.num_samples
            leaf = jnp.pad(leaf, [(0, spare)] + [(0, 0)] * (leaf.ndim - 1), mode="edge")
            tiles = leaf.reshape(self.num_tiles, self.width, *leaf.shape[1:])
            return jnp.moveaxis(tiles, 1, -1) if self.axis else tiles

        return jax.tree.map(split, rows)

    def join(self, tiles: Array) -> Array:
        tiles = jnp.moveaxis(tiles, -1, 1) if self.axis else tiles
        return tiles.reshape(-1, *tiles.shape[2:])[: self.num_samples]
