"""How long a run is when the user does not say, and how long it may be."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxsample._core.arguments import as_count
from jaxsample._core.memory import free_host_memory, require_room
from jaxsample._core.numerics.float64 import reason_for_float64
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import any_occurred
from jaxsample._core.trees import num_bytes
from jaxsample.diagnostics._shared import SCREENED_DRAWS
from jaxsample.mcmc._checks.verdict import Verdict
from jaxsample.mcmc._driver.draw_buffer import Sizes
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.run import Driver, Outcome, RunPlan, RunState

_TARGET_ESS = 10_000
# Where the verdict sees few draws, their ESS need only reach this share of their number.
_REACHABLE_SHARE = 0.625
_MOST_DOUBLINGS = 6
MOST_STEPS = 2**31 - 2**8
_FEWEST_DRAWS = 32
# A run that cannot react to its draws takes this many times the first lengths.
FIXED_FACTOR = 4
_WARMUP_GROWTH, _MOST_WARMUP_RETRIES = 4, 2
# A doubling helps if it raises the ESS, or lowers the excess of R-hat, by this factor.
_LEAST_GAIN = 1.2
# The fewest copies of the positions that any kernel needs.
_WORKING_COPIES = 8


class Lengths(NamedTuple):
    """The first plan, and the most draws to which it may grow; None if it is fixed."""

    plan: RunPlan
    most_draws: int | None


def plan_lengths(
    job: Job, num_warmup: int | None, num_draws: int | None, thin: int, has_checkpoint: bool
) -> Lengths:
    """Fill in the lengths that were not given, and refuse a run that cannot be held."""
    num_chains = job.num_chains
    may_grow = is_eager() and num_draws is None
    factor = 1 if may_grow else FIXED_FACTOR
    retries = _MOST_WARMUP_RETRIES if may_grow and num_warmup is None else 0
    room = _draws_that_fit(job, has_checkpoint)
    if num_warmup is None:
        num_warmup = factor * job.usual_warmup
    if num_draws is None:
        # A kernel that needs a long warm-up also mixes slowly.
        for_mixing = min(job.usual_warmup // (2 * thin), room // (2 * FIXED_FACTOR))
        num_draws = factor * max(math.ceil(SCREENED_DRAWS / num_chains), _FEWEST_DRAWS, for_mixing)
    num_warmup = as_count("num_warmup", num_warmup, minimum=0)
    num_draws = as_count("num_draws", num_draws)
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
    return Lengths(RunPlan(num_warmup, num_draws, retries), most_draws)


def run_for(
    driver: Driver,
    lengths: Lengths,
    state: RunState | None = None,
    is_in_vain: Callable[[Outcome], bool] = lambda _: False,
) -> tuple[Outcome, str | None]:
    """Carry the run out. If it chose its own length, also say why it ended."""
    (plan, most_draws), job = lengths, driver.job
    # The draws that the verdict can see bound the ESS that it can find.
    num_screened = math.inf if job.keeps_all else Sizes.of(job).snapshots * job.num_chains
    wanted = int(min(_TARGET_ESS, _REACHABLE_SHARE * num_screened))
    while True:
        outcome = driver.carry_out(plan, state)
        state, verdict = outcome.state, outcome.verdict
        if most_draws is None or is_in_vain(outcome):
            return outcome, None
        if reason_for_float64(verdict.numerical):
            return outcome, "The run stopped early, as a longer one would round in the same way."
        is_unmixed = any_occurred(verdict.mixing)
        is_badly_tuned = is_unmixed or any_occurred([verdict.divergence])
        if plan.warmup_retries and is_badly_tuned and not any_occurred(verdict.numerical):
            plan = RunPlan(
                _WARMUP_GROWTH * plan.num_warmup, plan.num_draws, plan.warmup_retries - 1
            )
            continue
        ess = float(verdict.ess_bulk)
        if not (ess < wanted or is_unmixed):
            return outcome, f"The run stopped on reaching a bulk ESS of {wanted:,}."
        if reason := _reason_to_stop(plan, verdict, most_draws):
            return outcome, f"The run stopped at a bulk ESS of about {ess:,.0f}, as {reason}."
        figures = (ess, float(verdict.rhat)) if is_unmixed else None
        plan = RunPlan(plan.num_warmup, 2 * plan.num_draws, 0, plan.doublings + 1, figures)


def _reason_to_stop(plan: RunPlan, verdict: Verdict, most_draws: int) -> str | None:
    if any_occurred((*verdict.numerical, verdict.divergence)):
        return "a longer run would not cure what is reported"
    if plan.previous is not None and any_occurred(verdict.mixing):
        ess, rhat = plan.previous
        more_ess = float(verdict.ess_bulk) > _LEAST_GAIN * ess
        less_rhat = _LEAST_GAIN * (float(verdict.rhat) - 1) < rhat - 1
        if not (more_ess or less_rhat):
            return "doubling it did not help"
    if plan.doublings >= _MOST_DOUBLINGS:
        return f"it had been doubled {_MOST_DOUBLINGS} times; give num_draws to go further"
    if 2 * plan.num_draws > most_draws:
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
