"""Stratified estimation over a user's strata."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_choice, as_count, as_key, as_real, require
from jaxsample._core.numerics.float64 import turns_to_float64
from jaxsample._core.numerics.moments import RunningMoments, rounding_error, standard_error
from jaxsample._core.parallel.devices import MeshLike, as_devices
from jaxsample._core.parallel.mesh_calls import takes_mesh
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.direct._shared import Watched, num_watched
from jaxsample.estimate._expectation import as_sampler
from jaxsample.estimate._integrand import Integrand, as_integrand
from jaxsample.estimate._result import Estimate
from jaxsample.estimate._stream import first_of, run, widest_block
from jaxsample.estimate._verdict import (
    blanked_if_invalid,
    few_draws,
    is_beyond_chance,
    never_varied,
    tail_problems,
    tail_shape,
    value_problems,
)
from jaxsample.estimate._watch import first_draws, no_draws, with_rounding_checked
from jaxsample.random._shared import draw_batch, trace_sampler
from jaxsample.weights._shared import MOST_SLOTS, Shares

_FEWEST_PER_STRATUM = 4
_PILOT_SHARE = 0.1
_MOST_WATCHED = 2**17
# Kept proportional, in case the pilot has missed where a stratum varies.
_DEFENSIVE_SHARE = 0.1
_ADVICE = "Split the stratum in which it varies most."


class StratifiedEstimate(Estimate):
    """
    Attributes:
        counts: the draws in each stratum, apart from the pilot's.
        means: the mean of f in each; leaves lead with the stratum axis.
    """

    counts: Array
    means: PyTree


@takes_mesh
@turns_to_float64
def stratified(
    key: Array,
    f: Callable[[Any], PyTree],
    strata: Sequence[Any] | Callable[[Array, Array], PyTree],
    probabilities: ArrayLike,
    num_samples: int,
    allocation: Literal["proportional", "neyman"] = "proportional",
    *,
    mesh: MeshLike = None,
    progress: bool | None = None,
) -> StratifiedEstimate:
    """The mean of `f` over a population, from a fixed number of draws in each of its strata.

    Args:
        strata: for each stratum, a distribution or `sample(key)`; or one `sample(key, stratum)`.
        probabilities: each stratum's share of the population. They must add up to 1.
        allocation: "neyman" spends a tenth of the samples on a pilot, and shares out the rest in
            proportion to probability times standard deviation (Neyman, 1934).
        mesh, progress: as for `integrate`.
    """
    shares = as_real("probabilities", probabilities)
    require(shares.ndim == 1 and shares.size > 0, "probabilities must have one for each stratum.")
    require(
        _is_distribution(shares),
        "probabilities must be positive and add up to 1; got {p}.",
        p=shares,
    )
    has_pilot = as_choice("allocation", allocation, ("proportional", "neyman")) == "neyman"
    fewest = _FEWEST_PER_STRATUM * len(shares)
    count = as_count("num_samples", num_samples, fewest * (1 + has_pilot), MOST_SLOTS)
    sample = trace_sampler(
        "strata", _as_indexed(strata, len(shares)), jax.ShapeDtypeStruct((), np.int32)
    )
    integrand = as_integrand(f, sample.output)
    devices = as_devices(mesh)
    width = min(widest_block(count, devices, sample, integrand.function), -(-count // len(shares)))

    def estimate_with(
        key: Array, sizes: Array, total: int
    ) -> tuple[StratifiedEstimate, Watched, Array]:
        counts = _allocate(sizes, total)
        return run(_Strata(key, integrand, sample, shares, counts, total, width), devices, progress)

    pilot_key, key = random.split(as_key(key))
    pilot_count, sizes = max(fewest, int(_PILOT_SHARE * count)) * has_pilot, shares
    if has_pilot:
        # Its draws are not reused: they chose the counts, and so would bias the means.
        *_, sizes = estimate_with(pilot_key, jnp.ones_like(shares), pilot_count)
    estimate, watched, _ = estimate_with(key, sizes, count - pilot_count)
    estimate = with_rounding_checked(estimate, watched)
    return estimate.replace(num_samples=estimate.num_samples + pilot_count)


def _as_indexed(strata: Any, num_strata: int) -> Callable[[Array, Array], PyTree]:
    if callable(strata):
        return strata
    if not isinstance(strata, Sequence) or len(strata) != num_strata:
        raise ValueError(f"strata must list {num_strata} distributions, one for each probability.")
    samplers = [as_sampler(f"strata[{index}]", value) for index, value in enumerate(strata)]
    # New lambdas, since `switch` remembers a function by identity, with the globals that it read.
    return lambda key, index: lax.switch(index, [lambda k, s=s: s(k) for s in samplers], key)


def _is_distribution(shares: Array) -> Array:
    return (shares > 0).all() & (abs(shares.sum() - 1) < 1e-4)


@tuned_jit(static_argnums=1)
def _allocate(sizes: Float[Array, " strata"], total: int) -> Int[Array, " strata"]:
    free = total - _FEWEST_PER_STRATUM * len(sizes)
    ends = Shares.of(jnp.log(lax.stop_gradient(sizes)), max(free, 1))[0].running_sum()
    rounded = jnp.minimum(ends.whole + (ends.fraction >= np.uint32(2**31)), free).at[-1].set(free)
    return _FEWEST_PER_STRATUM + jnp.diff(rounded, prepend=0)


class _State(Struct):
    """Leaves lead with the stratum."""

    moments: RunningMoments
    largest: Float[Array, "strata output lane"]
    draws: PyTree
    has_draws: Array

    def combined(self) -> "_State":
        """Each stratum's draws come from a device that had one of its blocks."""
        strata, device = jnp.arange(len(self.has_draws)), self.has_draws.argmax(1)
        draws = jax.tree.map(lambda leaf: leaf[strata, ..., device], self.draws)
        return _State(self.moments.combined(), self.largest.max(-1), draws, self.has_draws.any(1))


