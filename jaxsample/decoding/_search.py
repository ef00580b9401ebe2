"""Where top-k or top-p ends, for any k and p, in about ten passes over a row."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsample._core.platform import on_cpu
from jaxsample.decoding._blocks import Blocks
from jaxsample.decoding._filters import Cutoff, Filters

# XLA's CPU loops vectorise a reduction down a few lines, but not along one or down many.
# An accelerator reduces along short runs.
_LINES = 8
_RUN = 128


class _Bracket(NamedTuple):
    """Two logits of the row, with the weight at or above `low` and the weight above `high`."""

    low: Array
    high: Array
    from_low: Array
    over_high: Array


def top_k_cutoff(row: Blocks, filters: Filters, active: Bool[Array, ""]) -> Cutoff:
    logits, _ = row.read_all()
    k = filters.top_k.astype(logits.dtype)
    return _shortest_prefix(logits, row.best, jnp.ones_like, lambda _: k, active)


def top_p_cutoff(row: Blocks, filters: Filters, top_k: Cutoff, active: Bool[Array, ""]) -> Cutoff:
    def weigh(logits: Array) -> Array:
        return jnp.exp(filters.log_weights(logits, row.best))

    logits, tokens = row.read_all()
    logits = jnp.where(top_k.keeps(logits, tokens), logits, -np.inf)
    end = _shortest_prefix(logits, row.best, weigh, filters.nucleus_mass, active)
    is_inside = top_k.keeps(end.value, end.index)
    return Cutoff(end.value, jnp.where(is_inside, end.index, top_k.index))


def _shortest_prefix(
    logits: Float[Array, " width"],
    best: Float[Array, ""],
    weigh: Callable[[Array], Array],
    goal_given: Callable[[Array], Array],
    active: Bool[Array, ""],
) -> Cutoff:
    """The fewest best tokens whose weight reaches the goal, which may depend on the total.

    A row that is not `active` only rides along under `vmap`, and must not prolong the loop.
    """
    lines = _fold(logits)
    total, lowest, _ = _probe(lines, weigh, jnp.asarray(np.finfo(lines.dtype).min))
    goal = jnp.minimum(goal_given(total), total)

    def log_odds(weight: Array) -> Array:
        margin = total / (2 * len(logits))
        return jnp.log((weight + margin) / (total - weight + margin))

    def narrow(bracket: _Bracket) -> _Bracket:
        low, high, from_low, over_high = bracket
        # The weight's log odds are nearly linear in the logit. The clip bounds the turns.
        share = (log_odds(from_low) - log_odds(goal)) / (log_odds(from_low) - log_odds(over_high))
        share = jnp.clip(jnp.nan_to_num(share, nan=0.5), 0.1, 0.9)
        trial = low * (1 - share) + high * share
        trial = jnp.where((trial > low) & (trial <= high), trial, high)
        weight, next_up, next_down = _probe(lines, weigh, trial)
        reaches = weight >= goal
        return _Bracket(
            jnp.where(reaches, next_up, low),
            jnp.where(reaches, high, next_down),
            jnp.where(reaches, weight, from_low),
            jnp.where(reaches, over_high, weight),
        )

    start = _Bracket(lowest, best, total, jnp.zeros_like(total))
    value, _, with_ties, above = lax.while_loop(lambda b: active & (b.low < b.high), narrow, start)
    last = lax.cond(
        with_ties - weigh(value) >= goal,
        lambda: _nth_tie(lines, value, jnp.ceil((goal - above) / weigh(value))),
        lambda: jnp.full_like(value, len(logits), np.int32),
    )
    return Cutoff(value, last)


def _fold(logits: Float[Array, " width"]) -> Float[Array, "lines columns"]:
    size = len(logits) + -len(logits) % _RUN
    # The barrier keeps XLA from making this a `pad`, which is ten times slower on a CPU.
    filler = lax.optimization_barrier(jnp.full(size, -np.inf, logits.dtype))
    folded = (_LINES, -1) if on_cpu() else (-1, _RUN)
    return lax.dynamic_update_slice(filler, logits, (0,)).reshape(folded)


def _probe(
    lines: Float[Array, "lines columns"], weigh: Callable[[Array], Array], trial: Array
) -> tuple[Array, Array, Array]:
    """The weight at or above `trial`, and the logits nearest to it on that side and below."""

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return a[0] + b[0], jnp.where(a[1] < b[1], a[1], b[1]), jnp.where(a[2] > b[2], a[2], b[2])

    over = lines >= trial
    zero, infinity = np.array([0, np.inf], lines.dtype)
    weight, next_up, next_down = lax.reduce(
        (
            jnp.where(over, weigh(lines), zero),
            jnp.where(over, lines, infinity),
            jnp.where(over, -infinity, lines),
        ),
        (zero, infinity, -infinity),
        combine,
        (0,) if on_cpu() else (1,),
    )
    return weight.sum(), next_up.min(), next_down.max()


def _nth_tie(lines: Array, value: Float[Array, ""], n: Float[Array, ""]) -> Int[Array, ""]:
    """The id of the nth token whose logit is `value`, counting from 1."""
    runs = lines.reshape(-1, _RUN)
    # Summed 32 at a time, the flags are never stored.
    counts = (runs.reshape(len(runs), -1, 32) == value).sum(2, np.int32).sum(1)
    ends = jnp.cumsum(counts)
    n = jnp.clip(n, 1, ends[-1])
    run = jnp.sum(ends < n, dtype=np.int32)
    before = ends[run] - counts[run] + jnp.cumsum(runs[run] == value, dtype=n.dtype)
    return run * _RUN + jnp.sum(before < n, dtype=np.int32)
