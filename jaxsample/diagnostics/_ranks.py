"""Ranks as normal scores (Vehtari, Gelman, Simpson, Carpenter and Buerkner, 2021)."""

import functools
from statistics import NormalDist
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsample._core.numerics.namespace import namespace_of
from jaxsample.diagnostics._quantities import Chains

_NUM_BINS = 1024
_PILOT_SIZE = 128
# For up to this many draws, all quantities share one table of scores.
_LONGEST_TABLE = 2**20


def sort(values: Float[Array, "..."]) -> Float[Array, " n"]:
    """All values in order. XLA sorts integers several times faster than floats on a CPU."""
    if isinstance(values, np.ndarray):
        return np.sort(values, axis=None)
    keys = _flip_negatives(lax.bitcast_convert_type(values.ravel(), f"int{8 * values.itemsize}"))
    return lax.bitcast_convert_type(_flip_negatives(lax.sort(keys, is_stable=False)), values.dtype)


def quantile(ordered: Float[Array, " n"], probability: float) -> Float[Array, ""]:
    """A quantile of sorted values, interpolated as NumPy does."""
    position = probability * (ordered.size - 1)
    lower, upper = ordered[int(np.floor(position))], ordered[int(np.ceil(position))]
    return lower + (upper - lower) * (position % 1)


def normal_scores(chains: Chains, ordered: Float[Array, " n"]) -> Chains:
    """The normal quantile of each draw's rank among the sorted draws; ties share their mean."""
    if isinstance(chains, np.ndarray):
        return _scores_on_host(chains, ordered)
    below = jnp.searchsorted(ordered, chains, side="left")
    above = ordered.size - jnp.searchsorted(ordered, chains, side="right")
    scores = _score(above - below, ordered.size, chains.dtype)
    return jnp.where(jnp.isnan(chains), jnp.nan, scores)


def _scores_on_host(chains: np.ndarray, ordered: Any) -> Any:
    """Through the order of the draws, which NumPy finds sooner than it searches for each."""
    size = ordered.size
    firsts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    counts = np.diff(firsts, append=size)
    excess, scores = size - 2 * firsts - counts, np.empty(size, chains.dtype)
    if size <= _LONGEST_TABLE:
        distinct = _scores_by_excess(size, chains.dtype)[size + excess]
    else:
        distinct = _score(excess, size, chains.dtype)
    scores[np.argsort(chains, axis=None)] = np.repeat(distinct, counts)
    return np.where(np.isnan(chains), np.nan, scores.reshape(chains.shape))


@functools.lru_cache(1)
def _scores_by_excess(size: int, dtype: np.dtype) -> np.ndarray:
    return _score(np.arange(-size, size + 1), size, dtype)


def _score(excess: Any, size: int, dtype: np.dtype) -> Any:
    """Of a draw that has `excess` more draws above it than below."""
    xp = namespace_of(excess)
    # Counted from the nearer end, as float32 cannot tell the top ranks of many draws from 1.
    rank = (size + 1 - abs(excess)).astype(dtype) / 2
    ndtri = (scipy.special if xp is np else jax.scipy.special).ndtri
    return xp.sign(excess).astype(dtype) * ndtri((rank - 3 / 8) / (size + 1 / 4))


def folded_scores(chains: Chains, ordered: Float[Array, " n"]) -> Chains:
    """Normal scores of the distance from the median, in which chains of unequal width differ."""
    distances = abs(chains - quantile(ordered, 0.5))
    return normal_scores(distances, sort(distances))


def pilot_quartiles(chains: Chains) -> tuple[Array, Array, Array]:
    """Rough quartiles, from a few draws that are spread over all chains and times."""
    spread = (np.arange(min(_PILOT_SIZE, chains.size)) * (5**0.5 - 1) / 2) % 1
    chain = (spread * chains.shape[0]).astype(int)
    draw = np.arange(spread.size) * chains.shape[1] // spread.size
    ordered = sort(chains[chain, draw])
    return ordered[spread.size // 4], ordered[spread.size // 2], ordered[3 * spread.size // 4]


def binned_scores(chains: Chains, quartiles: tuple[Array, Array, Array]) -> Chains:
    """Normal scores with draws in the same narrow bin counted as ties.

    Counting costs a fortieth of sorting. The bins widen outward, to cover heavy tails.
    """
    xp = namespace_of(chains)
    lower, median, upper = quartiles
    offsets = chains - median
    width = xp.where(upper > lower, upper - lower, xp.abs(offsets).mean())
    squashed = xp.nan_to_num(offsets / (width + xp.abs(offsets)))
    bins = xp.minimum(((squashed + 1) * (_NUM_BINS / 2)).astype(np.int32), _NUM_BINS - 1)
    if xp is np:
        counts = np.bincount(bins.ravel(), minlength=_NUM_BINS)
    else:
        counts = xp.zeros(_NUM_BINS, np.int32).at[bins].add(1, mode="promise_in_bounds")
    share_below = (xp.cumsum(counts) - counts / 2) / chains.size
    # A table, because XLA would fuse a formula into the gather and compute it for every draw.
    table = xp.asarray(_score_table(), chains.dtype)
    scores = table.take((share_below * table.size).astype(np.int32), mode="clip")
    return scores.take(bins, mode="clip")


@functools.cache
def _score_table() -> np.ndarray:
    return np.vectorize(NormalDist().inv_cdf)((np.arange(4 * _NUM_BINS) + 0.5) / (4 * _NUM_BINS))


def _flip_negatives(bits: Int[Array, " n"]) -> Int[Array, " n"]:
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
