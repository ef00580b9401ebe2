"""Weighted particles: their weights, moments and resampling. Leaves end in the particle axis."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxsample._core.arguments import working_dtype
from jaxsample._core.distributions import nan_as_impossible
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.struct import Struct
from jaxsample._core.trees import take, tree_where
from jaxsample.weights import resample

USUAL_PARTICLES = 10_000


class Weighing(Struct):
    """Log weights with NaN counted as -inf, and their sums.

    Attributes:
        relative: the weights, with the largest at 1.
        log_total: not finite if no particle has weight, or one has an infinite weight.
    """

    log_weights: Float[Array, " n"]
    relative: Float[Array, " n"]
    total: Float[Array, ""]
    log_total: Float[Array, ""]
    ess: Float[Array, ""]
    has_nans: Bool[Array, ""]

    @classmethod
    def of(cls, raw: Float[Array, " n"]) -> Self:
        # One pass, where counting would take two. It also fires on +inf beside -inf.
        has_nans = jnp.isnan(lax.stop_gradient(raw).sum())
        log_weights = nan_as_impossible(raw)
        top = lax.stop_gradient(log_weights).max()
        # Without the barrier, XLA turns the squares below into a second `exp`.
        relative = lax.optimization_barrier(jnp.exp(log_weights - top))
        total = relative.sum()
        log_total = jnp.where(jnp.isfinite(top), top + jnp.log(total), top)
        ess = jnp.clip(total**2 / (relative**2).sum(), 1, len(raw))
        return cls(log_weights, relative, total, log_total, ess, has_nans)

    def moments(self, cloud: PyTree) -> tuple[PyTree, PyTree]:
        """Each element's mean and variance. A particle of no weight may hold anything."""
        leaves, structure = jax.tree.flatten(cloud)
        means, variances = zip(*map(self._moments, leaves), strict=True)
        return jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, variances)

    def _moments(self, leaf: Array) -> tuple[Array, Array]:
        leaf = jnp.where(self.relative == 0, 0, leaf.astype(real_dtype(leaf)))
        weights = self.relative.astype(leaf.dtype)
        total = self.total.astype(leaf.dtype)
        rough = (weights * leaf).sum(-1) / total
        offsets = leaf - rough[..., None]
        # The second pass also takes out the rounding of the first.
        error = (weights * offsets).sum(-1) / total
        return rough + error, jnp.maximum((weights * offsets**2).sum(-1) / total - error**2, 0)


def real_dtype(leaf: Array) -> np.dtype:
    return working_dtype(leaf.dtype if jnp.issubdtype(leaf.dtype, jnp.floating) else float)


def ancestors_of(key: Array, log_weights: Float[Array, " n"], size: int) -> Int[Array, " size"]:
    """Systematic resampling, with indices in range even where the weights are not valid."""
    return jnp.maximum(resample(key, log_weights, num_samples=size).indices, 0)


def pick(cloud: PyTree, indices: Array) -> PyTree:
    return jax.tree.map(lambda leaf: take(leaf, (..., indices)), cloud)


def pick_across(devices: Devices, cloud: PyTree, indices: Int[Array, " n"]) -> PyTree:
    """`pick` from particles that are split. Each device's pass round a ring, so none holds all."""
    if devices.count == 1:
        return pick(cloud, indices)

    def on_device(_: None, own: PyTree, indices: Array) -> PyTree:
        def from_block(turn: Array | int, block: PyTree, picked: PyTree) -> PyTree:
            places = indices - (devices.index() + turn) % devices.count * len(indices)
            inside = jnp.clip(places, 0, len(indices) - 1)
            return tree_where(places == inside, pick(block, inside), picked)

        def take_turn(turn: Array, at: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            block = devices.from_next(at[0])
            return block, from_block(turn, block, at[1])

        return lax.fori_loop(1, devices.count, take_turn, (own, from_block(0, own, own)))[1]

    return devices.shard_map(on_device, None, cloud, indices)


def particles_first(cloud: PyTree, axis: int = 0) -> PyTree:
    # NumPy's function keeps the kind of array, and so does not round a float64 result.
    return jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, axis), cloud)
