"""How long a run is when the user does not say, and how long it may be."""

import math
from typing import NamedTuple

from jaxsample._core.arguments import as_count
from jaxsample._core.memory import free_host_memory, require_room
from jaxsample._core.numerics.float64 import reason_for_float64
from jaxsample._core.platform import is_eager, on_cpu
from jaxsample._core.report.problems import any_occurred
from jaxsample._core.trees import num_bytes
from jaxsample.diagnostics._shared import SCREENED_DRAWS
from jaxsample.mcmc._checks.agreement import MIN_ESS
from jaxsample.mcmc._checks.verdict import Verdict
from jaxsample.mcmc._driver.draw_buffer import Sizes
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.run import Outcome, RunPlan, RunState
from jaxsample.mcmc._driver.warmup_course import MOST_WARMUP_RETRIES, WARMUP_GROWTH
from jaxsample.mcmc._tuning.hmc import HMCTuning

# The default aim, and what a run settles for where that would pass the budget.
_USUAL_ESS, _LEAST_ESS = 10_000, 1000
# In numbers computed after warm-up: about ten seconds, on a CPU or on each accelerator.
_CPU_BUDGET, _ACCELERATOR_BUDGET = 1e11, 1e13
# The first draws over all chains of a costly target.
_FIRST_COSTLY_DRAWS = 4096
# Where the verdict sees few draws, their ESS need only reach this share of their number.
_REACHABLE_SHARE = 0.625
_MOST_DOUBLINGS = 6
MOST_STEPS = 2**31 - 2**8
_FEWEST_DRAWS = 32
# A run that cannot react to its draws takes this many times the first lengths.
FIXED_FACTOR = 4
# Below this, a longer warm-up is likelier to help than more draws.
_POOR_ESS_PER_DRAW = MIN_ESS / SCREENED_DRAWS
# A run of a given length is stored in at most this many equal parts.
_MOST_SHARES = 8
# A doubling helps if it raises the ESS, or lowers the excess of R-hat, by this factor.
_LEAST_GAIN = 1.2
# The fewest copies of the positions that any kernel needs.
_WORKING_COPIES = 8


class Lengths(NamedTuple):
    """The first plan, and where the run may go from there.

    Attributes:
        most_draws: to which it may grow from `num_draws`; None if it has to end there.
        ess: the user's aim, if they gave one.
        is_warmup_given: whether the user gave its length.
    """

    plan: RunPlan
    num_draws: int
    most_draws: int | None
    ess: int | None
    is_warmup_given: bool


