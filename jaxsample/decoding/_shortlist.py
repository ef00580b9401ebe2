"""Filtering among a row's few best tokens, found with no data-dependent loop.

A CPU sorts slowly, so there the blocks are dealt into groups. The k-th largest of the groups'
maxima is a floor with at least k tokens at or above it, and seldom many more. Those tokens are
gathered and ranked pair by pair. An accelerator pays for each launch, and sorts short lists.
"""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from jaxsample import random
from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.parallel.sharding import varying
from jaxsample._core.platform import on_cpu
from jaxsample._core.struct import Struct
from jaxsample._core.trees import count_rows, read_row, take
from jaxsample._core.xla.fusion import fused_sum_length, materialize, short_loop
from jaxsample.decoding._blocks import GROUPS, MOST_SORTED, WORD, Blocks, layout
from jaxsample.decoding._filters import Cutoff, Filters
from jaxsample.decoding._race import race

LARGEST_K = 64
# Rows up to this width are ranked whole, whatever their settings.
NARROW = GROUPS

# Room for what reaches the floor at the largest k, on real logits. Any more go to the long path.
_MOST_BLOCKS = 128
_MOST_TOKENS = 160
_BITS = np.uint32(1) << np.arange(WORD, dtype=np.uint32)


class Shortlist(Struct):
    """A row's best tokens in order. If it `fits`, it begins with the whole of the top k."""

    logits: Array
    tokens: Array
    fits: Array

    def kept(self, filters: Filters) -> tuple[Float[Array, " n"], Cutoff]:
        """The weights that the filters leave, and the last token that top-k and top-p keep."""
        ranks = np.arange(len(self.logits))
        log_weights = filters.log_weights(self.logits, self.logits[0])
        in_top_k = (self.logits > -np.inf) & ((ranks < filters.top_k) | (filters.top_k == 0))
        weights = jnp.where(in_top_k, jnp.exp(log_weights), 0)
        above = _sums_before(weights)
        in_nucleus = in_top_k & (above < filters.nucleus_mass(weights.sum())) | (ranks == 0)
        last = in_nucleus.sum() - 1
        weights = jnp.where(in_nucleus & (log_weights >= filters.log_min_p), weights, 0)
        return weights, Cutoff(self.logits[last], self.tokens[last])

    def draw(self, key: Array, weights: Float[Array, " n"]) -> Int[Array, ""]:
        return self.tokens[race(weights, random.exponential(key, weights.shape, weights.dtype))]


def always_fits(width: int) -> bool:
    return width <= NARROW or not on_cpu()


def shortlist(row: Blocks, top_k: Int[Array, ""]) -> Shortlist:
    width = len(row.logits)
    if width <= NARROW:
        return Shortlist(*_ranked(*row.read_all(), width), jnp.array(True))
    return _above_a_floor(row, top_k) if on_cpu() else _by_narrowing(row)


