"""`generate`: checking its arguments and driving its loop."""

from collections.abc import Callable, Sequence, Set
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.arguments import Shape, as_count, working_dtype
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample._core.trees import shapes_as_text
from jaxsample.decoding._adjustments import AdjustmentOptions, as_adjustments
from jaxsample.decoding._arguments import (
    MOST_TOKENS,
    as_array,
    as_logits,
    as_row_keys,
    as_token_ids,
    require_logits,
    require_rows,
    to_int32,
)
from jaxsample.decoding._draw import LogProbs, Settings, as_report
from jaxsample.decoding._filters import as_filters
from jaxsample.decoding._results import Generation
from jaxsample.decoding._sequences import Request, advance, begin, finish


def generate(
    key: Array,
    step: Callable[[PyTree, Array], tuple[Array, PyTree]],
    cache: PyTree,
    prompts: ArrayLike | Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    prompt_mask: ArrayLike | None = None,
    logits: ArrayLike | None = None,
    end_tokens: ArrayLike | Sequence[int] | Set[int] | None = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    log_probs: LogProbs = "raw",
    progress: bool | None = None,
    **adjustments: Unpack[AdjustmentOptions],
) -> Generation:
    """Continue each prompt until an end token, a fault, or `max_new_tokens`.

    Settings are those of `sample`. A row's token t is what `sample` draws with the key
    `fold_in(row_key, t)`, whatever the other rows do. The loop ends when all rows have stopped.

    Args:
        key: one key, or one per row.
        step: `step(cache, token) -> (logits, cache)` for one token of one row; it is vmapped.
        cache: a pytree whose leaves lead with the rows' axes. It is not modified.
        prompts: (..., length) padded with -1 on either side, or lists of unequal length.
        prompt_mask: false or 0 at the padding, for prompts that are padded with a real id.
        logits: (..., V). Give the next token's logits if the cache has read the prompts already.
        end_tokens: one id, several, or (..., n) for each row, padded with -1. Each is a single
            token that ends a row, not a part of a sequence.
        progress: True or False; by default a bar appears after two seconds.
        adjustments: as for `sample`. Penalties count the prompts and the new tokens; pass
            `prompt_tokens` or `output_tokens` only for earlier ones that should count too.
    """
    length = as_count("max_new_tokens", max_new_tokens)
    ids = _as_padded(prompts, prompt_mask)
    batch = ids.shape[:-1]
    cache = jax.tree.map(jnp.asarray, cache)
    traced = _trace_step(step, cache, batch)
    output = traced.output[0]
    (width,), dtype = output.shape, working_dtype(output.dtype)

    first_logits = None if logits is None else as_logits("logits", logits)
    if first_logits is None:
        _require_prompts(ids)
    elif first_logits.shape != (*batch, width):
        raise ValueError(f"logits must have shape {(*batch, width)}; got {first_logits.shape}.")
    ends = as_token_ids("end_tokens", _as_list(end_tokens), width)
    require_rows("end_tokens", ends.shape[:-1], batch)
    settings = Settings(
        as_filters(batch, dtype, temperature, top_k, top_p, min_p),
        as_adjustments(adjustments, (*batch, width), dtype, keeps_history=True),
        *as_report(log_probs, 0, width),
    )
    request = Request(as_row_keys(key, batch), as_token_ids("prompts", ids, width), ends, settings)

    request, rows = begin(request, cache, first_logits, output, length)
    num_turns = length + (ids.shape[-1] if logits is None else 0)
    with ChunkedLoop(progress) as loop:
        loop.plan(num_turns)
        rows = loop.run(
            "Generating", lambda *state: advance(traced, request, *state), rows, num_turns
        )
    return finish(rows, batch)


def _as_padded(prompts: Any, mask: Any) -> Any:
    """The prompts as one array, with -1 for padding."""
    ids = as_token_ids("prompts", prompts, MOST_TOKENS)
    if mask is None:
        return ids
    mask = as_array("prompt_mask", mask)
    if mask.shape != ids.shape:
        raise ValueError(
            f"prompt_mask must have the prompts' shape, {ids.shape}; got {mask.shape}."
        )
    if mask.dtype.kind not in "biu":
        raise TypeError(f"prompt_mask must be boolean, or 1 and 0 as integers; got {mask.dtype}.")
    if isinstance(ids, np.ndarray) and isinstance(mask, np.ndarray):
        return np.where(mask, ids, -1)
    return jnp.where(mask, to_int32(ids), -1)


def _as_list(ids: Any) -> Any:
    if ids is None or isinstance(ids, Set):
        return sorted(ids or ())
    return ids if isinstance(ids, Sequence) or np.ndim(ids) else [ids]


def _require_prompts(ids: Any) -> None:
    if not ids.shape[-1] or (isinstance(ids, np.ndarray) and (ids < 0).all(-1).any()):
        raise ValueError(
            "A prompt is empty. Begin it with the model's start token, or, if the cache has read "
            "the prompts, pass the next token's logits."
        )


def _trace_step(step: Callable[..., Any], cache: PyTree, batch: Shape) -> TracedFunction:
    def one_row(path: Any, leaf: Array) -> jax.ShapeDtypeStruct:
        if leaf.shape[: len(batch)] != batch:
            raise ValueError(
                f"Every leaf of cache must lead with the prompts' rows, {batch}; "
                f"cache{jax.tree_util.keystr(path)} has shape {leaf.shape}. From one row's cache, "
                "make the batch with jax.vmap(lambda _: cache)(prompts)."
            )
        return jax.ShapeDtypeStruct(leaf.shape[len(batch) :], leaf.dtype)

    before = jax.tree.map_with_path(one_row, cache)
    traced = trace_function(
        "step", step, before, jax.ShapeDtypeStruct((), np.int32), is_network=True
    )
    output = traced.output
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if not is_pair or len(getattr(output[0], "shape", ())) != 1:
        raise TypeError(
            "step must return (logits, cache) for one token of one row, with logits of shape "
            f"(V,); it returned {shapes_as_text(output)}."
        )
    require_logits("step's logits", output[0])
    if jax.tree.flatten(shapes_as_text(output[1])) != jax.tree.flatten(shapes_as_text(before)):
        raise TypeError(
            "step must return a cache of the structure, shapes and dtypes that it was given. It "
            f"turned {shapes_as_text(before)} into {shapes_as_text(output[1])}."
        )
    return traced
