"""A row of logits seen through the maxima of its blocks, which say where the best tokens lie."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsample._core.arguments import working_dtype
from jaxsample._core.platform import on_cpu
from jaxsample._core.report.problems import fault_if, first_fault
from jaxsample._core.struct import Struct
from jaxsample._core.xla.fusion import top_k
from jaxsample.decoding._faults import Fault

GROUPS = 128
WORD = 32
# A GPU sorts this many values in one short kernel.
MOST_SORTED = 1024


class Layout(NamedTuple):
    """Blocks of `size` tokens, stacked in the shape `shelves`: (words, bits in a word, groups)."""

    size: int
    shelves: tuple[int, int, int]

    @property
    def num_blocks(self) -> int:
        return math.prod(self.shelves)


def layout(width: int) -> Layout:
    """On a CPU the bits of a word can flag a block's tokens. Elsewhere blocks are few, to sort."""
    if width <= GROUPS:
        return Layout(1, (1, 1, width))
    if on_cpu():
        size = WORD if width > 2**16 else min(16, 2 ** ((width // GROUPS).bit_length() - 1))
    else:
        size = 2 ** ((width - 1) // MOST_SORTED).bit_length()
    depth = math.ceil(width / (size * GROUPS))
    words = math.ceil(depth / WORD)
    return Layout(size, (words, math.ceil(depth / words), GROUPS))


def block_sums(values: Float[Array, " width"]) -> Float[Array, " blocks"]:
    return _reduce_blocks(values, 0.0, lax.add)


def _reduce_blocks(values: Array, identity: float, operation: Callable) -> Array:
    size, _ = blocks = layout(len(values))
    start = np.array(identity, values.dtype)
    if on_cpu():
        # A window reads the row in place, but only if it has no padding to add.
        whole = lax.reduce_window(values, identity, operation, (size,), (size,), "VALID")
    else:
        stacked = values[: len(values) // size * size].reshape(-1, size)
        whole = lax.reduce(stacked, start, operation, (1,))
    # Sliced as integers, or XLA would first convert all of a bfloat16 row to float32.
    tail = values.view(f"uint{8 * values.itemsize}")[len(whole) * size :].view(values.dtype)
    rest = lax.reduce(tail, start, operation, (0,))
    empty = jnp.full(blocks.num_blocks - len(whole), identity, values.dtype)
    return jnp.concatenate([whole, jnp.where(np.arange(len(empty)) == 0, rest, empty)])


class Blocks(Struct):
    """One row. `logits` keep their dtype; everything that is read from them is upcast."""

    logits: Array
    maxima: Array
    best: Array

    @classmethod
    def of(cls, logits: Float[Array, " width"]) -> Self:
        maxima = _reduce_blocks(logits, -np.inf, lax.max).astype(working_dtype(logits.dtype))
        return cls(logits, maxima, maxima.max())

    def read_all(self) -> tuple[Float[Array, " width"], Int[Array, " width"]]:
        return self.logits.astype(self.best.dtype), lax.iota(np.int32, len(self.logits))

    @property
    def fault(self) -> Array:
        # A CPU's fast maximum drops NaNs. A sum of squares is as fast, and is NaN only with one.
        has_nan = lax.platform_dependent(
            cuda=lambda: jnp.isnan(self.best),
            default=lambda: jnp.isnan(jnp.sum(self.logits * self.logits)),
        )
        return first_fault(
            fault_if(has_nan, Fault.NAN), fault_if(self.best == -np.inf, Fault.NO_TOKEN)
        )

    def read(self, blocks: Int[Array, " n"]) -> tuple[Float[Array, "n size"], Int[Array, "n size"]]:
        """The logits and ids of some blocks' tokens, with -inf past the end of the row."""
        width = len(self.logits)
        size = layout(width).size
        first = blocks * size
        starts = jnp.minimum(first, width - size)
        logits = jax.vmap(
            lambda start: lax.dynamic_slice(
                self.logits, (start,), (size,), allow_negative_indices=False
            )
        )(starts)
        tokens = starts[:, None] + lax.iota(np.int32, size)[None]
        logits = logits.astype(self.maxima.dtype)
        return jnp.where(tokens >= first[:, None], logits, -np.inf), tokens

    def best_token(self) -> tuple[Int[Array, ""], Bool[Array, ""]]:
        """The first token with the best logit, and whether it is the only one."""
        # Counting down from the end, a maximum finds the first; it is faster than an argmax.
        countdown = len(self.maxima) - lax.iota(np.float32, len(self.maxima))
        marks = jnp.where(self.maxima == self.best, countdown, 0)
        (logits,), (tokens,) = self.read(len(marks) - marks.max().astype(np.int32)[None])
        is_best = logits == self.best
        return tokens[jnp.argmax(is_best)], (marks.sum() == marks.max()) & (is_best.sum() == 1)

    def top(self, n: int) -> Int[Array, " n"]:
        """The ids of the n best tokens, in order. They lie in the n best blocks."""
        logits, tokens = self.read(jnp.sort(_top_places(self.maxima, min(n, len(self.maxima)))))
        places = _top_places(logits.ravel(), n)
        # Filling repeats tokens of the last block, so it must not pass for one of them.
        return jnp.where(logits.ravel()[places] > -np.inf, tokens.ravel()[places], -1)


def _top_places(values: Array, k: int) -> Array:
    # `top_k` would rank 0.0 above -0.0.
    return top_k(jnp.where(values == 0, 0, values), k)[1]
