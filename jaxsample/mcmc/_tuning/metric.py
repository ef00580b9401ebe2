"""Linear maps L under which the target looks like a standard normal, and how to fit them.

With gradients, the fit minimises the Fisher divergence (Seyboldt, Carlson and Carpenter, 2026):
it makes the covariance of the whitened draws equal that of their gradients. For a normal target
that is exact wherever the chains stand. Each fit corrects the previous map in its whitened
coordinates, which is what lets condition numbers beyond 1e7 survive float32.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.numerics.namespace import namespace_of, repeat
from jaxsample._core.platform import on_cpu
from jaxsample._core.struct import Struct
from jaxsample._core.trees import tree_where

Columns = Float[Array, "dimension sample"]

KINDS = ("dense", "low_rank", "diagonal")
_MOST_DENSE = 256
_MOST_LOW_RANK = 4096
_RANK = 16
# A low-rank direction is used only if it changes a scale by more than this factor.
_WORTHWHILE_STRETCH = 1.4
_MOST_CHANGE = 1e3
# Up to these sizes, on a CPU and on an accelerator, a sum of scaled rows fuses with its neighbours
# and beats a matrix product.
_MOST_UNROLLED, _MOST_FUSED = 12, 32


class MetricEvidence(Struct):
    """Centred draws and gradients, weighted so that `a @ a.T` is a covariance.

    Attributes:
        count: how many draws there are. The fewer, the closer a fit stays to the present map.
        floor: the least product of a draw's and its gradient's variance that is believed. At
            equilibrium it is 1 or more, unless walls rather than gradients confine the chains.
    """

    draws: Columns
    gradients: Columns | None
    count: Array
    floor: Array

    def under(self, metric: "Metric") -> "MetricEvidence":
        gradients = None if self.gradients is None else metric.pull(self.gradients)
        return self.replace(draws=metric.whiten(self.draws), gradients=gradients)

    def axis_scales(self) -> Float[Array, " dimension"]:
        """The best factor for each coordinate on its own; 1 where the draws say nothing."""
        xp = namespace_of(self.draws)
        variance = xp.sum(self.draws**2, axis=1)
        scales = xp.sqrt(variance)
        if self.gradients is not None:
            product = variance * xp.sum(self.gradients**2, axis=1)
            scales *= xp.maximum(product, self.floor) ** -0.25
        return xp.where(scales > 0, xp.clip(scales, 1 / _MOST_CHANGE, _MOST_CHANGE), 1)

    def square_root(self) -> Float[Array, "dimension dimension"]:
        """A factor of the best covariance."""
        xp = namespace_of(self.draws)
        crowding = len(self.draws) / self.count
        # Without gradients, the noise of the draws goes straight into the fit.
        damping = 1e-5 + (crowding if self.gradients is None else crowding**2 / 4)
        diagonal = np.eye(len(self.draws), dtype=bool)
        silent = xp.all(self.draws == 0, axis=1)

        def covariance(columns: Columns) -> Array:
            products = matmul(columns, columns.T)
            return xp.where(diagonal, products + silent, products / (1 + damping))

        root = xp.linalg.cholesky(covariance(self.draws))
        if self.gradients is None:
            return root
        product = matmul(root.T, matmul(covariance(self.gradients), root))
        values, vectors = xp.linalg.eigh(product)
        values = xp.maximum(values, xp.maximum(1e-6 * values[-1], self.floor))
        return matmul(root, vectors * values**-0.25)


class Metric(Struct):
    """A diagonal map, and the base of the others."""

    scale: Float[Array, " dimension"]

    def push(self, whitened: Columns) -> Columns:
        """L z: a step in whitened space, as a step of the position."""
        return self.scale[:, None] * whitened

    def pull(self, gradients: Columns) -> Columns:
        """L' g: a gradient, in whitened space."""
        return self.scale[:, None] * gradients

    def whiten(self, offsets: Columns) -> Columns:
        """The inverse of `push`."""
        return offsets / self.scale[:, None]

    def refit(self, evidence: MetricEvidence) -> Self:
        return self.replace(scale=self.scale * evidence.under(self).axis_scales())


class DenseMetric(Metric):
    """L = diag(scale) mixing, where the rows of `mixing` have length one."""

    mixing: Float[Array, "dimension dimension"]
    unmixing: Float[Array, "dimension dimension"]

    def push(self, whitened: Columns) -> Columns:
        return super().push(_times(self.mixing, whitened))

    def pull(self, gradients: Columns) -> Columns:
        return _times(self.mixing.T, super().pull(gradients))

    def whiten(self, offsets: Columns) -> Columns:
        return matmul(self.unmixing, super().whiten(offsets))

    def refit(self, evidence: MetricEvidence) -> Self:
        xp = namespace_of(self.scale)
        evidence = evidence.under(self)
        axes = Metric(evidence.axis_scales())
        mixing = matmul(self.mixing, axes.push(evidence.under(axes).square_root()))
        lengths = xp.linalg.norm(mixing, axis=1)
        mixing = mixing / lengths[:, None]
        return type(self)(self.scale * lengths, mixing, xp.linalg.inv(mixing))


