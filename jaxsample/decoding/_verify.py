"""Verification for speculative decoding (Leviathan, Kalman and Matias, 2023)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsample import random
from jaxsample._core.parallel.sharding import sharded_like_rows
from jaxsample._core.report.problems import blank_if, fault_if, first_fault
from jaxsample._core.struct import Struct
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.decoding._arguments import (
    as_logits,
    as_row_keys,
    as_token_ids,
    from_rows,
    split_into_rows,
    to_int32,
    to_rows,
)
from jaxsample.decoding._blocks import Blocks
from jaxsample.decoding._distribution import Distributions, log_totals
from jaxsample.decoding._faults import Fault
from jaxsample.decoding._filters import Filters
from jaxsample.decoding._results import Verification
from jaxsample.decoding._routes import select

# Streams that no split of a usual size reaches, so that the drafts' own key is safe to pass.
_ACCEPT_STREAM, _CORRECT_STREAM = np.uint32(0xFFFF_FFFE), np.uint32(0xFFFF_FFFD)


def verify(
    key: Array, draft_tokens: ArrayLike, draft_logits: ArrayLike | None, target_logits: ArrayLike
) -> Verification:
    """Accept a run of drafts and add one token, so that all follow the target's distribution.

    A draft x is accepted with probability min(1, p(x) / q(x)). The first that is not is replaced
    by a draw from max(p - q, 0). For temperature or filters, pass what `filter_logits` returns.

    Args:
        key: one key, or one per row.
        draft_tokens: (..., n). A row's drafts end at its first -1.
        draft_logits: (..., n, V), the distributions q that the drafts were drawn from; None if
            they were chosen without chance, as by a greedy model or a look-up.
        target_logits: (..., n + 1, V), the target's p for each draft's place and the one after.
    """
    target = as_logits("target_logits", target_logits)
    tokens = as_token_ids("draft_tokens", draft_tokens, target.shape[-1])
    draft = None if draft_logits is None else as_logits("draft_logits", draft_logits)
    batch, n, width = tokens.shape[:-1], tokens.shape[-1], target.shape[-1]
    for name, logits, places in (("target_logits", target, n + 1), ("draft_logits", draft, n)):
        if logits is not None and logits.shape != (*batch, places, width):
            raise ValueError(
                f"For draft_tokens of shape {tokens.shape}, {name} must have shape "
                f"{(*batch, places, width)}; got {logits.shape}."
            )
    return _verify(as_row_keys(key, batch), tokens, draft if n else None, target)


class _Model(Struct):
    """One model's distributions at each place of each row, flattened, and their faults."""

    places: Distributions
    log_totals: Array
    fault: Array

    @classmethod
    def of(cls, logits: Float[Array, "*batch places width"]) -> "_Model":
        places = Distributions.unfiltered(logits.reshape(-1, logits.shape[-1]))
        totals = log_totals(places)
        fault = first_fault(
            jax.vmap(lambda row: Blocks.of(row).fault)(places.logits),
            fault_if((places.best == np.inf) & (totals[:, 0] > 0), Fault.INFINITIES),
        )
        return cls(places, totals, fault.reshape(-1, logits.shape[-2]))

    def log_probs(self, tokens: Int[Array, "rows places"]) -> Float[Array, "rows places"]:
        log_weights = self.places.log_weights(tokens.reshape(-1, 1))
        return (log_weights - self.log_totals).reshape(tokens.shape)

    def probs_at(self, place: Int[Array, " rows"]) -> Float[Array, "rows width"]:
        num_rows, num_places = self.fault.shape
        index = jnp.arange(num_rows) * num_places + jnp.minimum(place, num_places - 1)
        chosen, totals = jax.tree.map(lambda leaf: leaf[index], (self.places, self.log_totals))
        return jnp.exp(chosen.log_weights() - totals)


@tuned_jit()
def _verify(key: Array, drafts: Array, draft_logits: Array | None, target: Array) -> Verification:
    arguments = key, drafts, draft_logits, target
    return sharded_like_rows(_verify_rows, arguments, target, target.ndim - 2)


def _verify_rows(
    key: Array, drafts: Array, draft_logits: Array | None, target_logits: Array
) -> Verification:
    batch, n, width = drafts.shape[:-1], drafts.shape[-1], target_logits.shape[-1]
    keys = split_into_rows(key, batch)
    # The place after the last draft is one more that has no draft.
    drafts = _extended(to_rows(to_int32(drafts), batch, (n,)), -1)
    has_draft = drafts >= 0

    target = _Model.of(lax.stop_gradient(target_logits))
    log_p = target.log_probs(drafts)
    log_q, draft_fault = jnp.zeros_like(log_p), fault_if(drafts >= width, Fault.TOKEN_ID)
    if draft_logits is not None:
        draft = _Model.of(lax.stop_gradient(draft_logits))
        log_q = _extended(draft.log_probs(drafts[:, :n]), 0)
        draft_fault = first_fault(
            draft_fault,
            _extended(draft.fault, 0),
            fault_if(log_q == -np.inf, Fault.IMPOSSIBLE_DRAFT),
        )
    faults = first_fault(target.fault, jnp.where(has_draft, draft_fault, 0))

    # With E exponential, P(E > log q - log p) = min(1, p / q).
    slack = jax.vmap(lambda key: random.exponential(random.fold_in(key, _ACCEPT_STREAM), n + 1))(
        keys
    )
    stop = lax.argmin(has_draft & (faults == 0) & (slack > log_q - log_p), 1, np.int32)
    rows = jnp.arange(len(stop))

    p = target.probs_at(stop)
    q = (
        jnp.arange(width) == drafts[rows, stop, None]
        if draft_logits is None
        else draft.probs_at(stop)
    )
    excess = jnp.maximum(p - jnp.where(has_draft[rows, stop, None], q, 0).astype(p.dtype), 0)
    # Only rounding can reject a draft when p is nowhere above q.
    excess = jnp.where(excess.sum(1, keepdims=True) > 0, excess, p)
    keys = jax.vmap(random.fold_in, (0, None))(keys, _CORRECT_STREAM)
    last = select(keys, jnp.log(excess), Filters.keeping_all(p[:, 0]), faults[rows, stop], False)

    tokens = (
        jnp.where(jnp.arange(n + 1) < stop[:, None], drafts, -1).at[rows, stop].set(last.tokens)
    )
    ok = last.fault == 0
    result = Verification(ok, last.fault, blank_if(~ok[:, None], tokens), blank_if(~ok, stop))
    return from_rows(result, batch)


def _extended(values: Array, filler: int) -> Array:
    return jnp.pad(values, ((0, 0), (0, 1)), constant_values=filler)