class _Strata(Struct):
    """Each block belongs to one stratum."""

    key: Array
    f: Integrand
    sample: TracedFunction
    shares: Array
    counts: Array
    num_samples: int = static()
    width: int = static()
    may_stop_early = False

    @property
    def num_blocks(self) -> int:
        return self.num_samples // self.width + len(self.counts)

    def start(self) -> _State:
        size = len(self.counts)
        count = min(
            num_watched(self.num_samples // size, self.width),
            max(_MOST_WATCHED // size, _FEWEST_PER_STRATUM),
        )
        moments = RunningMoments.empty((size, self.f.size), self.f.dtype)
        largest = jnp.zeros((size, self.f.size, count), self.f.dtype)
        return _State(
            moments, largest, no_draws(self.sample.output, size, count), jnp.zeros(size, bool)
        )

    def add(self, state: _State, block: Array) -> _State:
        num_blocks = -(-self.counts // self.width)
        ends = jnp.cumsum(num_blocks)
        stratum = jnp.minimum(jnp.searchsorted(ends, block, side="right"), len(ends) - 1).astype(
            np.int32
        )
        left = self.counts[stratum] - (block - (ends - num_blocks)[stratum]) * self.width
        weights = first_of(self.width, left, self.f.dtype)
        points = draw_batch(
            lambda key: self.sample(key, stratum), random.fold_in(self.key, block), self.width
        )
        values = jnp.where(weights > 0, self.f(points), 0)
        merged = jax.tree.map(lambda leaf: leaf[stratum], state.moments).merged(
            RunningMoments.of(values, weights)
        )
        draws = jax.tree.map(lambda leaf: leaf[0], first_draws(points, state.draws))
        lanes = state.largest.shape[-1]
        sizes = jnp.pad(abs(lax.stop_gradient(values)), ((0, 0), (0, -self.width % lanes)))
        largest = jnp.maximum(state.largest[stratum], sizes.reshape(len(sizes), -1, lanes).max(1))
        row = _State(merged, largest, draws, jnp.array(True))
        return jax.tree.map(lambda leaf, new: leaf.at[stratum].set(new), state, row)

    def is_done(self, state: PyTree) -> Array:
        return jnp.zeros((), bool)

    def finish(self, state: _State) -> tuple[StratifiedEstimate, Watched, Array]:
        """The estimate, some draws, and the shares of the draws that its spreads call for."""
        moments = state.moments
        shares = (self.shares / self.shares.sum())[:, None].astype(self.f.dtype)
        value = (shares * moments.mean).sum(0)
        fixed = lax.stop_gradient(shares)
        errors = fixed * standard_error(moments.sd, moments.mass)
        sampling = _norm(errors)
        rounding = (fixed * rounding_error(moments)).sum(0)
        stderr = jnp.hypot(sampling, rounding)
        # Each stratum is judged on its own count, if it gives a good part of the error.
        matters = errors > jnp.maximum(sampling / 3, rounding)
        share = moments.peak_share * (matters & is_beyond_chance(moments.peak_share, moments.mass))
        # Strata that each have a value of their own may well have been chosen so.
        is_constant = (moments.is_constant & (moments.mean == moments.mean[0])).all(0)
        is_constant &= self.f.may_vary(self.sample)
        checks = (
            invalid(
                ~_is_distribution(self.shares), "probabilities must be positive and add up to 1."
            ),
            *value_problems(value, stderr, (abs(moments.mean) + moments.peak).max(0), self.f.label),
            *never_varied(is_constant, moments.mean[0] == 0, ~self.f.is_discrete, self.f.label),
            few_draws(share.max(0), self.f.label, _ADVICE),
            self._heavy_tail(state, errors, matters),
        )
        watched = Watched(state.draws, fixed[:, 0], self.sample, self.f, stderr)
        value, stderr, means = map(self.f.unflatten, (value, stderr, moments.mean))
        estimate = StratifiedEstimate(
            checks, value, stderr, jnp.asarray(float(self.num_samples)), self.counts, means
        )
        return blanked_if_invalid(estimate), watched, _neyman_shares(fixed, moments.sd)

    def _heavy_tail(self, state: _State, errors: Array, matters: Array) -> Problem:
        """For each output, in the stratum that gives most of its error."""
        worst = errors.argmax(0), jnp.arange(self.f.size)
        mass, lanes = state.moments.mass[worst], state.largest.shape[-1]
        k = tail_shape(state.largest[worst], lanes)
        # The fit is to the top fifth of the lanes at most.
        share = state.moments.peak_share[worst] * (matters[worst] & (2 * mass >= lanes))
        return tail_problems(k, share, mass, self.f.label, _ADVICE)[0]


def _neyman_shares(shares: Float[Array, "strata 1"], sd: Float[Array, "strata output"]) -> Array:
    """Each output has an equal say, whatever its units."""
    wanted = shares * sd / (shares * sd).sum(0)
    wanted = jnp.where(jnp.isfinite(wanted), wanted, shares).mean(1)
    return (1 - _DEFENSIVE_SHARE) * wanted + _DEFENSIVE_SHARE * shares[:, 0]


def _norm(terms: Float[Array, "strata output"]) -> Float[Array, " output"]:
    unit = terms.max(0)
    return unit * jnp.linalg.norm(terms / jnp.where(unit > 0, unit, 1), axis=0)
