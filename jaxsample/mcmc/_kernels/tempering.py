"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet, 2022).

Each chain is a whole ladder, whose top rung gives the draws. Arrays over rungs have them first.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_count
from jaxsample._core.distributions import as_pytree_distribution, nan_as_impossible
from jaxsample._core.platform import on_cpu
from jaxsample._core.report.problems import Problem, doubtful, invalid
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import cast_like, dimension_of, one_of
from jaxsample._core.xla.fusion import materialize, round_once
from jaxsample.mcmc._batched import BatchedTarget
from jaxsample.mcmc._kernel import (
    Info,
    Kernel,
    LogDensity,
    Report,
    Wrapper,
    log_densities,
    require_nestable,
)
from jaxsample.mcmc._kernels.hmc import HMC
from jaxsample.mcmc._modes.jumps import find_peaks, jump, missed_mode
from jaxsample.mcmc._modes.peaks import Peaks
from jaxsample.mcmc._tuning.ladder import Ladder
from jaxsample.random._shared import draw_batch
from jaxsample.targets import Target
from jaxsample.targets._shared import as_free_reference, as_reference

# Where a state has last been: nowhere yet, at the reference, or at the target after that.
_NEW, _RISING, _FALLING = np.int8(0), np.int8(1), np.int8(2)
_FEWEST_TRIPS, _LARGEST_STDERR = 100, 0.5
_WARMUP_PER_RUNG = 40


class TemperingState(Struct):
    """`rungs` holds the positions above rung 0, which is drawn afresh at each step.

    Attributes:
        headings: for every rung, where its state has last been.
        parity: which pairs swap next.
        first: the inner kernel's state from `init`, for its shapes and its checks.
    """

    rungs: PyTree
    log_density: Array
    headings: Array
    parity: Array
    first: Any

    @property
    def position(self) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[-1], self.rungs)


class TemperingTuning(Struct):
    """`inner` is the inner kernel's tuning for each rung above 0."""

    ladder: Ladder
    inner: Any


class TemperingInfo(Info):
    """`acceptance` and `diverged` are the top rung's. `moves` has the inner states and infos."""

    moves: tuple[Any, Any]
    log_ratios: Array
    totals: dict[str, Array]