def _by_narrowing(row: Blocks) -> Shortlist:
    """The k best tokens lie in the k best blocks, and in the k best parts of those, and so on."""

    def best(maxima: Array, firsts: Array) -> tuple[Array, Array]:
        lowered, firsts = lax.sort((-maxima, firsts), num_keys=2, is_stable=False)
        return -lowered[:LARGEST_K], firsts[:LARGEST_K]

    width = len(row.logits)
    size = layout(width).size
    maxima, firsts = best(row.maxima, size * lax.iota(np.int32, len(row.maxima)))
    while size > 1:
        tokens = (firsts[:, None] + lax.iota(np.int32, size)[None]).ravel()
        logits = take(row.logits, jnp.minimum(tokens, width - 1)).astype(maxima.dtype)
        size = max(size * LARGEST_K // MOST_SORTED, 1)
        parts = jnp.where(tokens < width, logits, -np.inf).reshape(-1, size)
        maxima, firsts = best(parts.max(1), tokens[::size])
    return Shortlist(maxima, firsts, jnp.array(True))


def _above_a_floor(row: Blocks, top_k: Int[Array, ""]) -> Shortlist:
    # Dealt in turn, since a vocabulary's likeliest tokens tend to be neighbours.
    maxima = row.maxima.reshape(layout(len(row.logits)).shelves)
    group_maxima = maxima.max((0, 1))
    at_least = _count_pairs(operator.ge, group_maxima)
    floor = jnp.max(group_maxima, where=at_least >= top_k, initial=np.finfo(maxima.dtype).min)

    depth = maxima.shape[1]
    # Written out, as a CPU does not vectorise this sum.
    words = sum(jnp.where(maxima[:, bit] >= floor, _BITS[bit], 0) for bit in range(depth))
    word, bit, is_block, blocks_fit = _set_bits(materialize(jnp.ravel(words)), _MOST_BLOCKS)
    logits, tokens = row.read((word // GROUPS * depth + bit) * GROUPS + word % GROUPS)

    flags = (logits >= floor) & is_block[:, None]
    words = jnp.where(flags, _BITS[: flags.shape[1]], 0).sum(1, dtype=np.uint32)
    word, bit, is_token, tokens_fit = _set_bits(words, _MOST_TOKENS)
    tokens = take(tokens[:, 0], word) + bit
    logits = jnp.where(is_token, take(row.logits, tokens).astype(logits.dtype), -np.inf)
    return Shortlist(*_ranked(logits, tokens, LARGEST_K), blocks_fit & tokens_fit)


def _ranked(logits: Array, tokens: Array, length: int) -> tuple[Array, Array]:
    """The best `length` tokens in order. A sort would cost more than counting their betters."""
    ranks = _count_pairs(lambda a, b: Cutoff(b[0], b[1] - 1).keeps(*a), (logits, tokens))
    return (
        jnp.full(length, -np.inf, logits.dtype).at[ranks].set(logits, mode="drop"),
        jnp.zeros(length, np.int32).at[ranks].set(tokens, mode="drop"),
    )


def _count_pairs(holds: Callable[[PyTree, PyTree], Array], items: PyTree) -> Int[Array, " n"]:
    """For each item b, the number of items a for which `holds(a, b)`."""
    length = count_rows(items)
    stage = fused_sum_length(length)

    def add_stage(index: Array, counts: Array) -> Array:
        def read(leaf: Array) -> Array:
            return read_row(leaf.reshape(-1, stage, 1), index)

        return counts + holds(jax.tree.map(read, items), items).sum(0, np.int32)

    return short_loop(length // stage, add_stage, varying(jnp.zeros(length, np.int32), items))


def _set_bits(
    words: UInt32[Array, " words"], room: int
) -> tuple[Int[Array, " room"], Int[Array, " room"], Bool[Array, " room"], Bool[Array, ""]]:
    """The word and position of each set bit, which slots hold one, and whether all had room."""
    counts = lax.population_count(words).astype(np.float32)
    starts = _sums_before(counts).astype(np.int32)
    ends = starts + counts.astype(np.int32)
    slots = jnp.arange(room, dtype=np.int32)
    is_used = slots < ends[-1]
    # A slot's word comes after all those that end at the slot or before it.
    endings = jnp.zeros(room, np.float32).at[ends].add(1, mode="drop")
    word = jnp.where(is_used, _sums_before(endings) + endings, 0).astype(np.int32)
    bits, skipped = take(words, word), (slots - take(starts, word)).astype(np.uint32)

    def bisect(turn: Array, position: Array) -> Array:
        further = position + (np.uint32(WORD // 2) >> turn.astype(np.uint32))
        below = lax.population_count(bits << (WORD - further))
        return jnp.where(below <= skipped, further, position)

    position = short_loop(WORD.bit_length() - 1, bisect, jnp.zeros_like(skipped))
    return word, jnp.where(is_used, position.astype(np.int32), 0), is_used, ends[-1] <= room


def _sums_before(values: Float[Array, " n"]) -> Float[Array, " n"]:
    if len(values) > 512:
        return jnp.cumsum(values) - values
    # A triangle is many times faster: on a CPU as a product, and elsewhere as a sum that fuses.
    is_before = np.triu(np.ones((len(values),) * 2, bool), 1)
    if on_cpu():
        return matmul(values, jnp.asarray(is_before, values.dtype))
    return jnp.where(is_before, values[:, None], 0).sum(0)
