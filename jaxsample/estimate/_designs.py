"""Where each method of `integrate` puts its points in the unit cube, and in what blocks."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsample import random
from jaxsample._core.xla.fusion import materialize
from jaxsample.estimate._average import BlockPlan
from jaxsample.estimate._stream import block_width
from jaxsample.qmc._shared import (
    digits_of,
    directions,
    grid_points,
    grid_within,
    hypercube_points,
    scramble_seeds,
    scrambled_points,
)
from jaxsample.random._shared import fused_bits, signed_tail

# From this many, up to twice as many: enough for the spread of their means to be reliable.
REPLICATES = 32
# Cells stay several float32 steps wide.
_MOST_CELLS = 2**22
_MOST_SOBOL_POINTS = 2**23

Points = Float[Array, "dim replicate point"]


def plan_for(method: str, count: int, dim: int, batch: int, stops_early: bool) -> BlockPlan:
    """Use as many of `count` points as the method can, with at most `batch` in a block."""
    if method == "plain":
        return BlockPlan(1, count, block_width(count, batch))
    if method == "antithetic":
        replicates = min(4 * REPLICATES, count // 2)
        pairs = count // (2 * replicates)
        width = 2 * block_width(pairs, batch // (2 * replicates))
        return BlockPlan(replicates, 2 * pairs, width, is_nested=True)

    widest = batch // (2 * REPLICATES)
    if method == "sobol":
        points = min(1 << (count // REPLICATES).bit_length() - 1, _MOST_SOBOL_POINTS)
    else:
        # A grid cannot be extended, so a run that may stop early repeats one that fills a block.
        points = min(count // REPLICATES, widest if stops_early else _MOST_CELLS)
        points = math.prod(grid_within(points, dim)) if method == "stratified" else points
    passes = count // points // REPLICATES
    width = block_width(points, widest)
    return BlockPlan(count // points // passes, points, width, passes, is_nested=method == "sobol")


def _plain(key: Array, plan: BlockPlan, block: Array, dim: int, dtype: np.dtype) -> Points:
    return random.uniform(random.fold_in(key, block), (dim, 1, plan.width), dtype)


def _antithetic(key: Array, plan: BlockPlan, block: Array, dim: int, dtype: np.dtype) -> Points:
    shape = (dim, plan.replicates, plan.width // 2, 1)
    # Or the generator is fused into the pairing below, and runs again for each mirror image.
    signed = materialize(signed_tail(fused_bits(random.fold_in(key, block), shape, dtype)))
    # Drawn from the lower half, and no nearer to 0 than its mirror image can be to 1.
    low = jnp.maximum(jnp.abs(signed) / 2, np.finfo(dtype).epsneg)
    is_mirrored = (signed > 0) == np.array([True, False])
    return jnp.where(is_mirrored, 1 - low, low).reshape(dim, plan.replicates, plan.width)


def _stratified(key: Array, plan: BlockPlan, block: Array, dim: int, dtype: np.dtype) -> Points:
    noise = fused_bits(random.fold_in(key, block), (dim, plan.replicates, plan.width), dtype)
    return grid_points(noise, grid_within(plan.points, dim), _indices(plan, block))


def _latin_hypercube(
    key: Array, plan: BlockPlan, block: Array, dim: int, dtype: np.dtype
) -> Points:
    order_key, noise_key = random.split(key)
    order_key = random.fold_in(order_key, block // plan.blocks_per_pass)
    noise = fused_bits(random.fold_in(noise_key, block), (dim, plan.replicates, plan.width), dtype)
    return hypercube_points(order_key, noise, plan.points, _indices(plan, block))


def _sobol_points(key: Array, plan: BlockPlan, block: Array, dim: int, dtype: np.dtype) -> Points:
    table = jnp.asarray(directions(dim))
    run = digits_of(table, lax.iota(np.uint32, plan.width))
    digits = digits_of(table, _indices(plan, block)[:1]) ^ run
    key = random.fold_in(key, block // plan.blocks_per_pass)
    seeds = scramble_seeds(key, (dim, plan.replicates, 1))
    return scrambled_points(digits[:, None], seeds, dtype)


def _indices(plan: BlockPlan, block: Array) -> Array:
    start = (block % plan.blocks_per_pass * plan.width).astype(np.uint32)
    return start + lax.iota(np.uint32, plan.width)


DESIGNS: dict[str, Callable[[Array, BlockPlan, Array, int, np.dtype], Array]] = {
    "plain": _plain,
    "antithetic": _antithetic,
    "stratified": _stratified,
    "latin_hypercube": _latin_hypercube,
    "sobol": _sobol_points,
}
