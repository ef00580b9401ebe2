"""Rejection sampling (von Neumann, 1951)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_count, as_key, as_real, is_concrete, is_finite, require
from jaxsample._core.batches import batch_size
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.numerics.float64 import float64_note, turns_to_float64
from jaxsample._core.numerics.rounding import coarse_density
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import Checked, any_occurred, blank_if, invalid, is_invalid
from jaxsample._core.struct import static
from jaxsample._core.xla.precompile import precompile
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.direct._proposals import (
    Pair,
    as_target_and_proposal,
    log_ratio,
    rough_target,
    support_problems,
)
from jaxsample.direct._rejection_loop import MOST_ATTEMPTS, RejectionTask, Tally, advance, begin
from jaxsample.direct._rounded_draws import Watched, num_watched, rounding_problems

_MOST_SAMPLES = 2**30
_MOST_BLOCKS = 2**28
_SMALLEST_BLOCK = 4096
_PROBES = 256


class Rejection(Checked):
    """Exact draws, if the bound holds; every proposal was tested against it.

    Attributes:
        samples: leaves lead with the sample axis.
        log_normalizer: the log of the target's integral, from the acceptance rate.
        log_bound: the bound that was used.
        bound_is_estimated: whether it was searched for. A search can miss a peak of the ratio
            that no proposal comes near.
        largest_log_ratio: the largest among the proposals.
        num_restarts: how often a proposal exceeded an estimated bound.
        float64_reason: why the call turned to float64, or None. Its arrays are then NumPy's.
    """

    samples: PyTree
    acceptance_rate: Array
    log_normalizer: Array
    log_normalizer_stderr: Array
    log_bound: Array
    largest_log_ratio: Array
    num_restarts: Array
    bound_is_estimated: bool = static()
    float64_reason: str | None = static(default=None)

    def _facts(self) -> str:
        origin = "estimated" if self.bound_is_estimated else "given"
        return (
            f"acceptance rate {self.acceptance_rate:.4g}; log normalizer "
            f"{self.log_normalizer:.5g} +- {self.log_normalizer_stderr:.2g}\n"
            f"log bound {self.log_bound:.5g}, {origin}; largest log ratio "
            f"{self.largest_log_ratio:.5g}"
        ) + float64_note(self.float64_reason)


@turns_to_float64
def rejection(
    key: Array,
    log_target: Any,
    proposal: Any,
    num_samples: int,
    log_bound: ArrayLike | None = None,
    *,
    max_proposals: int | None = None,
) -> Rejection:
    """Exactly `num_samples` independent draws from an unnormalised target.

    Args:
        log_target: a log density of one point, or a distribution. NaN counts as zero density.
        proposal: a normalised distribution, with tails at least as heavy as the target's.
        log_bound: at least `log_target - proposal.log_prob`, everywhere. By default it is found
            from a pilot run and a search, plus 5%. If a proposal then exceeds it, the search and
            the sampling start again on fresh noise, twice at most.
        max_proposals: by default 1,000 for each sample, or 10**8 if that is more.
    """
    count = as_count("num_samples", num_samples, maximum=_MOST_SAMPLES)
    most = max(1000 * count, 10**8) if max_proposals is None else max_proposals
    most = as_count("max_proposals", most, minimum=count)
    if log_bound is not None:
        log_bound = as_real("log_bound", log_bound)
        require(not log_bound.ndim and is_finite(log_bound), "log_bound must be one finite number.")
    pair = as_target_and_proposal("log_target", log_target, proposal)
    size = batch_size(pair.log_target, pair.proposal.sample, pair.proposal.log_prob)
    size = min(size, max(_SMALLEST_BLOCK, 1 << (2 * count).bit_length()))
    most_blocks = min(math.ceil(most / size), _MOST_BLOCKS)
    task = RejectionTask(as_key(key), pair, log_bound, np.int32(most_blocks), count, size)
    if is_eager():
        precompile(lambda: _conclude(task, advance(task, begin(task), 0, 0)[1]), task)
    else:
        task = lax.stop_gradient(task)

    with ChunkedLoop(progress=False) as loop:
        # Each attempt, and the pilot, may use the whole allowance.
        turns = (MOST_ATTEMPTS + 1) * most_blocks
        samples, tally = loop.run("", lambda *state: advance(task, *state), begin(task), turns)
    result, watched = _conclude(task, tally)
    result = result.replace(checks=(*rounding_problems(watched), *result.checks))
    if not is_concrete(result.checks):
        samples = blank_if(is_invalid(result.checks), samples)
    return result.replace(samples=samples)


@tuned_jit()
def _conclude(task: RejectionTask, tally: Tally) -> tuple[Rejection, Watched]:
    bound, is_estimated = tally.bound, task.given_bound is None
    proposed = tally.num_blocks.astype(bound.log_value.dtype) * task.block_size
    rate = tally.num_accepted / proposed
    is_endless = bound.is_endless | (tally.largest == np.inf)
    advice = (
        "It was estimated, and raised twice: the ratio may have no bound. Use a wider proposal."
        if is_estimated
        else "Raise log_bound, or leave it out to have it found."
    )
    fatal = (
        invalid(
            is_endless,
            "The ratio of target to proposal keeps growing, so no bound exists. Use a proposal "
            "whose tails, and poles, are at least as heavy as the target's.",
        ),
        invalid(
            tally.is_exceeded & ~is_endless,
            "The bound is too low: log_bound is {bound:.5g}, but a proposal had the log ratio "
            f"{{largest:.5g}} (a ratio of {{ratio:.5g}}). {advice}",
            bound=bound.log_value,
            largest=tally.largest,
            ratio=jnp.exp(tally.largest),
        ),
        invalid(
            (tally.num_accepted < task.num_samples) & ~tally.is_exceeded & ~is_endless,
            "Only {accepted} of {proposed:.3g} proposals were accepted, too few to finish within "
            "max_proposals. The log bound is {bound:.5g} and the largest log ratio seen "
            "{largest:.5g}. Move the proposal closer to the target, or raise max_proposals.",
            accepted=tally.num_accepted,
            proposed=proposed,
            bound=bound.log_value,
            largest=tally.largest,
        ),
    )
    figures = rate, jnp.log(rate) + bound.log_value, jnp.sqrt((1 - rate) / tally.num_accepted)
    rate, log_normalizer, stderr = blank_if(any_occurred(fatal), figures)
    support_key, draw_key = random.split(random.split(task.key)[1])
    draws = task.pair.draw(draw_key, num_watched(task.num_samples, task.block_size))
    doubts = (
        *support_problems(support_key, task.pair, _PROBES),
        coarse_density(tally.log_target),
        rough_target(task.pair, draws),
    )
    # The chance of acceptance is the term whose mean the rate estimates.
    watched = Watched(
        jax.tree.map(lambda leaf: leaf[None], draws),
        jnp.ones(1),
        task.pair.proposal.sample,
        Partial(_chances, task.pair, bound.log_value),
        (rate / jnp.sqrt(tally.num_accepted))[None],
    )
    result = Rejection(
        (*fatal, *doubts),
        None,
        rate,
        log_normalizer,
        stderr,
        bound.log_value,
        tally.largest,
        jnp.maximum(tally.attempts - 1, 0),
        is_estimated,
    )
    return result, watched


def _chances(pair: Pair, log_bound: Array, points: PyTree) -> Array:
    return jnp.exp(log_ratio(*pair.log_densities(points)) - log_bound)[None]
