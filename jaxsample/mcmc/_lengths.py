"""How long a run is when the user does not say, and how long it may be."""

import math
from typing import NamedTuple

import numpy as np

from jaxsample._core.arguments import as_count
from jaxsample._core.functions import num_bytes
from jaxsample._core.platform import free_memory, is_bare
from jaxsample._core.problems import any_occurred
from jaxsample.diagnostics._screen import SCREENED_DRAWS
from jaxsample.mcmc._kernel import Kernel, dimension_of
from jaxsample.mcmc._run import Run
from jaxsample.mcmc._verdict import Verdict
from jaxsample.targets import Target

_TARGET_ESS = 10_000
_MOST_DOUBLINGS = 6
_MOST_STEPS = 2**31 - 2**8
_FEWEST_DRAWS = 32
# A run that cannot react to its draws takes this many times the first lengths.
_FIXED_FACTOR = 4
_WARMUP_GROWTH, _MOST_WARMUP_RETRIES = 4, 2
# A doubling helps if it raises the ESS, or lowers the excess of R-hat, by this factor.
_LEAST_GAIN = 1.2


class Lengths(NamedTuple):
    """The first attempt's lengths, and how far it may go beyond them."""

    num_warmup: int
    num_draws: int
    warmup_retries: int
    most_draws: int | None


def plan_lengths(
    kernel: Kernel,
    target: Target,
    num_chains: int,
    num_warmup: int | None,
    num_draws: int | None,
    thin: int,
) -> Lengths:
    """Fill in the lengths that were not given, and refuse a run that cannot be held."""
    may_grow = is_bare() and num_draws is None
    factor = 1 if may_grow else _FIXED_FACTOR
    usual_warmup = kernel.default_warmup(dimension_of(target.centre), num_chains)
    retries = _MOST_WARMUP_RETRIES if may_grow and num_warmup is None else 0
    room = _draws_that_fit(target, num_chains)
    if num_warmup is None:
        num_warmup = factor * usual_warmup
    if num_draws is None:
        # A kernel that needs a long warm-up also mixes slowly.
        for_mixing = min(usual_warmup // (2 * thin), room // (2 * _FIXED_FACTOR))
        num_draws = factor * max(math.ceil(SCREENED_DRAWS / num_chains), _FEWEST_DRAWS, for_mixing)
    num_warmup = as_count("num_warmup", num_warmup, minimum=0)
    num_draws = as_count("num_draws", num_draws)
    if num_draws > room:
        raise ValueError(
            f"{num_chains:,} chains x {num_draws:,} draws do not fit in memory, which has room for "
            f"{room:,} per chain. Lower num_draws and raise thin, which takes the same steps but "
            "stores only what it keeps; or lower num_chains."
        )
    if max(num_warmup, num_draws * thin) > _MOST_STEPS:
        raise ValueError(f"num_warmup and num_draws * thin may not exceed {_MOST_STEPS:,}.")
    most_draws = min(room, _MOST_STEPS // thin) if may_grow else None
    return Lengths(num_warmup, num_draws, retries, most_draws)


def run_for(run: Run, lengths: Lengths) -> str | None:
    """Carry the run out. If it chose its own length, return why it ended."""
    verdict = run.begin(lengths.num_warmup, lengths.num_draws)
    if lengths.most_draws is None:
        return None
    for _ in range(lengths.warmup_retries):
        badly_tuned = any_occurred((*verdict.mixing, verdict.divergence))
        if not badly_tuned or any_occurred(verdict.numerical):
            break
        verdict = run.begin(_WARMUP_GROWTH * run.num_warmup, lengths.num_draws)

    previous = None
    while float(verdict.ess_bulk) < _TARGET_ESS or any_occurred(verdict.mixing):
        if reason := _reason_to_stop(previous, verdict, run.num_draws, lengths):
            return f"The run stopped at a bulk ESS of about {verdict.ess_bulk:,.0f}, as {reason}."
        previous, verdict = verdict, run.double()
    return f"The run stopped on reaching a bulk ESS of {_TARGET_ESS:,}."


def _reason_to_stop(
    previous: Verdict | None, verdict: Verdict, num_draws: int, lengths: Lengths
) -> str | None:
    if any_occurred((*verdict.numerical, verdict.divergence)):
        return "a longer run would not cure what is reported"
    if previous is not None and any_occurred(previous.mixing) and any_occurred(verdict.mixing):
        more_ess = float(verdict.ess_bulk) > _LEAST_GAIN * float(previous.ess_bulk)
        less_rhat = _LEAST_GAIN * (float(verdict.rhat) - 1) < float(previous.rhat) - 1
        if not (more_ess or less_rhat):
            return "doubling it did not help"
    if num_draws >= lengths.num_draws * 2**_MOST_DOUBLINGS:
        return f"it had been doubled {_MOST_DOUBLINGS} times; give num_draws to go further"
    if 2 * num_draws > (lengths.most_draws or 0):
        return "twice the draws would not fit in memory; raise thin to go further"
    return None


def _draws_that_fit(target: Target, num_chains: int) -> int:
    """Per chain. A draw is held as a position, then as values, which joining copies once more."""
    stats = np.zeros(3, target.log_density.output.dtype)
    held = (target.centre, [target.constrain.output] * 2, [stats] * 2)
    return free_memory() // (num_chains * num_bytes(held))
