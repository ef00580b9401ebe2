"""How long a run is when the user does not say, and how long it may be."""

import math

import jax
import numpy as np

from jaxsample._core.platform import free_memory
from jaxsample._core.problems import any_occurred
from jaxsample.diagnostics._screen import SCREENED_DRAWS
from jaxsample.mcmc._run import Run
from jaxsample.mcmc._verdict import Verdict
from jaxsample.targets import Target

TARGET_ESS = 10_000
MOST_DOUBLINGS = 6
MOST_STEPS = 2**31 - 2**8
# A traced run cannot look at its draws, so it takes this many times the first lengths.
TRACED_FACTOR = 4
_FEWEST_DRAWS = 32
_WARMUP_GROWTH, _MOST_WARMUP_RETRIES = 4, 2
# A doubling helps if it raises the ESS, or lowers the excess of R-hat, by this factor.
_LEAST_GAIN = 1.2


def first_num_draws(num_chains: int) -> int:
    return max(math.ceil(SCREENED_DRAWS / num_chains), _FEWEST_DRAWS)


def most_draws(target: Target, num_chains: int) -> int:
    """How many draws per chain fit in memory: stored, then published, then joined or judged."""
    stats = np.zeros(3, target.log_density.output.dtype)
    leaves = jax.tree.leaves((target.centre, [target.constrain.output] * 2, [stats] * 3))
    return free_memory() // (num_chains * sum(leaf.size * leaf.dtype.itemsize for leaf in leaves))


def run_until_enough(run: Run, num_warmup: int, num_draws: int, retry_warmup: bool, room: int) -> str:
    """Lengthen the run toward `TARGET_ESS`, within `room` draws; return why it ended."""
    verdict = run.begin(num_warmup, num_draws)
    for _ in range(_MOST_WARMUP_RETRIES if retry_warmup else 0):
        if not any_occurred(verdict.mixing):
            break
        verdict = run.begin(_WARMUP_GROWTH * run.num_warmup, num_draws)

    previous = None
    for doublings in range(MOST_DOUBLINGS + 1):
        ess = float(verdict.ess_bulk)
        if ess >= TARGET_ESS and not any_occurred(verdict.mixing):
            return f"The run reached its aim, a bulk ESS of {TARGET_ESS:,}."
        if any_occurred(verdict.lasting):
            reason = "a longer run would not cure what is reported"
        elif previous is not None and not _helped(previous, verdict):
            reason = "doubling it did not help"
        elif doublings == MOST_DOUBLINGS:
            reason = f"it had been doubled {MOST_DOUBLINGS} times, the most; num_draws sets no limit"
        elif 2 * run.num_draws > room:
            reason = "twice the draws would not fit in memory; raise thin"
        else:
            previous, verdict = verdict, run.double()
            continue
        break
    return f"The run stopped at a bulk ESS of about {ess:,.0f}, because {reason}."


def _helped(before: Verdict, after: Verdict) -> bool:
    if not any_occurred(after.mixing):
        return True
    more_ess = float(after.ess_bulk) > _LEAST_GAIN * float(before.ess_bulk)
    return more_ess or _LEAST_GAIN * (float(after.rhat) - 1) < float(before.rhat) - 1
