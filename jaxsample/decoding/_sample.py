"""`sample` and `filter_logits`."""

from typing import Unpack

from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import working_dtype
from jaxsample._core.parallel.sharding import Axes, over_rows, row_axes, sharded_like_rows
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.decoding._adjustments import AdjustmentOptions, as_adjustments
from jaxsample.decoding._arguments import as_logits, as_row_keys, from_rows, split_into_rows
from jaxsample.decoding._draw import LogProbs, Settings, as_report, draw, filtered_log_probs
from jaxsample.decoding._filters import as_filters
from jaxsample.decoding._results import Draw


def sample(
    key: Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    log_probs: LogProbs = None,
    top_n: int = 0,
    **adjustments: Unpack[AdjustmentOptions],
) -> Draw:
    """Draw one token from each row of `logits`, shaped (..., V).

    The order is: bias and mask, penalties, temperature, top-k, top-p on the renormalised rest,
    min-p. Ties go to the lower index, and the best token always survives. Each setting is one
    value or one per row, and new values compile nothing.

    A row with a NaN, no possible token, or a bad setting on the device gets the token -1 and
    `ok` false. Nothing is read back from the device to check it.

    >>> sample(jax.random.key(0), jnp.array([[1.0, 3.0, 2.0]]), temperature=0).tokens
    Array([1], dtype=int32)

    Args:
        key: one key, or one per row; then a row's token does not depend on the other rows.
        temperature: divides the logits; 0 is greedy.
        top_k: keep exactly this many tokens; 0 keeps all.
        top_p: keep the fewest best tokens whose mass reaches this (Holtzman et al., 2020).
        min_p: keep tokens at least this many times as likely as the best.
        log_probs: also return log probabilities: "raw" under `logits` as they are given, or
            "filtered" under the distribution that was drawn from. Both are differentiable.
        top_n: also return this many likeliest tokens; "raw" unless `log_probs` says otherwise.
        adjustments: `bias`, `allowed`, and the penalties with the tokens that they count.
    """
    scores = as_logits("logits", logits)
    batch, dtype = scores.shape[:-1], working_dtype(scores.dtype)
    settings = Settings(
        as_filters(batch, dtype, temperature, top_k, top_p, min_p),
        as_adjustments(adjustments, scores.shape, dtype),
        *as_report(log_probs, top_n, scores.shape[-1]),
    )
    return _sample(as_row_keys(key, batch), scores, settings, row_axes(scores))


def filter_logits(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    **adjustments: Unpack[AdjustmentOptions],
) -> Array:
    """The log probabilities that `sample` draws from with the same settings.

    They are normalised, in float32 or wider, with -inf for each token that is removed. A row for
    which `sample` would give -1 is all NaN. The gradient holds the kept set fixed.

    >>> jnp.exp(filter_logits(jnp.zeros(4), top_p=0.5))
    Array([0.5, 0.5, 0. , 0. ], dtype=float32)
    """
    scores = as_logits("logits", logits)
    batch, dtype = scores.shape[:-1], working_dtype(scores.dtype)
    filters = as_filters(batch, dtype, temperature, top_k, top_p, min_p)
    settings = Settings(filters, as_adjustments(adjustments, scores.shape, dtype))
    return _filter(scores, settings, row_axes(scores))


@tuned_jit(static_argnums=3)
def _sample(key: Array, logits: Array, settings: Settings, axes: Axes) -> Draw:
    batch = logits.shape[:-1]

    def run(key: Array, logits: Array, settings: Settings) -> Draw:
        rows = split_into_rows(key, batch), *_flattened(logits, settings)
        return from_rows(over_rows(draw, axes, rows, (True, True, rows[2].has_rows)), batch)

    return sharded_like_rows(run, (key, logits, settings), logits, len(batch))


@tuned_jit(static_argnums=2)
def _filter(logits: Array, settings: Settings, axes: Axes) -> Array:
    def run(logits: Array, settings: Settings) -> Array:
        rows = _flattened(logits, settings)
        filtered = over_rows(filtered_log_probs, axes, rows, (True, rows[1].has_rows))
        return filtered.reshape(logits.shape)

    return sharded_like_rows(run, (logits, settings), logits, logits.ndim)


def _flattened(logits: Array, settings: Settings) -> tuple[Array, Settings]:
    batch, dtype = logits.shape[:-1], working_dtype(logits.dtype)
    return logits.reshape(-1, logits.shape[-1]), settings.flattened(batch, dtype)
