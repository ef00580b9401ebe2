"""Temperature, top-k, top-p and min-p, and the order of tokens that they refer to.

Tokens rank by logit, and among equals by lower index. Each filter keeps a prefix of that order,
so the kept set is described by its last token.
"""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import Shape
from jaxsample._core.platform import may_keep_arrays
from jaxsample._core.report.problems import fault_if
from jaxsample._core.struct import Struct
from jaxsample.decoding._arguments import Rule, as_row_setting, to_int32, to_rows
from jaxsample.decoding._faults import Fault

_PROBABILITY = Rule(lambda p: (p >= 0) & (p <= 1), "from 0 to 1")
_RULES = {
    "temperature": Rule(lambda t: (t >= 0) & (t < np.inf), "finite and at least 0 (0 is greedy)"),
    "top_k": Rule(lambda k: k >= 0, "at least 0 (0 keeps every token)", is_integer=True),
    "top_p": _PROBABILITY,
    "min_p": _PROBABILITY,
}
# In units of rounding. With it, 0.5 + 0.3 reaches p = 0.8 however the sum is ordered.
_SLACK = 4


class Filters(Struct):
    """The settings of one row, or of many along leading axes."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array

    @classmethod
    def keeping_all(cls, like: Array) -> Self:
        one, zero = jnp.ones_like(like), jnp.zeros_like(like)
        return cls(one, zero.astype(np.int32), one, zero)

    def flattened(self, batch: Shape, dtype: np.dtype) -> "Filters":
        return Filters(
            to_rows(self.temperature, batch).astype(dtype),
            to_rows(to_int32(self.top_k), batch),
            to_rows(self.top_p, batch).astype(dtype),
            to_rows(self.min_p, batch).astype(dtype),
        )

    @property
    def fault(self) -> Array:
        holds = jnp.stack([rule.holds(getattr(self, name)) for name, rule in _RULES.items()])
        return fault_if(~holds.all(0), Fault.FILTERS)

    @property
    def is_greedy(self) -> Array:
        return (self.temperature < self._tiny) | (self.top_k == 1) | (self.top_p == 0)

    @property
    def log_min_p(self) -> Array:
        """The least log weight that min-p keeps."""
        return jnp.log(self.min_p) * (1 + self._slack)

    def nucleus_mass(self, total: Array) -> Array:
        """Top-p keeps a token if the mass ranked above it is less than this."""
        return jnp.where(self.top_p < 1, self.top_p * (1 - self._slack) * total, np.inf)

    def log_weights(self, logits: Array, best: ArrayLike) -> Array:
        """Tempered logits, shifted so that the best is 0."""
        # A greedy row keeps one token at any temperature. The cap keeps 1 / T above zero.
        temperature = jnp.where(self.is_greedy, 1, self.temperature)
        return (logits - best) * (1 / jnp.minimum(temperature, 0.5 / self._tiny))

    def weights(
        self, logits: Array, tokens: Array, best: Array, cutoff: "Cutoff", least: Array
    ) -> Array:
        """Weights of the tokens up to `cutoff` whose log weight is at least `least`; else 0."""
        log_weights = self.log_weights(logits, best)
        is_kept = cutoff.keeps(logits, tokens) & (log_weights >= least)
        return jnp.where(is_kept, jnp.exp(log_weights), 0)

    @property
    def _tiny(self) -> float:
        return float(np.finfo(self.temperature.dtype).tiny)

    @property
    def _slack(self) -> float:
        return _SLACK * float(np.finfo(self.temperature.dtype).eps)


def as_filters(batch: Shape, dtype: np.dtype, *values: Any) -> Filters:
    """Check temperature, top-k, top-p and min-p, in that order."""
    if not (all(type(value) in (int, float) for value in values) and may_keep_arrays()):
        return _checked(batch, dtype, *values)
    # Users free a device's memory by deleting all its arrays.
    kept = _on_device(batch, dtype, *values)
    if not any(leaf.is_deleted() for leaf in vars(kept).values()):
        return kept
    _on_device.cache_clear()
    return _on_device(batch, dtype, *values)


def _checked(batch: Shape, dtype: np.dtype, *values: Any) -> Filters:
    pairs = zip(_RULES.items(), values, strict=True)
    return Filters(
        *(as_row_setting(name, value, rule, batch, dtype) for (name, rule), value in pairs)
    )


@functools.lru_cache(16, typed=True)
def _on_device(batch: Shape, dtype: np.dtype, *values: float) -> Filters:
    """Sending four arrays to a GPU takes several times as long as drawing the tokens."""
    return jax.device_put(_checked(batch, dtype, *values))


class Cutoff(Struct):
    """A place in the order: after the token `index`, whose logit is `value`."""

    value: Array
    index: Array

    @classmethod
    def keeping_all(cls, like: Array) -> Self:
        """Every token but those at -inf."""
        return cls(jnp.full_like(like, -np.inf), jnp.full_like(like, -1, np.int32))

    def keeps(self, logits: Array, indices: ArrayLike) -> Array:
        return (logits > self.value) | ((logits == self.value) & (indices <= self.index))
