"""What can go wrong in a step of a filter."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from jaxsample._core.numerics.rounding import COARSEST_LOG_DENSITY, USE_FLOAT64, spacing
from jaxsample._core.report.problems import (
    Problem,
    RowChecked,
    fault_if,
    first_fault,
    problem_in_series,
)
from jaxsample._core.trees import all_finite
from jaxsample.smc._cloud import Weighing

IMPOSSIBLE, UNDEFINED, INFINITE, SPENT, SOME_NANS, COARSE, COLLAPSED, NOT_FINITE = range(1, 9)
BEHIND, CLUMPED = 9, 10
_INVALID = (IMPOSSIBLE, UNDEFINED, INFINITE)
_TOO_LARGE = "At step {step}, the log likelihood is too large to tell particles apart."
_SKIP = "If it is an outlier, set it to NaN, or give the likelihood heavier tails"


class Faulty(RowChecked):
    MESSAGES: ClassVar = {
        IMPOSSIBLE: f"No particle can explain the observation: every weight is zero. {_SKIP}.",
        UNDEFINED: "Every weight is NaN or zero. Look for NaN in the states and the input. An "
        "observation is skipped only when all of it is NaN; log_likelihood must mask a part.",
        INFINITE: "A log weight is +inf. Look for a division by zero in the model's densities.",
        SPENT: "An earlier step left no valid weights. Go on from the state before it.",
        SOME_NANS: "Some log weights were NaN, and were taken as -inf. Return -inf where that "
        "is meant.",
        COARSE: "No particle can explain the observation, or the log likelihood has a huge "
        f"constant: it is too large to tell particles apart. Check the data, {USE_FLOAT64}",
        COLLAPSED: "Almost no particle can explain the observation: a few hold all the weight. "
        f"{_SKIP}; otherwise use more particles or a guided proposal.",
        NOT_FINITE: "A particle with weight holds NaN or inf. Check the transition and the input.",
        BEHIND: "The particles have fallen behind the data, which move further than the transition "
        "expects. The means lag, and the evidence is too low by more than its stderr. Give the "
        "transition more noise or heavier tails; more particles help little.",
        CLUMPED: "The transition hardly changes part of the state, and resampling has left it in a "
        "few clumps, so its mean, its variance and the evidence are unreliable. Give it more "
        "noise, or use more particles.",
    }


def fewest_effective(size: int) -> float:
    """An ESS below this means collapse; a small cloud is allowed less."""
    return min(10.0, 1 + size / 200) if size > 1 else 0.0


def fault_of(
    weighing: Weighing, mean: PyTree, was_valid: Array, is_behind: Array, is_clumped: Array
) -> Int[Array, ""]:
    has_nans, is_empty = weighing.has_nans, weighing.log_total == -jnp.inf
    by_urgency = {
        SPENT: ~was_valid,
        UNDEFINED: is_empty & has_nans,
        IMPOSSIBLE: is_empty,
        INFINITE: weighing.log_total == jnp.inf,
        SOME_NANS: has_nans,
        COARSE: spacing(jnp.abs(jax.lax.stop_gradient(weighing.log_total))) > COARSEST_LOG_DENSITY,
        COLLAPSED: weighing.ess < fewest_effective(len(weighing.relative)),
        NOT_FINITE: ~all_finite(mean),
        BEHIND: is_behind,
        CLUMPED: is_clumped,
    }
    return first_fault(*(fault_if(occurred, code) for code, occurred in by_urgency.items()))


def problems_of(faults: Int[Array, " steps"]) -> tuple[Problem, ...]:
    """Each kind of fault, with the first step that had it."""
    codes = (code for code in Faulty.MESSAGES if code != SPENT)
    problems = {code: problem_in_series(Faulty, faults, code, code in _INVALID) for code in codes}
    problems[COARSE] = problems[COARSE].replace(rounding=_TOO_LARGE)
    return tuple(problems.values())
