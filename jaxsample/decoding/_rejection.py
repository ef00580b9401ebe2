"""Drawing from the nucleus without finding where it ends.

A candidate is in the nucleus if the mass ranked above it falls short of p. If it is not, neither
is any token below it, so the sums that tested it are the ones to draw the next candidate from.
Each round removes a token at the least, and succeeds with probability p or more.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsample import random
from jaxsample._core.struct import Struct
from jaxsample.decoding._blocks import Blocks, block_sums, layout
from jaxsample.decoding._filters import Cutoff, Filters
from jaxsample.decoding._race import race

_BLOCKS_PER_RUN = 64


class Candidate(Struct):
    """A token, its logit, and whether it is known to be kept."""

    token: Array
    logit: Array
    is_kept: Array


def first_candidate(
    key: Array, row: Blocks, filters: Filters, top_k: Cutoff
) -> tuple[Candidate, Float[Array, ""]]:
    """A draw from the top k, and the mass that the nucleus has to reach."""
    # Top-p measures its mass before min-p acts, so beside it min-p waits for the second round.
    least = jnp.where(filters.top_p < 1, -np.inf, filters.log_min_p)
    masses = block_sums(filters.weights(*row.read_all(), row.best, top_k, least))
    nucleus = filters.nucleus_mass(masses.sum())
    return _propose(random.fold_in(key, 0), row, filters, top_k, least, masses, nucleus), nucleus


def settle(
    candidate: Candidate, nucleus: Float[Array, ""], key: Array, row: Blocks, filters: Filters
) -> Candidate:
    """Test the candidate against the whole row, and replace it until one is kept."""

    def attempt(state: tuple[Array, Candidate]) -> tuple[Array, Candidate]:
        turn, candidate = state
        above, least = Cutoff(candidate.logit, candidate.token - 1), filters.log_min_p
        masses = block_sums(filters.weights(*row.read_all(), row.best, above, least))
        mass = masses.sum()
        is_kept = (mass == 0) | (_passes_min_p(row, filters, candidate.logit) & (mass < nucleus))
        return turn + 1, lax.cond(
            is_kept,
            lambda: candidate.replace(is_kept=is_kept),
            lambda: _propose(
                random.fold_in(key, turn), row, filters, above, least, masses, nucleus
            ),
        )

    def is_open(state: tuple[Array, Candidate]) -> Array:
        return ~state[1].is_kept & (state[0] <= len(row.logits))

    return lax.while_loop(is_open, attempt, (jnp.ones_like(candidate.token), candidate))[1]


def _propose(
    key: Array,
    row: Blocks,
    filters: Filters,
    cutoff: Cutoff,
    least: Float[Array, ""],
    masses: Float[Array, " blocks"],
    nucleus: Float[Array, ""],
) -> Candidate:
    """Draw a run of blocks, a block and a token in turn, which takes little noise."""
    runs = masses.reshape(-1, _BLOCKS_PER_RUN)
    clocks = random.exponential(
        key, len(runs) + _BLOCKS_PER_RUN + layout(len(row.logits)).size, runs.dtype
    )
    run_clocks, block_clocks, token_clocks = jnp.split(
        clocks, [len(runs), len(runs) + _BLOCKS_PER_RUN]
    )
    run = race(runs.sum(1), run_clocks)
    (logits,), (tokens,) = row.read((run * _BLOCKS_PER_RUN + race(runs[run], block_clocks))[None])
    weights = filters.weights(logits, tokens, row.best, cutoff, least)
    winner = race(weights, token_clocks)
    # Only blocks that reach the candidate hold tokens above it. That bound decides most draws.
    most_above = jnp.sum(masses, where=row.maxima >= logits[winner]) - weights[winner]
    is_kept = (most_above < nucleus) & _passes_min_p(row, filters, logits[winner])
    return Candidate(tokens[winner], logits[winner], is_kept)


def _passes_min_p(row: Blocks, filters: Filters, logit: Float[Array, ""]) -> Bool[Array, ""]:
    return filters.log_weights(logit, row.best) >= filters.log_min_p
