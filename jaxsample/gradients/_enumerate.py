"""The exact expectation over a small support."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.distributions import example_key
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.gradients._estimators import Estimator, Integrand
from jaxsample.gradients._repeat import sum_for_indices

MOST_OUTCOMES = 2**20


class Enumerate(Estimator):
    """The exact sum over every joint outcome, of which there may be 2**20."""

    def average(self, key: Array, integrand: Integrand, count: int) -> PyTree:
        latent = integrand.latent
        if (values := latent.values()) is None:
            raise ValueError(
                f"{latent.name} has no finite list of values, or is masked. Use ScoreFunction()."
            )
        like = trace_function(latent.name, latent.sample, example_key()).output
        examples = integrand.examples(trace_function(integrand.name, integrand, like).output)
        batch = tuple(latent.base.batch_shape)
        sites = batch[len(examples) :]
        if (num_sites := math.prod(sites)) * math.log2(len(values)) > math.log2(MOST_OUTCOMES):
            raise ValueError(
                f"{latent.name} has {len(values)}**{num_sites} joint outcomes, and at most "
                f"{MOST_OUTCOMES:,} can be enumerated. Use another estimator, or per_example=True "
                "if its leading axes are separate examples."
            )
        place_values = (len(values) ** np.arange(num_sites, dtype=np.int32)).reshape(sites)

        def weighted(integrand: Integrand, values: Array, key: Array, index: Array) -> PyTree:
            latent = integrand.latent
            chosen = jnp.broadcast_to(values[index // place_values % len(values)], batch)
            draw = jax.nn.one_hot(chosen, len(values)) if latent.is_one_hot else chosen
            draw = draw.astype(like.dtype)
            if (probs := latent.given_probs()) is not None:
                # Through logarithms, a probability of 0 would lose its derivative.
                own = jnp.take_along_axis(probs, chosen[..., None], -1)
                weight = own.reshape(*examples, -1).prod(-1)
            else:
                weight = jnp.exp(latent.log_prob(draw, examples))
                # f may have no derivative at an impossible outcome, so a possible one stands in.
                is_out = (weight == 0).reshape(examples + (1,) * (draw.ndim - len(examples)))
                draw = jnp.where(is_out, jax.lax.stop_gradient(latent.sample(key)), draw)
            return jax.tree.map(
                lambda value: weight * jnp.where((weight == 0) & ~jnp.isfinite(value), 0, value),
                integrand(draw),
            )

        term = trace_function(
            integrand.name, Partial(weighted, integrand, values, key), np.int32(0)
        )
        return _sum(term, len(values) ** num_sites)


@tuned_jit(static_argnums=1)
def _sum(term: TracedFunction, count: int) -> PyTree:
    return sum_for_indices(term, count)
