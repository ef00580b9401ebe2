"""Jumps between a target's peaks, for the top rung of parallel tempering."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxsample import random
from jaxsample._core.batches import memory_batch_size
from jaxsample._core.distributions import Distribution
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import Problem
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._batched import BatchedTarget
from jaxsample.mcmc._flat import Layout, flatten
from jaxsample.mcmc._kernel import LogDensity, accept_or_reject
from jaxsample.mcmc._modes.climb import FlatDensity
from jaxsample.mcmc._modes.peaks import FEWEST_DRAWS, Mixture, Peaks
from jaxsample.mcmc._modes.search import NUM_DRAWS, Maxima, find_maxima
from jaxsample.random._shared import draw_batch

_NUM_TRIALS = 2**17


def find_peaks(target: TracedFunction, reference: Distribution, centre: PyTree) -> Peaks | None:
    """From `centre` and draws of the reference. None if jumps are known not to be needed."""
    density = BatchedTarget.of(target, memory_batch_size(None, FEWEST_DRAWS, target))
    maxima, is_needed = _search(density, reference.sample, centre)
    if maxima is None or (is_eager() and not is_needed):
        return None
    return _weigh(density, centre, maxima)


def _keys() -> Array:
    """A kernel is prepared without the run's key. The peaks only steer moves that are exact."""
    return random.split(jax.random.key(0, impl="threefry2x32"), 3)


@tuned_jit()
def _search(
    target: LogDensity, sample: TracedFunction, centre: PyTree
) -> tuple[Maxima | None, Array]:
    start_key, search_key, _ = _keys()
    draws = jax.tree.map(
        lambda own, others: others.astype(own.dtype).at[..., 0].set(own),
        centre,
        draw_batch(sample, start_key, NUM_DRAWS, axis=-1),
    )
    maxima = find_maxima(search_key, target, draws, _NUM_TRIALS)
    if maxima is None:
        return None, jnp.array(False)
    # In a mixture, a lone maximum may be a spike that stands on a slab.
    is_needed = maxima.count > (0 if maxima.has_mixture else 1)
    return maxima.replace(log_density=jnp.where(is_needed, maxima.log_density, -jnp.inf)), is_needed


@tuned_jit()
def _weigh(target: LogDensity, centre: PyTree, maxima: Maxima) -> Peaks:
    layout = Layout.of(jax.tree.map(lambda leaf: leaf[..., None], centre))
    density = FlatDensity(lax.stop_gradient(target), layout)
    mixture = Mixture.fitted(density, maxima)
    return Peaks.weighed(density, mixture, mixture.draw(_keys()[2], FEWEST_DRAWS))[0]


def jump(
    key: Array, mixture: Mixture, target: LogDensity, positions: PyTree
) -> tuple[PyTree, Int[Array, "region chain"]]:
    """An independence Metropolis step. Also marks the peak that each chain was at, or none."""
    density, flat = FlatDensity(target, Layout.of(positions)), flatten(positions)
    draw_key, accept_key = random.split(key)
    size = flat.shape[1]
    proposed = mixture.draw(draw_key, size).astype(flat.dtype)
    both = jnp.hstack([flat, proposed])
    log_target, components = density(both), mixture.log_components(both)
    old, new = jnp.split(log_target - mixture.log_density(components), 2)
    # The density counts a pole as -inf, but a chain that is stuck at one must stay to be reported.
    log_ratio = jnp.where(jnp.isfinite(old) & jnp.isfinite(new), new - old, -jnp.inf)
    flat, _ = accept_or_reject(random.uniform(accept_key, size), log_ratio, proposed, flat)
    _, visits = mixture.claims(components[:, :size], log_target[:size])
    return density.layout.unflatten(flat), jnp.vstack([visits, ~visits.any(0)]).astype(np.int32)


def missed_mode(peaks: Peaks, visits: Int[Array, "region chain"], log_evidence: Array) -> Problem:
    """Jumps reach a mode only from others that the mixture covers too."""
    counts = visits.sum(1, dtype=peaks.errors.dtype)
    seen = counts[:-1] / counts.sum()
    return peaks.missed(seen, peaks.due_shares(seen, log_evidence), jnp.array(False))