def plan_lengths(
    job: Job,
    num_warmup: int | None,
    num_draws: int | None,
    ess: int | None,
    thin: int,
    has_checkpoint: bool,
) -> Lengths:
    """Fill in the lengths that were not given, and refuse a run that cannot be held."""
    if ess is not None and num_draws is not None:
        raise ValueError("Give ess or num_draws, not both: each says when the run ends.")
    num_chains, room = job.num_chains, _draws_that_fit(job, has_checkpoint)
    may_grow, factor = is_eager() and num_draws is None, 1 if is_eager() else FIXED_FACTOR
    retries, is_warmup_given = 0, num_warmup is not None
    if num_warmup is None:
        num_warmup = factor * job.usual_warmup
        retries = MOST_WARMUP_RETRIES if may_grow else int(is_eager())
    # A kernel that needs a long warm-up also mixes slowly.
    for_mixing = min(job.usual_warmup // (2 * thin), room // (2 * FIXED_FACTOR))
    first_draws = max(math.ceil(_first_total(job, ess) / num_chains), _FEWEST_DRAWS, for_mixing)
    num_warmup = as_count("num_warmup", num_warmup, minimum=0)
    num_draws = as_count("num_draws", factor * first_draws if num_draws is None else num_draws)
    if num_draws > room and job.store != "moments":
        raise ValueError(
            f"{num_chains:,} chains x {num_draws:,} draws do not fit in memory, which has room for "
            f"{room:,} per chain. Lower num_draws and raise thin, which takes the same steps but "
            "stores only what it keeps; lower num_chains; or store less with keep= or store=."
        )
    if max(num_warmup, num_draws * thin) > MOST_STEPS:
        raise ValueError(f"num_warmup and num_draws * thin may not exceed {MOST_STEPS:,}.")
    require_room(
        f"{num_chains:,} chains",
        _WORKING_COPIES * num_chains * num_bytes(job.target.centre),
        "Lower num_chains, or split them over more devices with mesh=.",
        job.devices.free_memory,
    )
    most_draws = min(room, MOST_STEPS // thin) if may_grow else None
    trial = num_draws
    # Warm-up is judged by the first draws, which have to be a whole part of them all.
    while retries and trial % 2 == 0 and trial // 2 >= max(first_draws, num_draws / _MOST_SHARES):
        trial //= 2
    return Lengths(RunPlan(num_warmup, trial, retries), num_draws, most_draws, ess, is_warmup_given)


def _first_total(job: Job, ess: int | None) -> float:
    """The first draws over all chains."""
    usual = _FIRST_COSTLY_DRAWS if job.is_costly and is_eager() else SCREENED_DRAWS
    if ess is None:
        return usual
    return min(ess / _REACHABLE_SHARE, usual) if is_eager() else ess / _REACHABLE_SHARE


def next_plan(job: Job, lengths: Lengths, outcome: Outcome) -> RunPlan | str | None:
    """Or, for a run that chooses its own length, why there is none."""
    plan, may_grow = outcome.state.plan, lengths.most_draws is not None
    total = plan.num_draws * job.num_chains
    if plan.warmup_retries and _is_badly_tuned(outcome.verdict, total, may_grow):
        first_draws = lengths.num_draws if may_grow else plan.num_draws
        return RunPlan(WARMUP_GROWTH * plan.num_warmup, first_draws, plan.warmup_retries - 1)
    if may_grow:
        return _grown(job, lengths, outcome)
    is_whole = plan.num_draws == lengths.num_draws
    return None if is_whole else RunPlan(plan.num_warmup, lengths.num_draws)


def _is_badly_tuned(verdict: Verdict, total_draws: int, may_grow: bool) -> bool:
    """Few draws may fail however well they mix, and then only need more of their kind."""
    faults = [verdict.divergence]
    if total_draws >= SCREENED_DRAWS or not may_grow:
        faults += verdict.mixing
    if float(verdict.least_ess) < _POOR_ESS_PER_DRAW * total_draws:
        faults += [*verdict.mixing, verdict.low_ess]
    return any_occurred(faults) and not any_occurred(verdict.numerical)


def _grown(job: Job, lengths: Lengths, outcome: Outcome) -> RunPlan | str:
    """The next plan of a run that chooses its own length, or why there is none."""
    plan, verdict = outcome.state.plan, outcome.verdict
    if reason_for_float64(verdict.numerical):
        return "The run stopped early, as a longer one would round in the same way."
    # The draws that the verdict can see bound the ESS that it can find.
    num_screened = math.inf if job.keeps_all else Sizes.of(job).snapshots * job.num_chains
    reachable = int(min(_USUAL_ESS, _REACHABLE_SHARE * num_screened))
    wanted, seen = lengths.ess or reachable, float(verdict.ess_bulk)
    is_unmixed = any_occurred([*verdict.mixing, verdict.low_ess])
    projected = 0 if is_unmixed else max(seen, plan.ess_per_draw * plan.num_draws)
    ess = projected if projected and seen >= reachable else seen
    if not (ess < wanted or is_unmixed):
        return f"The run stopped on reaching a bulk ESS of {wanted:,}."

    # Draws that have mixed show how many doublings they need.
    needed = 1 if is_unmixed else math.ceil(math.log2(max(wanted / projected, 2)))
    affordable = _doublings_in_budget(job, outcome.state) if lengths.ess is None else math.inf
    if needed > affordable and not is_unmixed:
        if ess >= _LEAST_ESS and affordable < 1:
            return (
                f"The run settled for a bulk ESS of about {ess:,.0f}, as its steps are costly. "
                "Give ess= to go further."
            )
        needed = max(int(affordable), math.ceil(math.log2(_LEAST_ESS / ess)))
    assert lengths.most_draws is not None
    fitting = (lengths.most_draws // plan.num_draws).bit_length() - 1
    allowed = _MOST_DOUBLINGS + (wanted // _USUAL_ESS).bit_length() * bool(lengths.ess)
    if reason := _reason_to_stop(plan, verdict, allowed, fitting):
        return f"The run stopped at a bulk ESS of about {ess:,.0f}, as {reason}."
    count = min(needed, fitting, allowed - plan.doublings)
    return RunPlan(
        plan.num_warmup,
        plan.num_draws << count,
        # A chain may find a narrow region only late. With an `ess`, draws may be stored by then.
        warmup_retries=plan.warmup_retries if lengths.ess is None else 0,
        doublings=plan.doublings + count,
        previous=(ess, float(verdict.rhat)) if is_unmixed else None,
        ess_per_draw=projected / plan.num_draws if seen >= _LEAST_ESS else 0.0,
    )


def _doublings_in_budget(job: Job, state: RunState) -> float:
    """By counted work, as the clock would give one key other draws on a busier day."""
    tuning = state.chains.tuning
    gradients = float(tuning.num_leapfrog_steps) if isinstance(tuning, HMCTuning) else 1
    work = job.num_chains * state.draw_steps * gradients * job.work_per_gradient
    return math.log2((_CPU_BUDGET if on_cpu() else _ACCELERATOR_BUDGET * job.devices.count) / work)


def _reason_to_stop(plan: RunPlan, verdict: Verdict, allowed: int, fitting: int) -> str | None:
    """`allowed` doublings are the most in all, and `fitting` more would fit in memory."""
    if any_occurred((*verdict.numerical, verdict.divergence)):
        return "a longer run would not cure what is reported"
    if plan.previous is not None and any_occurred([*verdict.mixing, verdict.low_ess]):
        ess, rhat = plan.previous
        more_ess = float(verdict.ess_bulk) > _LEAST_GAIN * ess
        less_rhat = _LEAST_GAIN * (float(verdict.rhat) - 1) < rhat - 1
        if not (more_ess or less_rhat):
            return "doubling it did not help"
    if plan.doublings >= allowed:
        return f"it had been doubled {allowed} times; give num_draws to go further"
    if fitting < 1:
        return "twice the draws would not fit in memory; raise thin to go further"
    return None


def _draws_that_fit(job: Job, has_checkpoint: bool) -> int:
    """Per chain. Joining, growing or moving the draws copies them once."""
    if job.store == "moments":
        return MOST_STEPS
    row = job.num_chains * 2 * job.bytes_per_draw
    if not (job.is_streamed or has_checkpoint):
        # Each is first held as a position.
        return job.devices.free_memory() // (row + job.num_chains * num_bytes(job.target.centre))
    room = job.devices.min_over_processes(free_host_memory())
    return (room if job.store == "host" else min(room, job.devices.free_memory())) // row
