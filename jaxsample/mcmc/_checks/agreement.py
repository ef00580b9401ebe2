"""Whether the chains agree with each other, and have forgotten where they began."""

from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.report.names import Label, Leaves, named_leaves
from jaxsample._core.report.problems import Problem, doubtful
from jaxsample.diagnostics._shared import Effect, Screen
from jaxsample.mcmc._checks.superchains import superchains_of

MIN_ESS = 400
# For a healthy run, shared between the four tests of agreement, and within each between the
# quantities and their two series.
_FALSE_ALARM_RATE = 1e-3
# Effects below these are harmless, however surely thousands of chains detect them.
_HARMLESS_BETWEEN_STARTS = 0.0025
_HARMLESS_MEMORY = 0.1
_HARMLESS_DRIFT = 0.05
_MOST_RHAT = 1.1

FOR_MODES = "For separate modes, use kernel=js.mcmc.ParallelTempering(reference) or js.smc.temper."
_MIX = (
    "Run longer (num_warmup, num_draws) or reparameterise. If the target has separate modes, "
    "the chains do not cross between them, and the modes' weights are wrong. " + FOR_MODES
)


def disagreement(found: Screen, leaves: Leaves, num_chains: int) -> list[Problem]:
    xp = namespace_of(found.rhat)
    num_tests = 4 * 2 * found.finite.size
    critical = -NormalDist().inv_cdf(_FALSE_ALARM_RATE / num_tests / 2)

    def test(effect: Effect | None, harmless: float, message: str) -> list[Problem]:
        if effect is None:
            return []
        sizes = xp.where(effect.score > critical, effect.size, 0).max(1)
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


def unmoved_integers(history: PyTree, starts: PyTree) -> list[Problem]:
    """Integers are not scattered, so one that never moves would pass for a constant."""
    judged, problems = named_leaves(history), []
    for name, start in named_leaves(starts).items():
        if jnp.issubdtype(start.dtype, jnp.floating) or name not in judged:
            continue
        if judged[name].shape[2:] == start.shape[:-1] and start.size:
            unmoved = (judged[name] == np.moveaxis(start, -1, 0)[:, None]).all((0, 1))
            problems.append(
                doubtful(
                    unmoved.any(),
                    "{name} never left its start in any chain. Check that the proposal can move "
                    "it; if its value is certain, start it elsewhere or leave it out with judge=.",
                    name=Label(unmoved.argmax(), ((name, unmoved.shape),)),
                )
            )
    return problems


def _rhat_limit(num_chains: int, critical: float) -> float:
    """The split R-hat that healthy chains with the least allowed ESS exceed only by rare chance."""
    # R-hat^2 - 1 is about (half-chains / ESS) times a mean square; Wilson and Hilferty's quantile.
    spread = 2 / (9 * (2 * num_chains - 1))
    mean_square = (1 - spread + critical * spread**0.5) ** 3
    return min((1 + mean_square * 2 * num_chains / MIN_ESS) ** 0.5, _MOST_RHAT)
