"""Log probabilities under the filters. They are differentiable; the kept set is held fixed."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsample._core.batches import map_batches
from jaxsample._core.struct import Struct
from jaxsample._core.trees import tree_where
from jaxsample._core.xla.jitted import broadcasting
from jaxsample.decoding._batches import batch_for_one_pass
from jaxsample.decoding._blocks import Blocks
from jaxsample.decoding._filters import Cutoff, Filters


class Distributions(Struct):
    """One distribution over tokens for each row."""

    logits: Array
    filters: Filters
    cutoff: Cutoff
    best: Array

    @classmethod
    def unfiltered(cls, logits: Float[Array, "rows width"]) -> Self:
        best = jax.vmap(Blocks.of)(lax.stop_gradient(logits)).best
        only_infinite = Cutoff(best, jnp.full(best.shape, logits.shape[1], np.int32))
        cutoff = tree_where(best == np.inf, only_infinite, Cutoff.keeping_all(best))
        return cls(logits, Filters.keeping_all(best), cutoff, best)

    def log_weights(self, tokens: Int[Array, "rows n"] | None = None) -> Float[Array, "rows n"]:
        """Log probabilities of some tokens, or of all, before they are normalised."""
        if tokens is None:
            logits, tokens = self.logits, lax.broadcasted_iota(np.int32, self.logits.shape, 1)
        else:
            logits = jnp.take_along_axis(self.logits, tokens, 1, mode="clip")
        filters, cutoff, best = jax.tree.map(
            lambda leaf: leaf[:, None], (self.filters, self.cutoff, self.best)
        )
        logits = logits.astype(best.dtype)
        is_kept = cutoff.keeps(logits, tokens) & (tokens >= 0)
        # Infinities stay out of the arithmetic, or its gradient would be NaN.
        is_finite = is_kept & jnp.isfinite(logits) & jnp.isfinite(best)
        log_weights = filters.log_weights(jnp.where(is_finite, logits - best, 0), 0.0)
        return jnp.where(is_kept & (log_weights >= filters.log_min_p), log_weights, -np.inf)

    def drawn_log_weights(self, tokens: Int[Array, " rows"]) -> Float[Array, "rows 1"]:
        """With no cutoff, since within rounding of it a draw could have gone the other way."""
        return self.replace(cutoff=Cutoff.keeping_all(self.best)).log_weights(tokens[:, None])

    def top_tokens(self, n: int) -> Int[Array, "rows n"]:
        return jax.vmap(lambda row: Blocks.of(row).top(n))(lax.stop_gradient(self.logits))


@jax.custom_jvp
def log_totals(rows: Distributions) -> Float[Array, "rows 1"]:
    """What to subtract from `log_weights`."""
    return map_batches(_log_totals, (rows,), batch_for_one_pass(rows.logits.shape[1]))


@log_totals.defjvp
@broadcasting
def _log_totals_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Differentiating `map_batches` would pass over all the rows once for each batch.
    return jax.jvp(_log_totals, primals, tangents)


def _log_totals(rows: Distributions) -> Array:
    # The best token weighs 1, so only a failed row has less.
    total = jnp.exp(rows.log_weights()).sum(1, keepdims=True)
    return jnp.log(jnp.where(total > 0, total, 1))
