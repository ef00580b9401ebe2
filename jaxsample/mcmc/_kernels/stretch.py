"""The affine-invariant ensemble sampler (Goodman and Weare, 2010; ter Braak, 2006).

Each half of the walkers moves along lines through the other half. Walker i belongs to ensemble
i % G, so rolling a half by a multiple of G gives every walker a partner of its own ensemble.
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_setting, require
from jaxsample._core.report.names import Label, named_leaves
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.fusion import materialize
from jaxsample.mcmc._batched import BatchedTarget
from jaxsample.mcmc._flat import FlatState, Layout, Matrix, flatten, require_real
from jaxsample.mcmc._kernel import (
    Info,
    Kernel,
    LogDensity,
    accept_or_reject,
    log_densities,
)
from jaxsample.mcmc._tuning.stragglers import stragglers, take_chains

_MOST_ENSEMBLES = 16
# Differential moves: the share of whole steps, which can cross to another walker's mode, and the
# log range of the others' lengths.
_WHOLE_STEPS, _LENGTH_SPREAD = 0.05, 0.8
_FLATTEST = 1e-5


class StretchInfo(Info):
    """Adds which walkers made a move of the tuned length."""

    is_tuned: Array


class StretchNoise(Struct):
    uniforms: Float[Array, "3 chain"]
    shifts: Float[Array, "2 2"]


class Stretch(Kernel):
    """Walkers propose from each other's positions. It needs no gradient, and no scale.

    The chains are the walkers. They are split into as many as 16 independent ensembles, of at
    least 32 walkers and 4 for each dimension.

    Attributes:
        scale: a stretch move scales the distance to another walker by 1 / scale to scale.
        differential: the share of moves that instead add a multiple of the difference between
            two others. That multiple is tuned in warm-up.
    """

    scale: ArrayLike = 2.0
    differential: ArrayLike = 0.8
    is_memoryless = True

    def __post_init__(self) -> None:
        require(as_setting("scale", self.scale) > 1, "scale must be above 1.")
        as_setting("differential", self.differential, most=1)

    def prepare(self, target: TracedFunction, position: PyTree) -> Self:
        require_real("Stretch", position)
        return self

    def default_chains(self, dimension: int) -> int:
        return max(super().default_chains(dimension), 4 * _usual_size(dimension))

    def num_groups(self, dimension: int, num_chains: int) -> int:
        return _num_ensembles(dimension, num_chains)

    def default_warmup(self, dimension: int, num_chains: int) -> int:
        return 400 + 100 * dimension

    def init(self, target: LogDensity, positions: PyTree) -> FlatState:
        return FlatState(flatten(positions), log_densities(target, positions), Layout.of(positions))

    def init_tuning(self, state: FlatState) -> Array:
        return jnp.asarray(2.38 / (2 * len(state.flat)) ** 0.5, state.flat.dtype)

    def noise(self, key: Array, state: FlatState) -> StretchNoise:
        uniforms = random.uniform(key, (4, state.flat.shape[1]), state.flat.dtype)
        return StretchNoise(uniforms[:3], uniforms[3, :4].reshape(2, 2))

    def move(
        self, noise: StretchNoise, target: LogDensity, state: FlatState, tuning: Array
    ) -> tuple[FlatState, StretchInfo]:
        dimension, half = len(state.flat), state.flat.shape[1] // 2
        num_ensembles = _num_ensembles(dimension, 2 * half)
        kind, size, uniform = noise.uniforms
        stretch = (1 + (self.scale - 1) * size) ** 2 / self.scale
        is_stretch, is_whole = kind >= self.differential, kind < self.differential * _WHOLE_STEPS
        length = jnp.where(
            is_whole, 1, tuning * jnp.exp(_LENGTH_SPREAD * (abs(2 * size - 1) - 0.5))
        )
        # A random sign makes each walker's own move symmetric.
        length = jnp.where(size < 0.5, -length, length)
        factors = jnp.where(is_stretch, stretch - 1, length).astype(state.flat.dtype)
        log_volumes = jnp.where(is_stretch, (dimension - 1) * jnp.log(stretch), 0)
        factors, log_volumes = materialize((factors, log_volumes))

        def move_half(own: slice, others: Matrix, shifts: Array) -> tuple[tuple, Array]:
            flat, log_density = state.flat[:, own], state.log_density[own]
            first, second = _partners(others, shifts, num_ensembles)
            proposed = flat + factors[own] * (jnp.where(is_stretch[own], flat, second) - first)
            new = BatchedTarget.of(target).for_chains(own).value(state.layout.unflatten(proposed))
            log_ratio = new - log_density + log_volumes[own]
            return accept_or_reject(uniform[own], log_ratio, (proposed, new), (flat, log_density))

        (left, left_density), left_rate = move_half(
            slice(half), state.flat[:, half:], noise.shifts[0]
        )
        (right, right_density), right_rate = move_half(slice(half, None), left, noise.shifts[1])
        moved = FlatState(
            jnp.hstack([left, right]), jnp.hstack([left_density, right_density]), state.layout
        )
        return moved, StretchInfo(
            jnp.hstack([left_rate, right_rate]), None, ~is_stretch & ~is_whole
        )

    def adapt(self, tuning: Array, state: FlatState, info: StretchInfo, progress: Array) -> Array:
        excess = jnp.where(info.is_tuned, info.acceptance - (0.234 + 0.21 / len(state.flat)), 0)
        change = 0.3 * (1 - 0.9 * progress) * excess.mean()
        return jnp.clip(tuning * jnp.exp(change), 1e-4, 2).astype(tuning.dtype)

    def restart(self, state: FlatState, earlier: Array) -> FlatState:
        """Onto many different walkers, and only a minority, so that no direction is lost."""
        is_good, is_stuck = stragglers(state, earlier)
        chains, num_good = np.arange(len(earlier)), is_good.sum()
        donors = jnp.flatnonzero(is_good, size=len(chains))[chains % jnp.maximum(num_good, 1)]
        return take_chains(
            state, jnp.where(is_stuck & (2 * num_good > len(chains)), donors, chains)
        )

    def check(self, state: FlatState) -> tuple[Problem, ...]:
        dimension, num_chains = state.flat.shape
        ensembles = state.flat.reshape(dimension, -1, _num_ensembles(dimension, num_chains))
        offsets = jnp.moveaxis(ensembles - ensembles[:, :1], -1, 0)
        reach = abs(offsets).max(-1)
        widths = jnp.linalg.svd(offsets / jnp.maximum(reach[..., None], 1e-30), compute_uv=False)
        is_inside, is_shared = (state.log_density > -jnp.inf).all(), (reach == 0).any(0)
        # If they share every coordinate, none is to blame.
        has_shared = is_shared.any() & ~is_shared.all()
        leaves = tuple((name, x.shape[:-1]) for name, x in named_leaves(state.position).items())
        scale, share = jnp.asarray(self.scale), jnp.asarray(self.differential)
        is_usable = (scale > 1) & (share >= 0) & (share <= 1)
        return (
            invalid(~is_usable, "scale must be above 1, and differential from 0 to 1."),
            invalid(
                has_shared & is_inside,
                "The walkers of an ensemble all start at one value of {name}, which they could "
                "never leave. Scatter the starts in every coordinate, or give init instead.",
                name=Label(is_shared.argmax(), leaves),
            ),
            invalid(
                (widths[:, -1] <= _FLATTEST * widths[:, 0]).any() & ~has_shared & is_inside,
                "The walkers start on one point, line or plane, which they could never leave. "
                "Scatter the starts in every direction, or give init instead.",
            ),
        )


def _usual_size(dimension: int) -> int:
    return max(32, 4 * dimension)


def _num_ensembles(dimension: int, num_chains: int) -> int:
    if num_chains % 2 or num_chains < 2 * dimension + 2:
        raise ValueError(
            f"Stretch needs an even number of walkers, and at least {2 * dimension + 2} in "
            f"{dimension} dimensions; got {num_chains}. Raise num_chains."
        )
    most = min(max(num_chains // _usual_size(dimension), 1), _MOST_ENSEMBLES)
    return max(count for count in range(1, most + 1) if num_chains // 2 % count == 0)


def _partners(others: Matrix, uniforms: Array, num_ensembles: int) -> list[Matrix]:
    """Two different walkers of each walker's ensemble."""
    half = others.shape[1]
    size = half // num_ensembles
    first = (uniforms[0] * size).astype(np.int32)
    second = first + 1 + jnp.minimum((uniforms[1] * (size - 1)).astype(np.int32), size - 2)
    doubled = materialize(jnp.hstack([others, others]))
    return [
        lax.dynamic_slice_in_dim(doubled, shift % size * num_ensembles, half, 1)
        for shift in (first, second)
    ]
