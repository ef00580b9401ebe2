"""The recent past of the chains in warm-up, from which a metric is refitted."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsample._core.struct import Struct, static
from jaxsample.mcmc._flat import Matrix
from jaxsample.mcmc._metric import Columns, Evidence, Metric

_SAMPLES_PER_DIMENSION = 32
_FEWEST_SAMPLES, _MOST_SAMPLES = 256, 1024
_FEWEST_SNAPSHOTS = 4
# A draw whose gradient is this many times the typical one is weighted down.
_MOST_GRADIENT_RATIO = 5.0
# See `Evidence.floor`. While searching, scales have to be free to grow.
_SEARCH_FLOOR, _FLOOR = 1e-6, 0.5


class History(Struct):
    """A ring of snapshots of some of the chains, one every `stride` steps."""

    draws: Float[Array, "snapshot dimension chain"]
    gradients: Float[Array, "snapshot dimension chain"] | None
    num_steps: Array
    stride: int = static()

    @classmethod
    def empty(cls, flat: Matrix, has_gradients: bool, stride: int = 1) -> Self:
        dimension, num_chains = flat.shape
        capacity = min(max(_SAMPLES_PER_DIMENSION * dimension, _FEWEST_SAMPLES), _MOST_SAMPLES)
        if not has_gradients:
            capacity *= 4
        width = min(num_chains, capacity // _FEWEST_SNAPSHOTS)
        zeros = jnp.zeros((math.ceil(capacity / width), dimension, width), flat.dtype)
        return cls(zeros, zeros if has_gradients else None, jnp.zeros((), np.int32), stride)

    def record(self, flat: Matrix, gradients: Matrix | None) -> Self:
        depth, _, width = self.draws.shape
        slot = self.num_steps // self.stride % depth
        draws, gradients = jax.tree.map(
            lambda ring, new: lax.dynamic_update_index_in_dim(ring, new[:, :width], slot, 0),
            (self.draws, self.gradients),
            (flat, gradients),
        )
        return self.replace(draws=draws, gradients=gradients, num_steps=self.num_steps + 1)

    def evidence(self, metric: Metric, searching: Array) -> Evidence:
        """The latest third of the run, and at least two snapshots.

        Chains that are still searching stand where the curvature differs, so gradients are then
        compared only within each chain, and every chain gets the same weight and size.
        """
        depth, dimension, width = self.draws.shape
        newest = (self.num_steps - 1) // self.stride
        age = (newest - np.arange(depth)) % depth
        used = (age <= jnp.minimum(newest, newest // 3 + 1)).astype(self.draws.dtype)[:, None, None]
        count = used.sum() * width

        def columns(ring: Array) -> Columns:
            return (ring * used * lax.rsqrt(count)).swapaxes(0, 1).reshape(dimension, -1)

        if self.gradients is None:
            draws = self.draws - jnp.sum(self.draws * used, axis=(0, 2), keepdims=True) / count
            return Evidence(columns(draws), None, count, jnp.zeros_like(count))

        def centred(ring: Array) -> Columns:
            own = jnp.sum(ring * used, axis=0) / used.sum()
            within = searching & (newest > 0)
            return columns(ring - jnp.where(within, own, own.mean(1, keepdims=True)))

        draws, gradients = centred(self.draws), centred(self.gradients)
        whitened = jnp.stack([metric.whiten(draws), metric.pull(gradients)])
        sizes = jnp.abs(whitened).reshape(2, dimension * depth, width).max(1)
        moved = sizes[0] > 0
        log_sizes = jnp.log(jnp.where(moved, sizes + 1e-12, 1))
        shrink = jnp.exp(log_sizes.sum(1, keepdims=True) / jnp.maximum(moved.sum(), 1) - log_sizes)
        # One weight for a draw and its gradient keeps the linear relation between them.
        capped = jnp.minimum(_MOST_GRADIENT_RATIO * shrink[1], 1)
        weights = jnp.tile(jnp.where(searching, shrink * moved, capped), depth)
        return Evidence(
            draws * weights[0],
            gradients * weights[1],
            count,
            jnp.where(searching, _SEARCH_FLOOR, _FLOOR).astype(draws.dtype),
        )
