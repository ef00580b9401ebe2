"""The separate places that a cloud of poses holds possible."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsample import weights
from jaxsample._core.arguments import as_count, as_setting, is_concrete
from jaxsample._core.numerics.elementary import matmul, wrap
from jaxsample._core.platform import on_cpu
from jaxsample._core.report.tables import format_table
from jaxsample._core.struct import Struct
from jaxsample._core.trees import take
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.robotics._gaussian import PoseGaussian, as_weighted_poses, moments_of, offsets_from

CELL_SIZE = 0.5
_CELL_ANGLE = np.pi / 8
# A cluster holds the poses within this many sds of it, counting a cell as an sd at least.
_REACH = 4.0
_LEAST_SD_IN_CELLS = 0.4
_MOST_GROWTHS = 12
_LEAST_GAIN = 1.01
# A total that is added up as integers is right to this many bits.
_TOTAL_BITS = 12
_HASH_FACTORS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D], np.uint32)


class Clusters(Struct):
    """One row for each cluster, the most probable first. Unused rows have probability 0 and NaN."""

    probability: Array
    mean: Array
    covariance: Array

    def __repr__(self) -> str:
        if not is_concrete(self) or self.probability.ndim > 1:
            return f"Clusters of shape {self.probability.shape}"
        used = jax.tree.map(lambda leaf: np.asarray(leaf)[np.asarray(self.probability) > 0], self)
        sds = np.sqrt(used.covariance[:, 0, 0] + used.covariance[:, 1, 1])
        columns = {"probability": [f"{p:.3g}" for p in used.probability]}
        for name, values in zip(("x", "y", "heading", "sd"), (*used.mean.T, sds), strict=True):
            columns[name] = [f"{value:.3f}" for value in values]
        return format_table(columns)


def clusters(
    poses: ArrayLike,
    log_weights: ArrayLike | None = None,
    *,
    cell_size: ArrayLike = CELL_SIZE,
    max_clusters: int = 8,
) -> Clusters:
    """Group N x 3 poses by place and heading.

    A cluster starts at the heaviest cell, and takes in all within four sds of it until it stops
    growing. So one wide cloud is one cluster. The probabilities add up to less than 1 if
    `max_clusters` leaves some out.

    Args:
        cell_size: tight groups less than about two cells apart, and 45° in heading, are merged.
    """
    poses, log_weights = as_weighted_poses(poses, log_weights)
    cell_size = as_setting("cell_size", cell_size, positive=True)
    return _clusters(poses, log_weights, cell_size, as_count("max_clusters", max_clusters))


def cell_totals(cloud: Float[Array, "3 n"], shares: Float[Array, " n"], cell_size: Array) -> Array:
    """For each pose, the total share in its cell. Cells are hashed, so a few share a total."""
    x, y, heading = cloud
    places = (x / cell_size, y / cell_size, wrap(heading) / _CELL_ANGLE)
    mixed = sum(
        jnp.floor(place).astype(np.int32).astype(np.uint32) * factor
        for place, factor in zip(places, _HASH_FACTORS, strict=True)
    )
    num_bits = min(len(shares).bit_length() + 1, 30)
    slots: Any = materialize(
        (((mixed ^ mixed >> 15) * _HASH_FACTORS[0]) >> (32 - num_bits)).astype(np.int32)
    )
    totals = jnp.zeros(2**num_bits, shares.dtype)
    if on_cpu():
        return take(totals.at[slots].add(shares, mode="promise_in_bounds"), slots)
    return _totals_in_any_order(totals, slots, lax.stop_gradient(shares))


def _totals_in_any_order(zeros: Array, slots: Array, shares: Float[Array, " n"]) -> Array:
    """A GPU adds in any order, so only integers give the same total each time.

    Each share, over the largest in its slot, is cut into words that cannot overflow when added.
    """
    largest = take(zeros.at[slots].max(shares, mode="promise_in_bounds"), slots)
    size_bits = len(shares).bit_length()
    word_bits = min(32 - size_bits, 24)
    rest, total = jnp.where(largest > 0, shares / largest, 0), jnp.zeros_like(shares)
    for place in range(1, -(-(size_bits + _TOTAL_BITS) // word_bits) + 1):
        rest, word = jnp.modf(rest * 2.0**word_bits)
        sums = jnp.zeros_like(zeros, np.uint32)
        sums = sums.at[slots].add(word.astype(np.uint32), mode="promise_in_bounds")
        total += take(sums, slots).astype(shares.dtype) * 2.0 ** (-place * word_bits)
    return total * largest


def densest_cluster(
    cloud: Float[Array, "3 n"], shares: Float[Array, " n"], cell_size: Array
) -> tuple[PoseGaussian, Array, Bool[Array, " n"]]:
    """Its moments, its total share, and its members."""
    totals = cell_totals(cloud, shares, cell_size)
    seed = cloud[:, jnp.where(totals == totals.max(), shares, -1).argmax()]
    cell = jnp.stack([cell_size, cell_size, _CELL_ANGLE]).astype(cloud.dtype)
    least = jnp.diag((_LEAST_SD_IN_CELLS * cell) ** 2)

    def grow(carry: tuple) -> tuple:
        turn, gaussian, total, _, members = carry
        offsets = offsets_from(gaussian.mean, cloud)
        precision = _inverse(gaussian.covariance + least)
        members |= (offsets * matmul(precision, offsets)).sum(0) <= _REACH**2
        own = materialize(jnp.where(members, shares, 0))
        return turn + 1, moments_of(cloud, own / own.sum()), own.sum(), total, members

    def is_growing(carry: tuple) -> Array:
        turn, _, total, before, _ = carry
        return (turn == 0) | (
            (turn < _MOST_GROWTHS)
            & (total > _LEAST_GAIN * before)
            & (total < shares.sum() * 0.9999)
        )

    zero = jnp.zeros((), shares.dtype)
    start = (0, PoseGaussian(seed, jnp.zeros_like(least)), zero, zero, jnp.zeros_like(shares, bool))
    _, gaussian, total, _, members = lax.while_loop(is_growing, grow, start)
    return gaussian, jnp.minimum(total, 1), members


def _inverse(matrix: Float[Array, "3 3"]) -> Float[Array, "3 3"]:
    cofactors = jnp.cross(matrix[np.array([1, 2, 0]),], matrix[np.array([2, 0, 1]),])
    return cofactors / (matrix[0] * cofactors[0]).sum()


@tuned_jit(static_argnums=3)
def _clusters(poses: Array, log_weights: Array, cell_size: Array, count: int) -> Clusters:
    shares = weights.normalize(log_weights).astype(poses.dtype)
    cloud = jnp.where(shares == 0, 0, poses.T)

    def take_one(shares: Array, _: None) -> tuple[Array, Clusters]:
        gaussian, total, members = densest_cluster(cloud, shares, cell_size)
        return jnp.where(members, 0, shares), Clusters(total, gaussian.mean, gaussian.covariance)

    _, found = lax.scan(take_one, shares, length=count)
    order = jnp.argsort(-found.probability)
    return jax.tree.map(lambda leaf: leaf[order], found)
