"""Whether the draws can be trusted, and if not, why."""

from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.functions import TracedFunction
from jaxsample._core.platform import tuned_jit
from jaxsample._core.problems import Problem, doubtful
from jaxsample._core.struct import Struct
from jaxsample.diagnostics._quantities import Label, Leaves, leaves_of, stack
from jaxsample.diagnostics._screen import Effect, Screen, screen, screening_stride
from jaxsample.mcmc._programs import Chains
from jaxsample.mcmc._starts import superchains_of

MIN_ESS = 400
# For a healthy run, shared between the four tests of agreement, and within each between the
# quantities and their two series.
_FALSE_ALARM_RATE = 1e-3
# Effects below these are harmless, however surely thousands of chains detect them.
_HARMLESS_BETWEEN_STARTS = 0.0025
_HARMLESS_MEMORY = 0.1
_HARMLESS_DRIFT = 0.05
_MOST_RHAT = 1.1
_MOST_DIVERGENT_SHARE = 0.004
_COARSEST_LOG_DENSITY = 0.25
_COARSEST_POSITION = 0.2

_MIX = (
    "Run longer (num_warmup, num_draws) or reparameterise. If the target has separate modes, "
    "the chains do not cross between them, and the modes' weights are wrong."
)
_FLOAT64 = "or turn on float64 with jax.config.update('jax_enable_x64', True)."


class Verdict(Struct):
    """The checks, by what could cure them, and the figures that guide the length of a run."""

    mixing: tuple[Problem, ...]
    divergence: Problem
    numerical: tuple[Problem, ...]
    ess_bulk: Array
    rhat: Array
    acceptance_rate: Array
    num_divergences: Array

    @property
    def checks(self) -> tuple[Problem, ...]:
        return (*self.numerical, self.divergence, *self.mixing)


def judge_run(
    segments: list[PyTree],
    anchor: PyTree,
    chains: Chains,
    num_steps: int,
    judged: TracedFunction | None,
    scattered: bool,
) -> Verdict:
    """Judge the draws so far. A doubled run is thinned to the same shape, so it compiles little."""
    history = _history(segments, anchor, judged)
    totals = (chains.state, chains.acceptance, chains.divergences)
    return _judge(history, *totals, num_steps, scattered=scattered)


@tuned_jit()
def _history(segments: list[PyTree], anchor: PyTree, judged: TracedFunction | None) -> PyTree:
    def thinned(first: Array, *parts: Array) -> Array:
        draws = jnp.concatenate(parts, axis=1)
        stride = screening_stride(*draws.shape[:2])
        return jnp.concatenate([first[:, None], draws[:, stride - 1 :: stride]], axis=1)

    history = jax.tree.map(thinned, anchor, *segments)
    return history if judged is None else jax.vmap(jax.vmap(judged))(history)


@tuned_jit(static_argnames="scattered")
def _judge(
    history: PyTree,
    state: Any,
    acceptance: Array,
    divergences: Array,
    num_steps: int,
    scattered: bool,
) -> Verdict:
    num_chains = acceptance.size
    superchains = superchains_of(num_chains) if scattered else None
    found, leaves = screen(stack(history), superchains), leaves_of(history)
    acceptance_rate = acceptance.mean() / num_steps
    num_divergences = divergences.sum()
    ess = jnp.minimum(found.ess_bulk, found.ess_tail)
    return Verdict(
        mixing=(
            *_disagreement(found, leaves, num_chains),
            doubtful(
                found.num_outlying.max() > 0,
                "{count} of the chains are stuck far from the others in {name}. They may have "
                "found a second mode, or started badly: look at their draws, and give a better "
                "init or a longer warm-up.",
                count=found.num_outlying.max(),
                name=Label(found.num_outlying.argmax(), leaves),
            ),
            doubtful(
                ess.min() < MIN_ESS,
                f"The effective sample size of {{name}} is about {{ess:.0f}}, under {MIN_ESS}. "
                "Raise num_draws, thin or num_chains, or reparameterise.",
                ess=ess.min(),
                name=Label(ess.argmin(), leaves),
            ),
            doubtful(
                acceptance.mean() < 0.01 * np.float32(num_chains**-0.5) * jnp.sqrt(num_steps),
                "The chains hardly move: they accept {rate:.2g} of their proposals. Make the "
                "proposals smaller.",
                rate=acceptance_rate,
            ),
        ),
        divergence=_divergence(num_divergences, num_chains * jnp.asarray(num_steps, np.float32)),
        numerical=(
            doubtful(
                ~found.finite.all(),
                "{name} is NaN or infinite in some draws. Leave it out with judge= if that is "
                "meant; else the target may be improper.",
                name=Label(found.finite.argmin(), leaves),
            ),
            _coarse_density(state.log_density),
            _coarse_positions(state.position),
        ),
        ess_bulk=found.ess_bulk.min(),
        rhat=found.rhat.max(),
        acceptance_rate=acceptance_rate,
        num_divergences=num_divergences,
    )


