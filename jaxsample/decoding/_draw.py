"""One decoding step on a flat batch, from the model's logits to tokens and log probabilities."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxsample._core.arguments import Shape, as_count
from jaxsample._core.report.problems import first_fault
from jaxsample._core.struct import Struct, static
from jaxsample.decoding._adjustments import Adjustments
from jaxsample.decoding._distribution import Distributions, log_totals
from jaxsample.decoding._filters import Filters
from jaxsample.decoding._results import Draw
from jaxsample.decoding._routes import Selection, select

LogProbs = Literal["raw", "filtered"] | None


class Settings(Struct):
    filters: Filters
    adjustments: Adjustments
    log_probs: LogProbs = static(default=None)
    top_n: int = static(default=0)

    @property
    def has_rows(self) -> "Settings":
        """Once flattened: for each leaf, whether it has an entry for each row."""
        flags, own = jax.tree.map(lambda _: True, self), self.adjustments
        bias, allowed = jax.tree.map(lambda leaf: leaf.ndim > 1, (own.bias, own.allowed))
        return flags.replace(adjustments=flags.adjustments.replace(bias=bias, allowed=allowed))

    def flattened(self, batch: Shape, dtype: np.dtype) -> "Settings":
        return self.replace(
            filters=self.filters.flattened(batch, dtype),
            adjustments=self.adjustments.flattened(batch, dtype),
        )


def as_report(log_probs: Any, top_n: Any, width: int) -> tuple[LogProbs, int]:
    """Check which log probabilities are asked for."""
    if log_probs not in (None, "raw", "filtered"):
        raise ValueError(f"log_probs must be 'raw', 'filtered' or None; got {log_probs!r}.")
    top_n = as_count("top_n", top_n, minimum=0)
    if top_n > width:
        raise ValueError(f"top_n must be at most the number of tokens, {width}; got {top_n}.")
    return log_probs or ("raw" if top_n else None), top_n


def draw(
    keys: Array, logits: Float[Array, "rows width"], settings: Settings, fault: ArrayLike = 0
) -> Draw:
    """Rows that already have a `fault` are skipped."""
    selection, filtered = _select(keys, logits, settings, fault, settings.log_probs == "filtered")
    ok, tokens = selection.fault == 0, selection.tokens
    if settings.log_probs is None:
        return Draw(ok, selection.fault, tokens)

    rows = Distributions.unfiltered(logits) if settings.log_probs == "raw" else filtered
    totals = jnp.where(ok[:, None], log_totals(rows), np.nan)
    log_probs = (rows.drawn_log_weights(tokens) - totals)[:, 0]
    if not settings.top_n:
        return Draw(ok, selection.fault, tokens, log_probs)
    top_tokens = rows.top_tokens(settings.top_n)
    top_log_probs = rows.log_weights(top_tokens) - totals
    top_tokens = jnp.where(top_log_probs > -np.inf, top_tokens, -1)
    return Draw(ok, selection.fault, tokens, log_probs, top_tokens, top_log_probs)


def filtered_log_probs(
    logits: Float[Array, "rows width"], settings: Settings
) -> Float[Array, "rows width"]:
    selection, rows = _select(None, logits, settings, 0, finds_cutoff=True)
    return jnp.where(selection.fault[:, None] == 0, rows.log_weights() - log_totals(rows), np.nan)


def _select(
    keys: Array | None, logits: Array, settings: Settings, fault: ArrayLike, finds_cutoff: bool
) -> tuple[Selection, Distributions]:
    num_rows, width = logits.shape
    fault = first_fault(jnp.full(num_rows, fault, np.int8), settings.adjustments.fault(width))
    logits = settings.adjustments.apply(logits)
    selection = select(keys, *lax.stop_gradient((logits, settings.filters)), fault, finds_cutoff)
    return selection, Distributions(logits, settings.filters, selection.cutoff, selection.best)
