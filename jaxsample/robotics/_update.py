"""Weighing a cloud of poses by an observation, and resampling it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxsample._core.batches import batch_size, map_batches
from jaxsample._core.xla.fusion import materialize
from jaxsample.robotics._clusters import cell_totals
from jaxsample.robotics._sensor import Sensing
from jaxsample.smc._shared import ancestors_of, pick

Cloud = Float[Array, "3 n"]
# A cell gets particles in proportion to this power of its probability.
_FLATTENING = 0.35
# A fainter cell gets no extra particles. A map's errors repeat from scan to scan, and along a
# corridor they can raise a wrong place from e**-27 to certainty.
_FAINTEST = 1e-7


def log_likelihoods(sensing: Sensing, observation: PyTree, cloud: Cloud) -> Float[Array, " n"]:
    """A batch at a time, so that an array of beams by particles stays small."""
    weigh = functools.partial(jax.vmap(sensing.log_likelihood, (None, 1)), observation)
    scores = map_batches(weigh, (cloud,), batch_size(sensing.log_likelihood), axis=1)
    return scores.astype(cloud.dtype)


def thinned(
    key: Array, cloud: Cloud, log_weights: Float[Array, " n"], size: int, cell_size: Array
) -> tuple[Float[Array, "3 kept"], Float[Array, " kept"]]:
    """Resample so that improbable places keep some particles, with weights that make up for it.

    Plain resampling forgets a place for good as soon as one scan happens to favour another.
    """
    totals = cell_totals(cloud, jnp.exp(log_weights), cell_size)
    log_totals = materialize(jnp.log(jnp.maximum(totals, np.finfo(totals.dtype).tiny)))
    kept = jnp.where(log_totals > np.log(_FAINTEST), (1 - _FLATTENING) * log_totals, 0)
    ancestors = ancestors_of(key, log_weights - kept, size)
    cloud, kept = materialize(pick((cloud, kept), ancestors))
    return cloud, kept - jax.nn.logsumexp(kept)