class LowRankMetric(Metric):
    """L = diag(scale) S, where S stretches a few orthogonal directions and keeps the rest."""

    directions: Float[Array, "dimension rank"]
    stretch: Float[Array, " rank"]

    def push(self, whitened: Columns) -> Columns:
        return super().push(self._stretched(whitened, self.stretch))

    def pull(self, gradients: Columns) -> Columns:
        return self._stretched(super().pull(gradients), self.stretch)

    def whiten(self, offsets: Columns) -> Columns:
        return self._stretched(super().whiten(offsets), 1 / self.stretch)

    def refit(self, evidence: MetricEvidence) -> Self:
        xp = namespace_of(self.scale)
        # Unbounded, a scale and a direction that shrinks it could drift apart without end.
        alone = Metric(self.scale).refit(evidence).scale
        widest = xp.maximum(xp.linalg.norm(evidence.draws, axis=1), alone)
        axes = Metric(xp.minimum(super().refit(evidence).scale, widest))
        evidence = evidence.under(axes)
        assert evidence.gradients is not None
        # Where the map is right a gradient cancels its draw, so what is left points along both
        # the widest and the narrowest directions. Subspace iteration finds them.
        misfit = evidence.draws + evidence.gradients
        basis = self.directions
        for _ in range(2):
            basis = xp.linalg.qr(matmul(misfit, matmul(misfit.T, basis)))[0]
        projected = evidence.replace(
            draws=matmul(basis.T, evidence.draws), gradients=matmul(basis.T, evidence.gradients)
        )
        inner: Any = identity_metric("dense", basis.shape[1], basis.dtype, xp)
        inner = repeat(3, lambda _, metric: metric.refit(projected), inner)
        rotation, stretch, _ = xp.linalg.svd(inner.scale[:, None] * inner.mixing)
        # Found from few draws, a direction is partly noise, and stretching that part does harm.
        least = xp.maximum(xp.sqrt(len(basis) / evidence.count), _WORTHWHILE_STRETCH)
        worthwhile = xp.abs(xp.log(stretch)) > xp.log(least)
        return type(self)(axes.scale, matmul(basis, rotation), xp.where(worthwhile, stretch, 1))

    def _stretched(self, columns: Columns, stretch: Array) -> Columns:
        along = (stretch - 1)[:, None] * matmul(self.directions.T, columns)
        return columns + matmul(self.directions, along)


def refitted(metric: Metric, evidence: MetricEvidence) -> Metric:
    """The metric corrected by the evidence, or as it was if that overflows."""
    try:
        fitted = metric.refit(evidence)
    except np.linalg.LinAlgError:
        # NumPy raises where JAX gives NaN.
        return metric
    sound = namespace_of(metric.scale).isfinite(sum(leaf.sum() for leaf in jax.tree.leaves(fitted)))
    return tree_where(sound, fitted, metric)


def choose_kind(dimension: int, has_gradients: bool) -> str:
    if dimension <= _MOST_DENSE:
        return "dense" if dimension > 1 else "diagonal"
    return "low_rank" if has_gradients and dimension <= _MOST_LOW_RANK else "diagonal"


def identity_metric(kind: str, dimension: int, dtype: np.dtype, xp: Any = jnp) -> Metric:
    scale = xp.ones(dimension, dtype)
    if kind == "dense":
        return DenseMetric(scale, xp.eye(dimension, dtype=dtype), xp.eye(dimension, dtype=dtype))
    if kind == "low_rank":
        # Subspace iteration needs a start that is not orthogonal to anything in particular.
        rank = min(_RANK, dimension)
        start = np.linalg.qr(np.random.default_rng(0).standard_normal((dimension, rank)))[0]
        return LowRankMetric(scale, xp.asarray(start, dtype), xp.ones(rank, dtype))
    return Metric(scale)


def _times(matrix: Float[Array, "dimension dimension"], columns: Columns) -> Columns:
    if namespace_of(columns) is np or len(matrix) > (_MOST_UNROLLED if on_cpu() else _MOST_FUSED):
        return matmul(matrix, columns)
    if not on_cpu():
        # Written out, these terms would take a GPU's compiler a minute.
        return (matrix[:, :, None] * columns).sum(1)
    first, *rest = (matrix[:, i, None] * columns[i] for i in range(len(matrix)))
    return sum(rest, first)
