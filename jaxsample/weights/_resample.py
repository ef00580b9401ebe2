"""Resampling (Douc, Cappé and Moulines, 2005)."""

import math
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int

from jaxsample import random
from jaxsample._core.arguments import as_choice, as_count, as_key
from jaxsample._core.report.problems import RowChecked
from jaxsample._core.xla.running_sum import running_sum
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random._shared import encrypt
from jaxsample.weights._normalize import as_log_weights
from jaxsample.weights._shares import MOST_SLOTS, Shares

Method = Literal["systematic", "stratified", "multinomial", "residual"]


class Resampling(RowChecked):
    """`indices` name each new particle's ancestor, and are -1 in a row that is not `ok`."""

    MESSAGES: ClassVar = {
        1: "All weights are zero. The particles have missed the target; widen their proposal.",
        2: "A log weight is NaN or +inf. Check the density that it came from.",
    }
    _COLUMNS: ClassVar = ("indices",)
    indices: Array


def resample(
    key: Array,
    log_weights: ArrayLike,
    method: Method = "systematic",
    num_samples: int | None = None,
) -> Resampling:
    """Draw ancestors, each with an expected count in proportion to its weight.

    A weight of zero is never chosen. Indices are in order, except for "multinomial".

    >>> resample(jax.random.key(0), jnp.log(jnp.array([0.5, 0.0, 0.25, 0.25]))).indices
    Array([0, 0, 2, 3], dtype=int32)

    Args:
        method: "systematic" gives each weight its expected count rounded up or down, "stratified"
            draws once in each slot, "residual" draws only for the fractions of the counts, and
            "multinomial" draws independently.
        num_samples: by default, the number of weights.
    """
    log_weights = as_log_weights("log_weights", log_weights)
    size = log_weights.shape[-1] if num_samples is None else num_samples
    size = as_count("num_samples", size, maximum=MOST_SLOTS)
    return _resample(as_key(key), log_weights, as_choice("method", method, _METHODS), size)


@tuned_jit(static_argnums=(2, 3))
def _resample(key: Array, log_weights: Array, method: str, size: int) -> Resampling:
    def one_row(key: Array, log_weights: Array) -> Resampling:
        shares, is_valid = Shares.of(log_weights, size)
        indices = jnp.where(is_valid, _METHODS[method](key, shares, size), -1)
        fault = lax.cond(is_valid, lambda: 0, lambda: 2 - (log_weights == -np.inf).all())
        return Resampling(is_valid, fault.astype(np.int8), indices)

    batch, log_weights = log_weights.shape[:-1], lax.stop_gradient(log_weights)
    if not batch:
        return one_row(key, log_weights)
    rows = log_weights.reshape(-1, log_weights.shape[-1])
    result = jax.vmap(one_row)(random.split(key, math.prod(batch)), rows)
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result)


def _systematic(key: Array, shares: Shares, size: int) -> Array:
    ends = shares.running_sum()
    offset, _ = encrypt(key, jnp.zeros((), np.uint32))
    return _repeat(ends.whole + (offset < ends.fraction), size)


def _stratified(key: Array, shares: Shares, size: int) -> Array:
    ends = shares.running_sum()
    # Each end needs only the point of the slot that it falls in.
    offsets, _ = encrypt(key, ends.whole.astype(np.uint32))
    return _repeat(ends.whole + (offsets < ends.fraction), size)


def _multinomial(key: Array, shares: Shares, size: int) -> Array:
    return shares.draw(key, (size,), size)


def _residual(key: Array, shares: Shares, size: int) -> Array:
    remaining = jnp.maximum(size - shares.whole.sum(dtype=np.int32), 0)
    drawn = shares.replace(whole=jnp.zeros_like(shares.whole)).draw(key, (size,), remaining)
    counts = shares.whole.at[drawn].add((jnp.arange(size) < remaining).astype(np.int32))
    return _repeat(running_sum(counts), size)


def _repeat(ends: Int[Array, " n"], size: int) -> Int[Array, " size"]:
    """The owner of each slot, where index i owns the slots from `ends[i - 1]` up to `ends[i]`."""
    # The last owner takes any slot that rounding has left over.
    ends = jnp.where(ends == ends[-1], size, jnp.minimum(ends, size))
    passed = jnp.zeros(size + 1, np.int32)
    passed = passed.at[ends].add(1, mode="promise_in_bounds", wrap_negative_indices=False)
    return running_sum(passed[:size])


_METHODS = {
    "systematic": _systematic,
    "stratified": _stratified,
    "multinomial": _multinomial,
    "residual": _residual,
}
