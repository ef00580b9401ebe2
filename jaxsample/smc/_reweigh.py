"""Giving each mode that a search finds its due share of the particles, after the last stage."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import Problem
from jaxsample._core.struct import Struct
from jaxsample._core.trees import tree_where
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._shared import (
    FEWEST_DRAWS,
    NUM_DRAWS,
    FlatDensity,
    Layout,
    Maxima,
    Mixture,
    Peaks,
    find_maxima,
    flatten,
)
from jaxsample.smc._cloud import ancestors_of
from jaxsample.smc._stages import MOST_STAGES, Annealing, Population

# For keys that no stage has.
_SEARCH_STAGE, _REWEIGH_STAGE = MOST_STAGES + 1, MOST_STAGES + 2
# The search costs about this many gradients for each particle.
_TRIALS_PER_PARTICLE, _MOST_TRIALS = 12, 2**20
# With this many draws for each particle, few are chosen twice.
_DRAWS_PER_PARTICLE = 3
# A mode's share may be off by this much, beyond the errors of both estimates.
_TOLERANCE = 0.002


class Particles(Struct):
    """Equally weighted `positions`, and the evidence that goes with them."""

    positions: PyTree
    log_evidence: Array
    stderr: Array
    num_reweighed_modes: Array
    checks: tuple[Problem, ...]


@tuned_jit()
def search(job: Annealing, first: Population) -> Maxima | None:
    """From the first population, which the prior drew."""
    num_trials = min(_TRIALS_PER_PARTICLE * len(first.log_likelihoods), _MOST_TRIALS)
    draws = job.devices.replicate(jax.tree.map(lambda x: x[..., :NUM_DRAWS], first.state.position))
    key = random.fold_in(job.key, _SEARCH_STAGE)
    return job.devices.replicate(find_maxima(key, job.posterior, draws, num_trials))


def with_missed_modes(job: Annealing, last: Population, maxima: Maxima | None) -> Particles:
    """Outside `jit`, a posterior with one plain peak compiles no importance sampling."""
    particles, is_suspect = _as_found(last, maxima, job.devices)
    if maxima is None:
        return particles
    arguments = job, maxima, particles
    if is_eager():
        return _reweigh(*arguments) if is_suspect else particles
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(_reweigh, *arguments).checks)
    unchanged = particles.replace(checks=blank)
    return lax.cond(is_suspect, lambda: _reweigh(*arguments), lambda: unchanged)


@tuned_jit()
def _as_found(at: Population, maxima: Maxima | None, devices: Devices) -> tuple[Particles, Array]:
    """What the stages found, and whether they may have missed a mode."""
    stderr = at.evidence.stderr(jnp.zeros_like(at.log_likelihoods))
    is_suspect = maxima is not None and _may_have_missed(maxima, at.state.log_density)
    stderr, count, is_suspect = devices.replicate(
        (stderr, jnp.int32(0), (at.beta == 1) & is_suspect)
    )
    return Particles(at.state.position, at.evidence.total, stderr, count, ()), is_suspect


def _may_have_missed(maxima: Maxima, log_densities: Array) -> Array:
    """False if one maximum alone is in the running, and the particles are as high as it implies."""
    dimension = len(maxima.flat)
    heights = maxima.log_density - log_densities.mean()
    # A normal's draws lie dimension / 2 below its top.
    is_above = heights[0] > dimension / 2 + dimension**0.5 / 2 + 1
    # To matter, a lower maximum would have to be over 100 times as wide in every dimension.
    return is_above | (heights[1] > -10 - 5 * dimension)


@tuned_jit()
def _reweigh(job: Annealing, maxima: Maxima, particles: Particles) -> Particles:
    """In the regions of whole peaks, importance sampling takes the place of the particles."""
    draw_key, resample_key, order_key = random.split(random.fold_in(job.key, _REWEIGH_STAGE), 3)
    devices = job.devices
    density = FlatDensity(lax.stop_gradient(job.posterior), Layout.of(particles.positions))
    flat = flatten(particles.positions)
    size, log_evidence = flat.shape[1], particles.log_evidence.astype(flat.dtype)

    mixture = devices.replicate(Mixture.fitted(density, maxima))
    num_draws = devices.round_up(max(FEWEST_DRAWS, _DRAWS_PER_PARTICLE * size))
    draws = devices.split(mixture.draw(draw_key, num_draws))
    peaks, log_weights, claims = Peaks.weighed(density, mixture, draws)
    _, visits = mixture.claims(mixture.log_components(flat), density(flat))
    seen = visits.mean(1, flat.dtype)
    due = peaks.due_shares(seen, log_evidence)
    noise = due * (1 - due) * peaks.errors + jnp.sqrt(due * (1 - due) / size)
    is_off = peaks.is_whole & (abs(due - seen) > _TOLERANCE + 4 * noise)

    stays, joins = ~visits.any(0, where=peaks.is_whole[:, None]), peaks.is_whole @ claims
    log_weights = jnp.concatenate(
        [
            jnp.where(stays, log_evidence - math.log(size), -jnp.inf),
            jnp.where(joins, log_weights, -jnp.inf),
        ]
    )
    log_total = jax.nn.logsumexp(log_weights)
    chosen = ancestors_of(resample_key, devices.replicate(log_weights - log_total), size)
    # Shuffled, so that the first few samples are a fair subset.
    chosen = chosen[random.uniform(order_key, size).argsort()]
    positions = devices.split(density.layout.unflatten(jnp.hstack([flat, draws])[:, chosen]))

    shares = jnp.where(peaks.is_whole, jnp.exp(peaks.log_masses - log_total), 0)
    rest_variance = particles.stderr**2 + 1 / jnp.maximum(stays.sum(), 1)
    variance = ((shares * peaks.errors) ** 2).sum() + (1 - shares.sum()) ** 2 * rest_variance
    old = particles.positions, particles.log_evidence, particles.stderr
    new = positions, log_total.astype(old[1].dtype), jnp.sqrt(variance).astype(old[2].dtype)
    positions, log_evidence, stderr = tree_where(is_off.any(), new, old)
    count, checks = is_off.sum(dtype=np.int32), (peaks.missed(seen, due, is_off),)
    return Particles(positions, *devices.replicate((log_evidence, stderr, count, checks)))