def _disagreement(found: Screen, leaves: Leaves, num_chains: int) -> list[Problem]:
    num_tests = 4 * 2 * found.finite.size
    critical = -NormalDist().inv_cdf(_FALSE_ALARM_RATE / num_tests / 2)

    def test(effect: Effect | None, harmless: float, message: str) -> list[Problem]:
        if effect is None:
            return []
        sizes = jnp.where(effect.score > critical, effect.size, 0).max(1)
        name = Label(sizes.argmax(), leaves)
        return [doubtful(sizes.max() > harmless, f"{message} {_MIX}", name=name, size=sizes.max())]

    problems = test(
        found.between_starts,
        _HARMLESS_BETWEEN_STARTS,
        "Chains disagree about {name}: by nested R-hat, their starts explain {size:.1%} of its "
        "variance.",
    )
    if found.between_starts is None:
        limit = _rhat_limit(num_chains, critical)
        problems.append(
            doubtful(
                found.rhat.max() > limit,
                f"Chains disagree about {{name}}: its R-hat is {{rhat:.3f}}, over {limit:.3f}. "
                + _MIX,
                rhat=found.rhat.max(),
                name=Label(found.rhat.argmax(), leaves),
            )
        )
    if superchains_of(num_chains) is not None:
        problems += test(
            found.memory,
            _HARMLESS_MEMORY,
            "Chains have not mixed in {name}: their last draws keep a correlation of {size:.2f} "
            "with where they stood in warm-up.",
        )
        problems += test(
            found.drift,
            _HARMLESS_DRIFT,
            "Chains are still drifting in {name}, by {size:.2f} sd between the halves of the run.",
        )
    return problems


def _rhat_limit(num_chains: int, critical: float) -> float:
    """The split R-hat that healthy chains with the least allowed ESS exceed only by rare chance."""
    # R-hat^2 - 1 is about (half-chains / ESS) times a mean square; Wilson and Hilferty's quantile.
    spread = 2 / (9 * (2 * num_chains - 1))
    mean_square = (1 - spread + critical * spread**0.5) ** 3
    return min((1 + mean_square * 2 * num_chains / MIN_ESS) ** 0.5, _MOST_RHAT)


def _divergence(count: Array, num_transitions: Array) -> Problem:
    allowed = _MOST_DIVERGENT_SHARE * num_transitions
    return doubtful(
        count > allowed + 3 * jnp.sqrt(allowed),
        "{count} transitions ({share:.2%}) diverged, so the chains may be missing a narrow part "
        "of the target. Reparameterise (make a hierarchical model non-centred), or use "
        "kernel=js.mcmc.HMC(target_acceptance=0.99).",
        count=count,
        share=count / num_transitions,
    )


def _coarse_density(log_density: Array) -> Problem:
    size = jnp.abs(log_density).min()
    return doubtful(
        _spacing(size) > _COARSEST_LOG_DENSITY,
        f"The log density is about {{size:.1e}} in size, where {log_density.dtype} moves in steps "
        f"of {{spacing:g}}, too coarse to compare positions. Drop its constant terms, {_FLOAT64}",
        size=size,
        spacing=_spacing(size),
    )


def _coarse_positions(positions: PyTree) -> Problem:
    """Rounding that is as wide as the spread of the chains distorts the draws."""
    shares = [
        (_spacing(jnp.abs(leaf[..., 0])) / (jnp.ptp(leaf, axis=-1) + 1e-30)).max(initial=0)
        for leaf in jax.tree.leaves(positions)
        if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.shape[-1] >= 4
    ]
    return doubtful(
        jnp.max(jnp.array([0.0, *shares])) > _COARSEST_POSITION,
        "A parameter is so far from zero, for its spread, that the chains stand on only a few "
        f"floating-point numbers. Subtract a typical value from it, {_FLOAT64}",
    )


def _spacing(size: Array) -> Array:
    return jnp.nextafter(size, jnp.inf) - size
