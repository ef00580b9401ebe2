"""A search of the whole map, by annealed importance sampling (Neal, 2001).

Of many poses from anywhere, only one or two land near each place that fits. Their weights would
rank those places by luck. So the likelihood is flattened until many poses count, and sharpened
again while they climb it.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxsample import random, weights
from jaxsample._core.batches import batch_size
from jaxsample._core.numerics.elementary import wrap
from jaxsample._core.xla.fusion import materialize
from jaxsample.random._shared import draw_batch, fused_bits
from jaxsample.robotics._sensor import Sensing
from jaxsample.robotics._update import Cloud, log_likelihoods
from jaxsample.smc._shared import ancestors_of, pick

_NUM_MOVES = 32
# The likelihood's power at the start is one of these.
_POWERS = 2.0 ** -np.arange(0, 7.5, 0.5)
# A move's sds are at most a cell and this turn, and at least this share of them.
_LARGEST_TURN, _LEAST_MOVE = 0.15, 0.1
# The rest of each gain stays in the weights, so that improbable places keep some poses.
_RESAMPLED_SHARE = 0.6


def search(
    key: Array, sensing: Sensing, observation: PyTree, count: int, like: Cloud, cell_size: Array
) -> tuple[Cloud, Float[Array, " n"]]:
    """As many poses as `like`, whose weights add up to the observation's likelihood anywhere."""
    try_key, pick_key, move_key = random.split(key, 3)
    size, dtype = like.shape[1], like.dtype
    cloud, log_ratios, scores = _tried(try_key, sensing, observation, count, dtype)
    power = _first_power(log_ratios, scores, size)
    log_weights = log_ratios + power * scores
    first_mean = weights.log_mean(log_weights)
    cloud, scores = pick((cloud, scores), ancestors_of(pick_key, log_weights, size))
    powers = power ** np.linspace(1, 0, _NUM_MOVES + 1, dtype=dtype)
    widest = jnp.stack([cell_size, cell_size, _LARGEST_TURN]).astype(dtype)[:, None]

    def sharpen_and_move(turn: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        cloud, scores, kept, log_mean = carry
        resample_key, noise_key = random.split(random.fold_in(move_key, turn))
        gains = (powers[turn + 1] - powers[turn]) * scores
        spent = _RESAMPLED_SHARE * gains
        cloud, scores, kept = materialize(
            pick((cloud, scores, kept + gains - spent), ancestors_of(resample_key, spent, size))
        )
        bits = materialize(fused_bits(noise_key, (5, size), dtype))
        reach, chance = random.bits_to_uniform(bits[3:])
        sds = widest * jnp.exp(reach * math.log(_LEAST_MOVE))
        moved = materialize(cloud + sds * random.bits_to_normal(bits[:3]))
        new_scores = log_likelihoods(sensing, observation, moved)
        is_taken = jnp.log(chance) < powers[turn + 1] * (new_scores - scores)
        cloud, scores = jnp.where(is_taken, moved, cloud), jnp.where(is_taken, new_scores, scores)
        return cloud, scores, kept, log_mean + weights.log_mean(spent)

    start = (cloud, scores, jnp.zeros_like(scores), first_mean)
    cloud, _, kept, log_mean = lax.fori_loop(0, _NUM_MOVES, sharpen_and_move, start)
    log_weights = jnp.where(jnp.isfinite(first_mean), log_mean + kept, first_mean)
    return cloud.at[2].set(wrap(cloud[2])), log_weights - math.log(size)


def _tried(
    key: Array, sensing: Sensing, observation: PyTree, count: int, dtype: np.dtype
) -> tuple[Cloud, Float[Array, " n"], Float[Array, " n"]]:
    """Poses from the sensor's proposal, with their log ratios and log likelihoods."""
    width = min(count, batch_size(sensing.log_likelihood, sensing.propose))

    def try_batch(key: Array) -> tuple[Array, Array, Array]:
        cloud, log_ratios = draw_batch(
            lambda key: sensing.propose(key, observation), key, width, axis=-1
        )
        cloud = cloud.astype(dtype)
        return cloud, log_ratios.astype(dtype), log_likelihoods(sensing, observation, cloud)

    clouds, log_ratios, scores = lax.map(try_batch, random.split(key, -(-count // width)))
    return clouds.swapaxes(0, 1).reshape(3, -1), log_ratios.ravel(), scores.ravel()


def _first_power(log_ratios: Array, scores: Array, wanted_ess: int) -> Float[Array, ""]:
    """The highest that leaves the wanted ESS, or else the one that comes nearest."""

    def ess(power: Array) -> Array:
        return weights.ess(log_ratios + power * scores)

    powers = jnp.asarray(_POWERS, scores.dtype)
    return powers[jnp.minimum(lax.map(ess, powers), wanted_ess).argmax()]
