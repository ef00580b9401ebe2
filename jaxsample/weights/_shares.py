"""Weights as shares of n slots, in two integer words, so that their running sums are exact.

A running sum in float32 stalls, is not monotone, and gives slots to weights of zero.
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.struct import Struct
from jaxsample._core.trees import take
from jaxsample._core.xla.running_sum import running_sum
from jaxsample.random._shared import scale_words, words
from jaxsample.weights._normalize import shifted

MOST_SLOTS = 2**30


class Shares(Struct):
    """The numbers `whole + fraction / 2**32`."""

    whole: Array
    fraction: Array

    @classmethod
    def of(cls, log_weights: Float[Array, " n"], slots: int) -> tuple["Shares", Bool[Array, ""]]:
        """Shares that add up to `slots`, and whether the weights were valid."""
        xp = namespace_of(log_weights)
        weights = xp.exp(shifted(log_weights))
        total = weights.sum()
        is_valid = total >= 1
        sizes = xp.where(is_valid, weights * (slots / total), 0)
        whole = xp.floor(sizes)
        rough = cls(whole.astype(np.int32), ((sizes - whole) * 2.0**32).astype(np.uint32))
        # Rounding leaves the total up to 1e-7 out, which is a whole slot in ten million.
        return rough._moved(sizes * (rough._shortfall(slots) / slots)), is_valid

    def running_sum(self) -> "Shares":
        fraction = running_sum(self.fraction)
        carried = (fraction < self.fraction).astype(np.int32)
        return Shares(running_sum(self.whole + carried), fraction)

    def less(self, other: "Shares", dtype: np.dtype) -> Float[Array, "..."]:
        whole = self.whole - other.whole - (self.fraction < other.fraction)
        return whole.astype(dtype) + (self.fraction - other.fraction).astype(dtype) * 2.0**-32

    def count_up_to(self, points: "Shares") -> Int[Array, "..."]:
        """For running sums: how many are at most each point, which is the index that it hits."""
        if isinstance(self.whole, np.ndarray):
            ends, at = (x.whole.astype(np.int64) << 32 | x.fraction for x in (self, points))
            return np.searchsorted(ends, at, side="right").astype(np.int32)
        size = len(self.whole)

        def bisect(turn: Array, count: Array) -> Array:
            further = count + ((1 << size.bit_length() - 1) >> turn).astype(np.int32)
            place = jnp.minimum(further, size) - 1
            whole, fraction = (take(word, place) for word in (self.whole, self.fraction))
            is_past = (whole < points.whole) | (
                (whole == points.whole) & (fraction <= points.fraction)
            )
            return jnp.where(is_past & (further <= size), further, count)

        return lax.fori_loop(0, size.bit_length(), bisect, jnp.zeros_like(points.whole))

    def draw(self, key: Array, shape: tuple[int, ...], slots: ArrayLike) -> Int[Array, "..."]:
        """Independent indices in proportion to the shares, which add up to `slots`."""
        ends = self.running_sum()
        whole, fraction = scale_words(*words(key, shape), jnp.asarray(slots, np.uint32))
        return jnp.minimum(ends.count_up_to(Shares(whole.astype(np.int32), fraction)), self.last)

    @property
    def last(self) -> Int[Array, ""]:
        """The last index with a share, which takes whatever rounding has left over."""
        has_share = (self.whole > 0) | (self.fraction > 0)
        return jnp.max(lax.iota(np.int32, len(has_share)), where=has_share, initial=0)

    def _shortfall(self, slots: int) -> Array:
        # The upper digits add up exactly in a word that wraps, as the shortfall is small.
        upper = (self.whole.astype(np.uint32) << 16) | (self.fraction >> 16)
        missing = np.uint32((slots << 16) % 2**32) - upper.sum(dtype=np.uint32)
        lower = (self.fraction & 0xFFFF).astype(np.float32).sum()
        return missing.view(np.int32).astype(np.float32) * 2.0**-16 - lower * 2.0**-32

    def _moved(self, changes: Float[Array, " n"]) -> Self:
        xp = namespace_of(changes)
        halves = xp.round(changes)
        small = xp.round(xp.clip((changes - halves) * 2.0**32, -(2.0**31), 2.0**31 - 128))
        fraction = self.fraction + small.astype(np.int32).view(np.uint32)
        carried = (fraction < self.fraction).astype(np.int32) - (small < 0)
        return self.replace(whole=self.whole + halves.astype(np.int32) + carried, fraction=fraction)
