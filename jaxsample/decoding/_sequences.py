"""The loop of `generate`.

All rows step together from the start of their prompts. A row with a short prompt begins to
generate while others still read theirs, so the model never sees padding.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxsample import random
from jaxsample._core.arguments import Shape, working_dtype
from jaxsample._core.report.problems import fault_if, first_fault
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import read_row, write_row
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.decoding._arguments import from_rows, split_into_rows, to_int32, to_rows
from jaxsample.decoding._draw import Settings, draw
from jaxsample.decoding._faults import Fault
from jaxsample.decoding._results import Generation


class Request(Struct):
    """What stays fixed during the loop."""

    keys: Array
    prompts: Array
    end_tokens: Array
    settings: Settings


class Model(Struct):
    """The cache of each row, and the logits that the model gave last."""

    cache: PyTree
    logits: Array


class Sequences(Struct):
    """`model` runs on past a row's end; `at_stop` holds it as it was then, for `is_saved` rows."""

    model: Model
    at_stop: Model
    is_saved: Array
    is_running: Array
    num_unread: Array
    tokens: Array
    log_probs: Array | None
    lengths: Array
    ended: Array
    fault: Array


@tuned_jit(static_argnums=(3, 4))
def begin(
    request: Request, cache: PyTree, logits: Array | None, output: jax.ShapeDtypeStruct, length: int
) -> tuple[Request, Sequences]:
    """Flatten the batch. `logits` are given if the cache has read the prompts."""
    batch, (width,), dtype = request.prompts.shape[:-1], output.shape, working_dtype(output.dtype)

    def as_rows(ids: Array) -> Array:
        return to_rows(to_int32(ids), batch, ids.shape[-1:])

    prompts = as_rows(request.prompts)
    prompts = jnp.take_along_axis(prompts, jnp.argsort(prompts < 0, axis=1, stable=True), 1)
    end_tokens, settings = as_rows(request.end_tokens), request.settings.flattened(batch, dtype)
    num_rows = len(prompts)
    num_unread = jnp.sum((prompts >= 0) & (logits is None), 1, np.int32)
    fault = first_fault(
        fault_if((prompts >= width).any(1) | (end_tokens >= width).any(1), Fault.TOKEN_ID),
        fault_if((num_unread == 0) & (logits is None), Fault.EMPTY_PROMPT),
    )
    logits = jnp.full(width, -np.inf, output.dtype) if logits is None else logits
    # Copies, because the loop overwrites them.
    model = Model(
        jax.tree.map(lambda leaf: leaf.reshape(num_rows, *leaf.shape[len(batch) :]).copy(), cache),
        to_rows(logits, batch, (width,))
        .astype(jnp.promote_types(output.dtype, logits.dtype))
        .copy(),
    )
    sequences = Sequences(
        model,
        at_stop=jax.tree.map(jnp.zeros_like, model),
        is_saved=jnp.zeros(num_rows, bool),
        is_running=fault == 0,
        num_unread=num_unread,
        tokens=jnp.full((num_rows, length), -1, np.int32),
        log_probs=jnp.zeros((num_rows, length), working_dtype(model.logits.dtype))
        if settings.log_probs
        else None,
        lengths=jnp.zeros(num_rows, np.int32),
        ended=jnp.zeros(num_rows, bool),
        fault=fault,
    )
    return Request(split_into_rows(request.keys, batch), prompts, end_tokens, settings), sequences


@tuned_jit(donate_argnums=2)
def advance(
    step: TracedFunction, request: Request, rows: Sequences, start: int, stop: int
) -> Sequences:
    """Take turns `start` to `stop`, or fewer if every row has stopped."""

    def take_turn(state: tuple[Array, Sequences]) -> tuple[Array, Sequences]:
        turn, rows = state
        is_reading = turn < rows.num_unread
        rows, tokens = _extend(request, rows, rows.is_running & ~is_reading)
        is_fed = (rows.is_running & is_reading) | (tokens >= 0)
        if request.prompts.shape[1]:
            tokens = jnp.where(is_reading, request.prompts.at[:, turn].get(mode="clip"), tokens)
        at_stop = _copy_rows(~is_fed & ~rows.is_saved, rows.model, rows.at_stop)
        logits, cache = jax.vmap(step)(rows.model.cache, jnp.where(is_fed, tokens, 0))
        model = Model(cache, logits.astype(rows.model.logits.dtype))
        return turn + 1, rows.replace(model=model, at_stop=at_stop, is_saved=~is_fed)

    def has_work(state: tuple[Array, Sequences]) -> Array:
        return (state[0] < stop) & state[1].is_running.any()

    return lax.while_loop(has_work, take_turn, (jnp.int32(start), rows))[1]


def finish(rows: Sequences, batch: Shape) -> Generation:
    return _finish(rows.model, rows.replace(model=None), batch)


@tuned_jit(static_argnums=2, donate_argnums=0)
def _finish(model: Model, rows: Sequences, batch: Shape) -> Generation:
    model = _copy_rows(rows.is_saved, rows.at_stop, model)
    text = rows.tokens, rows.lengths, rows.ended, rows.log_probs
    return from_rows(
        Generation(rows.fault == 0, rows.fault, *text, model.cache, model.logits), batch
    )


def _extend(
    request: Request, rows: Sequences, is_due: Bool[Array, " rows"]
) -> tuple[Sequences, Array]:
    """Draw and record a token for each row that is due one. The others get -1."""
    adjustments = request.settings.adjustments.counting(request.prompts, rows.tokens)
    # Keyed by the row's own length, so that its neighbours' prompts do not shift its noise.
    drawn = draw(
        jax.vmap(random.fold_in)(request.keys, rows.lengths),
        rows.model.logits,
        request.settings.replace(adjustments=adjustments),
        fault_if(~is_due, Fault.IDLE),
    )
    room = rows.tokens.shape[1]
    places = jnp.arange(len(is_due)), jnp.where(drawn.ok, rows.lengths, room)
    tokens, log_probs = jax.tree.map(
        lambda stored, new: stored.at[places].set(new, mode="drop"),
        (rows.tokens, rows.log_probs),
        (drawn.tokens, drawn.log_probs),
    )
    lengths = rows.lengths + drawn.ok
    ended = rows.ended | (drawn.ok & (drawn.tokens[:, None] == request.end_tokens).any(1))
    fault = jnp.where(is_due, drawn.fault, rows.fault)
    is_running = ~ended & (lengths < room) & (fault == 0)
    rows = rows.replace(tokens=tokens, log_probs=log_probs, lengths=lengths, ended=ended)
    return rows.replace(fault=fault, is_running=is_running), drawn.tokens


def _copy_rows(chosen: Bool[Array, " rows"], source: Model, target: Model) -> Model:
    """In place and row by row: a `where` would copy the whole cache at every token."""

    def copy_first(state: tuple[Array, Model]) -> tuple[Array, Model]:
        chosen, target = state
        row = jnp.argmax(chosen)
        target = jax.tree.map(lambda a, b: write_row(b, row, read_row(a, row)), source, target)
        return chosen.at[row].set(False), target

    if not len(chosen):
        return target
    return lax.while_loop(lambda state: state[0].any(), copy_first, (chosen, target))[1]
