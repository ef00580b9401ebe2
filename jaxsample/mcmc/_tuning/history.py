"""The recent past of the chains in warm-up, from which a metric is refitted."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.parallel.sharding import first_columns
from jaxsample._core.struct import Struct, static
from jaxsample._core.trees import read_row, write_row
from jaxsample.mcmc._flat import Matrix
from jaxsample.mcmc._tuning.metric import Columns, DenseMetric, Metric, MetricEvidence

_SAMPLES_PER_DIMENSION = 32
_FEWEST_SAMPLES, _MOST_SAMPLES = 256, 1024
_FEWEST_SNAPSHOTS = 4
# A draw whose gradient is this many times the typical one is weighted down.
_MOST_GRADIENT_RATIO = 5.0
# See `MetricEvidence.floor`. While searching, scales have to be free to grow.
_SEARCH_FLOOR, _FLOOR = 1e-4, 0.5


class WarmupHistory(Struct):
    """A ring of snapshots of some of the chains, one every `stride` steps."""

    draws: Float[Array, "snapshot dimension watched_chain"]
    gradients: Float[Array, "snapshot dimension watched_chain"] | None
    num_steps: Array
    stride: int = static()

    @classmethod
    def empty(cls, flat: Matrix, metric: Metric, has_gradients: bool, stride: int = 1) -> Self:
        dimension, num_chains = flat.shape
        most = _MOST_SAMPLES if isinstance(metric, DenseMetric) else _FEWEST_SAMPLES
        capacity = min(max(_SAMPLES_PER_DIMENSION * dimension, _FEWEST_SAMPLES), most)
        if not has_gradients:
            capacity *= 4
        width = min(num_chains, capacity // _FEWEST_SNAPSHOTS)
        zeros = jnp.zeros((math.ceil(capacity / width), dimension, width), flat.dtype)
        return cls(zeros, zeros if has_gradients else None, jnp.zeros((), np.int32), stride)

    def record(self, flat: Matrix, gradients: Matrix | None) -> Self:
        depth, _, width = self.draws.shape
        slot = self.num_steps // self.stride % depth
        draws, gradients = jax.tree.map(
            lambda ring, new: write_row(ring, slot, first_columns(new, width)),
            (self.draws, self.gradients),
            (flat, gradients),
        )
        return self.replace(draws=draws, gradients=gradients, num_steps=self.num_steps + 1)

    def evidence(self, metric: Metric, searching: Array) -> MetricEvidence:
        """The latest third of the run, and at least two snapshots.

        Chains that are still searching stand where the curvature differs, so their gradients are
        compared only within each chain.
        """
        depth, dimension, width = self.draws.shape
        newest = (self.num_steps - 1) // self.stride
        age = (newest - np.arange(depth)) % depth
        used = (age <= jnp.minimum(newest, newest // 3 + 1)).astype(self.draws.dtype)
        count = used.sum() * width
        within = searching & (newest > 0) & (self.gradients is not None)

        def centred(ring: Array) -> Columns:
            # Relative to a snapshot, so that a chain that has not moved gives exact zeros.
            latest = read_row(ring, newest % depth)
            offsets = ring - latest
            own = matmul(used / used.sum(), offsets.reshape(depth, -1)).reshape(-1, width)
            means = latest + own
            offsets += jnp.where(within, 0, means - means.mean(1, keepdims=True)) - own
            weighted = offsets * (used * lax.rsqrt(count))[:, None, None]
            return weighted.swapaxes(0, 1).reshape(dimension, -1)

        floor = jnp.where(searching, _SEARCH_FLOOR, _FLOOR).astype(count.dtype)
        evidence = MetricEvidence(
            centred(self.draws), jax.tree.map(centred, self.gradients), count, floor
        )
        return evidence if self.gradients is None else _balanced(evidence, metric, width, searching)


def _balanced(
    evidence: MetricEvidence, metric: Metric, num_chains: int, searching: Array
) -> MetricEvidence:
    """Weight the chains, so that those in steep places do not decide the fit alone."""
    whitened = evidence.under(metric)
    assert evidence.gradients is not None
    assert whitened.gradients is not None
    sizes = jnp.stack([jnp.abs(whitened.draws).mean(0), jnp.abs(whitened.gradients).mean(0)])
    sizes = sizes.reshape(2, -1, num_chains).sum(1)
    moved = sizes[0] > 0
    log_sizes = jnp.log(jnp.where(moved, sizes + 1e-20, 1))
    typical = log_sizes.sum(1, keepdims=True) / jnp.maximum(moved.sum(), 1)
    equalising = jnp.exp(typical - log_sizes)
    # One weight for a draw and its gradient keeps the linear relation between them.
    capped = jnp.minimum(_MOST_GRADIENT_RATIO * equalising[1], 1)
    # Short moves are scaled up, or the floor would shrink the map again at every refit.
    movement = jnp.exp(typical[0]) * num_chains * lax.rsqrt(evidence.count)
    boost = jnp.maximum(_SEARCH_FLOOR**0.25 / movement, 1)
    weights = jnp.where(searching, equalising * moved * boost, capped)
    weights = jnp.tile(weights, evidence.draws.shape[1] // num_chains)
    return evidence.replace(
        draws=evidence.draws * weights[0], gradients=evidence.gradients * weights[1]
    )