class ParallelTempering(Wrapper):
    """Crosses between modes along a path of densities reference^(1 - β) target^β.

    The top rung also jumps between the peaks that a search finds, which the path may pass by.

    The result also has `log_evidence`, the log of the target's integral, with
    `log_evidence_stderr`; `round_trips`; and each rung's `betas` and each pair's `swap_rates`.

    Attributes:
        reference: a normalised distribution that covers the target, or a pytree of them like the
            position. For a NumPyro model it is by default the prior.
        kernel: moves each rung, and is tuned for each.
        num_rungs: by default 8 + 5 sqrt(dimension), and at most 64.
    """

    reference: Any = None
    kernel: Kernel = dataclasses.field(default_factory=HMC)
    num_rungs: int | None = static(default=None)
    # What `prepare` finds. It follows from the rest, so a checkpoint does not compare it.
    peaks: Peaks | None = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_nestable("kernel", self.kernel, is_tempered=True)
        vars(self).update(reference=as_pytree_distribution("reference", self.reference), peaks=None)
        if self.num_rungs is not None:
            vars(self)["num_rungs"] = as_count("num_rungs", self.num_rungs, 3, 1024)

    def with_constraints(self, target: Target) -> Self:
        reference = as_reference("reference", self.reference, target)
        return self._with(reference=reference, kernel=self.kernel.with_constraints(target))

    def prepare(self, target: TracedFunction, position: PyTree) -> Self:
        reference = as_free_reference("reference", self.reference, position)
        kernel = self.kernel.prepare(target, position)
        # `step` prepares at every call, from shapes alone, and must not pay for a search.
        is_step = isinstance(jax.tree.leaves(position)[0], jax.ShapeDtypeStruct)
        peaks = None if is_step else find_peaks(target, reference, position)
        return self._with(reference=reference, kernel=kernel, peaks=peaks)

    def init(self, target: LogDensity, positions: PyTree) -> TemperingState:
        own = self.with_constraints(target) if isinstance(target, Target) else self
        position, first = one_of(positions), own.kernel.init(target, positions)
        count = self._num_rungs(dimension_of(position))
        reference = as_free_reference("reference", own.reference, position)
        is_covered = log_densities(reference.log_prob, positions) > -jnp.inf
        return TemperingState(
            rungs=_repeated(positions, count - 1),
            log_density=jnp.where(is_covered, first.log_density, -jnp.inf),
            headings=jnp.full((count, len(is_covered)), _NEW),
            parity=jnp.zeros(len(is_covered), np.int8),
            first=first,
        )

    def init_tuning(self, state: TemperingState) -> TemperingTuning:
        count, inner = len(state.headings), self.kernel.init_tuning(state.first)
        return TemperingTuning(
            Ladder.initial(count, state.log_density.dtype), _repeated(inner, count - 1)
        )

    def noise(self, key: Array, state: TemperingState) -> tuple[Any, ...]:
        inner_key, reference_key, swap_key, jump_key = random.split(key, 4)
        num_pairs, num_chains = len(state.headings) - 1, len(state.parity)
        return (
            jax.vmap(self.kernel.noise, (0, None))(random.split(inner_key, num_pairs), state.first),
            reference_key,
            random.uniform(swap_key, (num_pairs, num_chains), state.log_density.dtype),
            jump_key,
        )

    def move(
        self,
        noise: tuple[Any, ...],
        target: LogDensity,
        state: TemperingState,
        tuning: TemperingTuning,
    ) -> tuple[TemperingState, TemperingInfo]:
        inner_noise, reference_key, uniforms, jump_key = noise
        log_reference, ladder = self.reference.log_prob, tuning.ladder

        def explore(noise: Any, beta: Array, positions: PyTree, tuning: Any) -> tuple[Any, ...]:
            tempered = BatchedTarget.of(target).tempered(beta, log_reference, 1 - beta)
            moved = self.kernel.move(noise, tempered, self.kernel.init(tempered, positions), tuning)
            return moved, moved[0].position

        rungs, totals = state.rungs, {}
        if self.peaks is not None:
            jumped, totals["visits"] = jump(jump_key, self.peaks.mixture, target, state.position)
            rungs = jax.tree.map(lambda leaf, top: leaf.at[-1].set(top), rungs, jumped)
        moves, rungs = jax.vmap(explore)(inner_noise, ladder.betas[1:], rungs, tuning.inner)
        fresh = draw_batch(self.reference.sample, reference_key, len(state.parity), axis=-1)
        rungs = jax.tree.map(
            lambda a, b: jnp.concatenate([a[None], b]), cast_like(fresh, rungs), rungs
        )
        log_targets, log_references = (
            materialize(jax.vmap(log_densities, (None, 0))(density, rungs))
            for density in (target, log_reference)
        )
        log_ratios = nan_as_impossible(log_targets - log_references).astype(uniforms.dtype)

        chances = ladder.swap_chances(log_ratios)
        swaps = (uniforms < chances) & (np.arange(len(chances))[:, None] % 2 == state.parity)
        rungs, log_targets, headings = _swapped(
            round_once(swaps), (rungs, log_targets, state.headings)
        )
        totals |= {
            "trips": (headings[0] == _FALLING).astype(np.int32),
            "steps": jnp.ones(len(state.parity), np.int32),
            "uncovered": (log_ratios[-1] == jnp.inf).astype(np.int32),
            "chances": chances,
            "bridges": ladder.bridges(log_ratios),
        }
        top = jnp.where(headings[-1] == _RISING, _FALLING, headings[-1])
        headings = headings.at[0].set(_RISING).at[-1].set(top)
        rungs = jax.tree.map(lambda leaf: leaf[1:], rungs)
        diverged = None if moves[1].diverged is None else moves[1].diverged[-1]
        return (
            TemperingState(rungs, log_targets[-1], headings, 1 - state.parity, state.first),
            TemperingInfo(moves[1].acceptance[-1], diverged, moves, log_ratios, totals),
        )

    def adapt(
        self, tuning: TemperingTuning, state: TemperingState, info: TemperingInfo, progress: Array
    ) -> TemperingTuning:
        def adapt_rung(rung: tuple[Any, Any, Any]) -> Any:
            return self.kernel.adapt(*rung, progress)

        # Under vmap, a refit that is rarely due would be paid for at every step.
        rungs = (tuning.inner, *info.moves)
        inner = lax.map(adapt_rung, rungs) if on_cpu() else jax.vmap(adapt_rung)(rungs)
        return TemperingTuning(tuning.ladder.adapt(info.log_ratios, progress), inner)

    def restart(self, state: TemperingState, earlier: Array) -> TemperingState:
        return state

    def check(self, state: TemperingState) -> tuple[Problem, ...]:
        uncovered = invalid(
            (state.log_density < state.first.log_density).any(),
            "The reference has no mass at the starts. It must cover the target.",
        )
        return uncovered, *self.kernel.check(state.first)

    def tally(self, state: TemperingState, info: TemperingInfo) -> dict[str, Array]:
        return info.totals

    def report(self, tuning: TemperingTuning, totals: dict[str, Array]) -> Report:
        betas, trips = tuning.ladder.betas, totals["trips"].sum()
        log_evidence, stderr = tuning.ladder.log_evidence(totals["bridges"])
        swap_rates = (totals["chances"] / totals["steps"]).mean(1)
        outputs = {
            "log_evidence": log_evidence,
            "log_evidence_stderr": stderr,
            "round_trips": trips,
            "betas": betas,
            "swap_rates": swap_rates,
        }
        # Until most states have made the trip, the draws still remember their starts.
        needed = max(_FEWEST_TRIPS, len(betas) * len(totals["trips"]) // 2)
        few_trips = doubtful(
            trips < needed,
            f"There were {{trips}} round trips between the reference and the target, and {needed} "
            "are needed to trust the modes' weights and the evidence. Raise num_draws; if the "
            "least swap rate, {rate:.2g}, is low, raise num_rungs or use a closer reference.",
            trips=trips,
            rate=swap_rates.min(),
        )
        uncovered = doubtful(
            totals["uncovered"].any(),
            "The target has mass where the reference has none, which the evidence and the modes' "
            "weights leave out. Use a wider reference.",
        )
        vague = doubtful(
            ~jnp.isfinite(log_evidence) | (stderr > _LARGEST_STDERR),
            "The log evidence is {value:.4g} +- {stderr:.2g}. Raise num_warmup and num_draws.",
            value=log_evidence,
            stderr=stderr,
        )
        checks = (few_trips, uncovered, vague)
        if self.peaks is None:
            return Report(outputs, checks)
        return Report(outputs, (missed_mode(self.peaks, totals["visits"], log_evidence), *checks))

    def _kernels(self, dimension: int) -> list[tuple[int, Kernel]]:
        return [(dimension, self.kernel)]

    def _least_warmup(self, dimension: int) -> int:
        return _WARMUP_PER_RUNG * self._num_rungs(dimension)

    def _num_rungs(self, dimension: int) -> int:
        return self.num_rungs or min(8 + math.ceil(5 * dimension**0.5), 64)


def _repeated(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), tree)


def _swapped(swaps: Array, rungs: PyTree) -> PyTree:
    """Exchange rungs k and k + 1 of a chain where `swaps[k]`."""
    rises, falls = jnp.pad(swaps, ((0, 1), (0, 0))), jnp.pad(swaps, ((1, 0), (0, 0)))

    def swap(leaf: Array) -> Array:
        up, down = (jnp.expand_dims(mask, range(1, leaf.ndim - 1)) for mask in (rises, falls))
        return jnp.where(up, jnp.roll(leaf, -1, 0), jnp.where(down, jnp.roll(leaf, 1, 0), leaf))

    return jax.tree.map(swap, rungs)
