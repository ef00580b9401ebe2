"""The recent past of the chains in warm-up, from which a metric is refitted."""

import math
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.numerics.namespace import namespace_of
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
        xp = namespace_of(flat)
        dimension, num_chains = flat.shape
        most = _MOST_SAMPLES if isinstance(metric, DenseMetric) else _FEWEST_SAMPLES
        capacity = min(max(_SAMPLES_PER_DIMENSION * dimension, _FEWEST_SAMPLES), most)
        if not has_gradients:
            capacity *= 4
        width = min(num_chains, capacity // _FEWEST_SNAPSHOTS)
        zeros = xp.zeros((math.ceil(capacity / width), dimension, width), flat.dtype)
        return cls(zeros, zeros if has_gradients else None, xp.zeros((), np.int32), stride)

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
        xp = namespace_of(self.draws)
        depth, dimension, width = self.draws.shape
        newest = (self.num_steps - 1) // self.stride
        age = (newest - np.arange(depth)) % depth
        used = (age <= xp.minimum(newest, newest // 3 + 1)).astype(self.draws.dtype)
        count = used.sum() * width
        within = searching & (newest > 0) & (self.gradients is not None)

        def centred(ring: Array) -> Columns:
            # Relative to a snapshot, so that a chain that has not moved gives exact zeros.
            latest = read_row(ring, newest % depth)
            offsets = ring - latest
            own = matmul(used / used.sum(), offsets.reshape(depth, -1)).reshape(-1, width)
            means = latest + own
            offsets += xp.where(within, 0, means - means.mean(1, keepdims=True)) - own
            weighted = offsets * (used / xp.sqrt(count))[:, None, None]
            return weighted.swapaxes(0, 1).reshape(dimension, -1)

        floor = xp.where(searching, _SEARCH_FLOOR, _FLOOR).astype(count.dtype)
        evidence = MetricEvidence(
            centred(self.draws), jax.tree.map(centred, self.gradients), count, floor
        )
        return evidence if self.gradients is None else _balanced(evidence, metric, width, searching)


def _balanced(
    evidence: MetricEvidence, metric: Metric, num_chains: int, searching: Array
) -> MetricEvidence:
    """Weight the chains, so that those in steep places do not decide the fit alone."""
    xp = namespace_of(evidence.draws)
    whitened = evidence.under(metric)
    assert evidence.gradients is not None
    assert whitened.gradients is not None
    sizes = xp.stack([xp.abs(whitened.draws).mean(0), xp.abs(whitened.gradients).mean(0)])
    sizes = sizes.reshape(2, -1, num_chains).sum(1)
    moved = sizes[0] > 0
    log_sizes = xp.log(xp.where(moved, sizes + 1e-20, 1))
    typical = log_sizes.sum(1, keepdims=True) / xp.maximum(moved.sum(dtype=sizes.dtype), 1)
    equalising = xp.exp(typical - log_sizes)
    # One weight for a draw and its gradient keeps the linear relation between them.
    capped = xp.minimum(_MOST_GRADIENT_RATIO * equalising[1], 1)
    # Short moves are scaled up, or the floor would shrink the map again at every refit.
    movement = xp.exp(typical[0]) * num_chains / xp.sqrt(evidence.count)
    boost = xp.maximum(_SEARCH_FLOOR**0.25 / movement, 1)
    weights = xp.where(searching, equalising * moved * boost, capped)
    weights = xp.tile(weights, evidence.draws.shape[1] // num_chains)
    return evidence.replace(
        draws=evidence.draws * weights[0], gradients=evidence.gradients * weights[1]
    )
