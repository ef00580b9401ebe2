"""Whether the draws can be trusted, and if not, why."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.numerics.rounding import coarse_density, coarse_positions
from jaxsample._core.report.names import Label, leaves_of
from jaxsample._core.report.problems import Problem, doubtful, unless
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.tuned_jit import numpy_or_jit, tuned_jit
from jaxsample.diagnostics._shared import screen, screening_stride
from jaxsample.mcmc._checks.agreement import FOR_MODES, MIN_ESS, disagreement, unmoved_integers
from jaxsample.mcmc._checks.superchains import NUM_SUPERCHAINS, count_starts
from jaxsample.mcmc._driver.programs import Chains
from jaxsample.mcmc._driver.transition import Transition
from jaxsample.mcmc._kernel import Report
from jaxsample.mcmc._tuning.far_tails import runaway

MOST_DIVERGENT_SHARE = 0.004
# Per chain, on average. Chains that all sit at one point would otherwise pass for a constant.
_FEWEST_MOVES = 0.05


class Verdict(Struct):
    """The checks, by what could cure them, and the figures that guide the length of a run.

    Attributes:
        ranges: for each quantity, its least draw, its quartiles and its largest draw.
        least_ess: of the bulk and the tails.
    """

    mixing: tuple[Problem, ...]
    low_ess: Problem
    divergence: Problem
    numerical: tuple[Problem, ...]
    unreached: tuple[Problem, ...]
    ranges: Array
    ess_bulk: Array
    least_ess: Array
    rhat: Array
    acceptance_rate: Array
    num_divergences: Array
    outputs: dict[str, Array]

    @property
    def checks(self) -> tuple[Problem, ...]:
        return (*self.numerical, self.divergence, *self.mixing, self.low_ess, *self.unreached)


def judge_run(
    history: PyTree,
    starts: PyTree,
    transition: Transition,
    chains: Chains,
    ends: tuple[PyTree, Array],
    num_steps: int,
    scattered: bool,
    num_groups: int,
) -> Verdict:
    """Judge a run by its `screened_history` and its `last_draws`."""
    report = Report({}, ()) if chains.tallies is None else _report(transition, chains)
    totals = (*ends, chains.acceptance, chains.divergences)
    verdict = _judge(
        history, starts, *totals, num_steps, scattered=scattered, num_groups=num_groups
    )
    return verdict.replace(mixing=(*report.checks, *verdict.mixing), outputs=report.outputs)


@numpy_or_jit()
def last_draws(state: Any) -> tuple[PyTree, Array]:
    """Apart from the judge, so that all kernels share that."""
    return state.position, state.log_density


@tuned_jit()
def _report(transition: Transition, chains: Chains) -> Report:
    return transition.devices.replicate(transition.kernel.report(chains.tuning, chains.tallies))


@numpy_or_jit(static_argnames="derived")
def screened_history(
    segments: list[PyTree], anchor: PyTree, judged: TracedFunction | None, derived: bool
) -> PyTree:
    """Each chain's anchor, then evenly spaced draws. Few shapes occur, so the judge is reused.

    Values that are `derived` from positions may be NaN in rare draws, which must not be skipped.
    """
    if judged is not None:
        segments, anchor = list(map(jax.vmap(jax.vmap(judged)), segments)), jax.vmap(judged)(anchor)

    def thinned(first: Array, *parts: Array) -> Array:
        xp, length = namespace_of(first), parts[0].shape[1]
        stride = screening_stride(len(first), len(parts) * length)
        kept = [part[:, (-1 - i * length) % stride :: stride] for i, part in enumerate(parts)]
        if derived and jnp.issubdtype(first.dtype, jnp.floating):
            are_finite = xp.stack([xp.isfinite(part).all(1, keepdims=True) for part in parts])
            kept = [xp.where(are_finite.all(0), part, np.nan) for part in kept]
        return xp.concatenate([first[:, None], *kept], axis=1)

    return jax.tree.map(thinned, anchor, *segments)


@numpy_or_jit(static_argnames=("scattered", "num_groups"))
def _judge(
    history: PyTree,
    starts: PyTree,
    positions: PyTree,
    log_density: Array,
    acceptance: Array,
    divergences: Array,
    num_steps: int,
    scattered: bool,
    num_groups: int,
) -> Verdict:
    xp = namespace_of(acceptance)
    num_chains = acceptance.size
    superchains = NUM_SUPERCHAINS if scattered and count_starts(num_chains) < num_chains else None
    found, leaves = screen(history, superchains, num_groups), leaves_of(history)
    acceptance_rate = acceptance.mean() / num_steps
    # Over many chains, the sum may pass the largest integer.
    diverged = divergences.sum(dtype=np.float32)
    num_divergences = xp.where(diverged < 2e9, divergences.sum(), diverged.astype(np.int32))
    ess = xp.minimum(found.ess_bulk, found.ess_tail)
    ran_off = runaway(positions)
    return Verdict(
        mixing=(
            *disagreement(found, leaves, num_chains),
            doubtful(
                found.num_outlying.max() > 0,
                "{count} of the chains are stuck far from the others in {name}. They may have "
                "found a second mode, or started badly: look at their draws, and give a better "
                f"init or a longer warm-up. {FOR_MODES}",
                count=found.num_outlying.max(),
                name=Label(found.num_outlying.argmax(), leaves),
            ),
            doubtful(
                found.longest_stay.max() > 0,
                "A chain was stuck far from the others in {name}, for {share:.0%} of its draws, "
                "which inflates the variance. Give a better init or a longer warm-up.",
                share=found.longest_stay.max(),
                name=Label(found.longest_stay.argmax(), leaves),
            ),
            doubtful(
                acceptance.mean() < _FEWEST_MOVES,
                "The chains hardly move: they accept {rate:.2g} of their proposals. Make the "
                "proposals smaller.",
                rate=acceptance_rate,
            ),
            *unmoved_integers(history, starts),
        ),
        low_ess=doubtful(
            ess.min() < MIN_ESS,
            "The effective sample size of {name} is about {ess:.0f} in its bulk or tails, "
            f"under {MIN_ESS}. Reparameterise; or, if nothing diverged, raise num_draws, thin "
            "or num_chains.",
            ess=ess.min(),
            name=Label(ess.argmin(), leaves),
        ),
        divergence=_divergence(diverged, num_chains * xp.asarray(num_steps, np.float32)),
        numerical=(
            doubtful(
                ~found.finite.all(),
                "{name} is NaN or infinite in some draws. Leave it out with judge= if that is "
                "meant; else the target may be improper.",
                name=Label(found.finite.argmin(), leaves),
            ),
            ran_off,
            *unless(ran_off.occurred, [coarse_density(log_density), coarse_positions(positions)]),
        ),
        unreached=(),
        ranges=found.ranges,
        ess_bulk=found.ess_bulk.min(),
        least_ess=ess.min(),
        rhat=found.rhat.max(),
        acceptance_rate=acceptance_rate,
        num_divergences=num_divergences,
        outputs={},
    )


def _divergence(count: Array, num_transitions: Array) -> Problem:
    allowed = MOST_DIVERGENT_SHARE * num_transitions
    return doubtful(
        count > allowed + 3 * allowed**0.5,
        "{count:.0f} transitions ({share:.2%}) diverged, so the chains may be missing a narrow "
        "part of the target. Reparameterise (make a hierarchical model non-centred), or use "
        "kernel=js.mcmc.HMC(target_acceptance=0.99).",
        count=count,
        share=count / num_transitions,
    )
