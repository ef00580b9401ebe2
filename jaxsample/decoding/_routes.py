"""Sending each row down the cheapest path that is exact for its own logits and settings."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxsample._core.batches import map_batches
from jaxsample._core.parallel.sharding import varying
from jaxsample._core.report.problems import fault_if, first_fault
from jaxsample._core.struct import Struct
from jaxsample._core.trees import tree_where
from jaxsample._core.xla.jitted import broadcasting
from jaxsample.decoding import _rejection, _search
from jaxsample.decoding._batches import (
    batch_for_many_passes,
    batch_for_one_pass,
    where_needed,
)
from jaxsample.decoding._blocks import Blocks
from jaxsample.decoding._faults import Fault
from jaxsample.decoding._filters import Cutoff, Filters
from jaxsample.decoding._shortlist import LARGEST_K, NARROW, always_fits, shortlist

# A shortlist, and one more key for a row, need about as much memory as rows of these widths.
_SHORTLIST_WIDTH = 4096
_KEY_WIDTH = 1024


class Selection(Struct):
    """For each row: its token, the last that top-k and top-p keep, its best logit, any fault."""

    tokens: Array
    cutoff: Cutoff
    best: Array
    fault: Array


def select(
    keys: Array | None,
    logits: Float[Array, "rows width"],
    filters: Filters,
    fault: Int[Array, " rows"],
    finds_cutoff: bool,
) -> Selection:
    """Tokens mean something only with `keys`, and the cutoff only with `finds_cutoff`.

    A row that already has a `fault` is skipped. No argument may carry a gradient.
    """

    @jax.custom_batching.custom_vmap
    def select_rows(*arguments: PyTree) -> Selection:
        return route(*arguments)

    def route(*arguments: PyTree) -> Selection:
        function = functools.partial(_route, finds_cutoff=finds_cutoff)
        if logits.shape[1] >= _SHORTLIST_WIDTH:
            return function(*arguments)
        return map_batches(function, arguments, batch_for_one_pass(_SHORTLIST_WIDTH))

    select_rows.def_vmap(functools.partial(_as_more_rows, select_rows, route))
    return select_rows(*varying((keys, logits, filters, fault)))


@broadcasting
def _as_more_rows(
    select_rows: Callable, route: Callable, size: int, is_mapped: Any, *arguments: PyTree
) -> tuple[Selection, PyTree]:
    """Under a plain `vmap` every `cond` would take both branches, and every row every path."""
    if size and not any(jax.tree.leaves(is_mapped[1:])):
        # Only the keys differ, so the work on the logits is shared.
        keys, *shared = arguments
        batch = batch_for_one_pass(_KEY_WIDTH * max(keys.shape[1], 1))
        each = map_batches(jax.vmap(lambda keys: route(keys, *shared)), (keys,), batch)
        selection = jax.tree.map(lambda leaf: leaf[0], each).replace(tokens=each.tokens)
        return selection, jax.tree.map(lambda _: False, selection).replace(tokens=True)

    def merge(leaf: Array, mapped: bool) -> Array:
        leaf = leaf if mapped else jnp.broadcast_to(leaf, (size, *leaf.shape))
        return leaf.reshape(size * leaf.shape[1], *leaf.shape[2:])

    num_rows = arguments[1].shape[-2]
    selection = select_rows(*jax.tree.map(merge, arguments, tuple(is_mapped)))
    selection = jax.tree.map(lambda leaf: leaf.reshape(size, num_rows), selection)
    return selection, jax.tree.map(lambda _: True, selection)


def _route(
    keys: Array | None, logits: Array, filters: Filters, fault: Array, finds_cutoff: bool
) -> Selection:
    num_rows, width = logits.shape
    rows = jax.vmap(Blocks.of)(logits)
    fault = first_fault(fault, filters.fault, jax.vmap(lambda row: row.fault)(rows))
    tokens, nowhere = jnp.full_like(fault, -1, np.int32), jnp.zeros_like(fault, bool)
    pending = fault == 0

    is_certain = rows.best == np.inf
    is_greedy = pending & (filters.is_greedy | is_certain)
    tokens, is_sole = where_needed(
        is_greedy, Blocks.best_token, (rows,), (tokens, nowhere), num_rows
    )
    fault = first_fault(fault, fault_if(is_certain & ~is_sole, Fault.INFINITIES))
    cutoff = tree_where(is_greedy, Cutoff(rows.best, tokens), Cutoff.keeping_all(rows.best))
    pending &= ~is_greedy

    has_top_k = (filters.top_k > 0) & (filters.top_k < width)
    is_short = has_top_k & (filters.top_k <= LARGEST_K) | (width <= NARROW)
    needed, unlisted = pending & is_short, ((tokens, cutoff), nowhere)
    listed, fits = where_needed(needed, _from_shortlist, (keys, rows, filters), unlisted, num_rows)
    tokens, cutoff = tree_where(fits, listed, (tokens, cutoff))
    # Where constant settings rule a path out, XLA drops it, and a GPU's wait for its condition.
    pending &= ~(is_short if always_fits(width) else fits)

    if width > NARROW:
        batch, needed = batch_for_many_passes(width), pending & has_top_k
        cutoff = where_needed(needed, _search.top_k_cutoff, (rows, filters, needed), cutoff, batch)
        if keys is not None:
            tokens = _by_rejection(pending, keys, rows, filters, cutoff, tokens)
        if finds_cutoff:
            needed = pending & (filters.top_p < 1)
            arguments = (rows, filters, cutoff, needed)
            cutoff = where_needed(needed, _search.top_p_cutoff, arguments, cutoff, batch)
    tokens = jnp.where(fault == 0, tokens, -1)
    return Selection(tokens, cutoff, rows.best, fault)


def _from_shortlist(
    key: Array | None, row: Blocks, filters: Filters
) -> tuple[tuple[Array, Cutoff], Array]:
    best = shortlist(row, filters.top_k)
    weights, cutoff = best.kept(filters)
    return (best.tokens[0] if key is None else best.draw(key, weights), cutoff), best.fits


def _by_rejection(
    needed: Bool[Array, " rows"],
    keys: Array,
    rows: Blocks,
    filters: Filters,
    top_k: Cutoff,
    tokens: Int[Array, " rows"],
) -> Int[Array, " rows"]:
    width = rows.logits.shape[1]
    settled = _rejection.Candidate(tokens, rows.best, jnp.ones_like(needed))
    candidate, nucleus = where_needed(
        needed,
        _rejection.first_candidate,
        (keys, rows, filters, top_k),
        (settled, rows.best),
        batch_for_one_pass(width),
    )

    # Mapped over keys, a `cond` on the candidates would copy the logits once for each key.
    @jax.custom_batching.sequential_vmap
    def settle(is_open: Array, candidate: _rejection.Candidate, *rest: PyTree) -> Array:
        arguments, batch = (candidate, *rest), batch_for_many_passes(width)
        return where_needed(is_open, _rejection.settle, arguments, candidate, batch).token

    is_open = ~candidate.is_kept & ((filters.top_p < 1) | (filters.min_p > 0))
    return settle(is_open, candidate, nucleus, keys, rows, filters)
