"""Lower bounds on log p(x), one for each example.

The examples are the axes that `log_likelihood` returns. They lead the posterior's batch, and its
other axes are summed.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from jaxsample._core.arguments import Shape, as_key, working_dtype
from jaxsample._core.tracing.functions import TracedFunction, as_pytree_function
from jaxsample._core.xla.jitted import broadcasting
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.gradients._estimators import (
    Estimator,
    Integrand,
    Pathwise,
    Relaxation,
    ScoreFunction,
    choose,
    unit_with_score,
)
from jaxsample.gradients._kl import categorical_kl
from jaxsample.gradients._latent import Latent, is_numpyro
from jaxsample.gradients._repeat import for_keys
from jaxsample.random._shared import trace_sampler

# Some of its other formulas are truncated series.
_EXACT_IN_NUMPYRO = [
    {name} for name in ("Beta", "Dirichlet", "Gamma", "MultivariateNormal", "Normal")
]


def elbo(
    key: Array,
    log_likelihood: Callable[[PyTree], Array],
    posterior: Any,
    prior: Any,
    estimator: Estimator | None = None,
    *,
    num_samples: int | None = None,
) -> Array:
    """E[log_likelihood(z)] - KL(posterior, prior), for each example.

    `log_likelihood` takes one draw of the whole posterior, and returns a value for each example
    from that example's part of it. The KL is exact where a closed form is known, and otherwise
    comes from the same draws. `estimator` and `num_samples` are those of `expectation`.
    """
    key, fit = as_key(key), _fit(log_likelihood, posterior)
    prior = Latent.of("prior", prior)
    prior.require_fits(fit.latent)
    estimator, count = choose(estimator, fit, num_samples)
    divergence = _closed_form_kl(fit.latent, prior)
    if divergence is not None:
        expected = estimator.average(key, fit, count)
        return expected - fit.latent.sum_within(divergence, expected.shape)
    if isinstance(estimator, Relaxation):
        raise ValueError(
            f"With {type(estimator).__name__}, posterior and prior must both be OneHot or both "
            "Bernoulli, as a relaxed draw has no probability."
        )
    unrounded = fit.latent.replace(dtype=working_dtype(float))
    whole = fit.replace(f=Partial(_log_weight, fit, prior), latent=unrounded)
    return estimator.average(key, whole, count)


def importance_weighted_bound(
    key: Array,
    log_likelihood: Callable[[PyTree], Array],
    posterior: Any,
    prior: Any,
    estimator: Pathwise | ScoreFunction | None = None,
    *,
    num_samples: int,
) -> Array:
    """The log of the mean of p(x, z) / q(z), for each example (Burda et al., 2016).

    It rises toward log p(x) with `num_samples`. Discrete latents are drawn exactly, and their
    gradient is the leave-one-out score function of VIMCO (Mnih and Rezende, 2016). The other
    arguments are those of `elbo`.
    """
    key, fit = as_key(key), _fit(log_likelihood, posterior)
    prior = Latent.of("prior", prior)
    prior.require_fits(fit.latent)
    if estimator is None and num_samples == 1 and fit.latent.is_smooth is False:
        estimator = ScoreFunction(baseline=False)
    chosen, count = choose(estimator, fit, num_samples)
    if not isinstance(chosen, Pathwise | ScoreFunction):
        raise ValueError("This bound's estimator must be Pathwise() or ScoreFunction().")
    if isinstance(chosen, ScoreFunction):
        chosen.require_usable(fit.latent, count)

    def weighed(fit: Integrand, prior: Latent, key: Array) -> tuple[Array, Array]:
        draw = chosen.draw(key, fit.latent)
        log_weight = _log_weight(fit, prior, draw)
        return log_weight, fit.latent.log_prob(draw, log_weight.shape)

    return _bound(key, trace_sampler(fit.name, Partial(weighed, fit, prior)), count, chosen)


def _fit(log_likelihood: Callable[[PyTree], Array], posterior: Any) -> Integrand:
    function = as_pytree_function("log_likelihood", log_likelihood)
    return Integrand(function, Latent.of("posterior", posterior), "log_likelihood", True)


def _log_weight(fit: Integrand, prior: Latent, draw: PyTree) -> Array:
    value = fit(draw)
    examples: Shape = value.shape
    return value + prior.log_prob(draw, examples) - fit.latent.log_prob(draw, examples)


@broadcasting
def _closed_form_kl(posterior: Latent, prior: Latent) -> Array | None:
    """For each element of the posterior's batch."""
    own, other = posterior.class_logits(), prior.class_logits()
    if own is not None and other is not None and posterior.is_bernoulli == prior.is_bernoulli:
        return categorical_kl(own, other)
    families = {type(latent.family).__name__ for latent in (posterior, prior)}
    if is_numpyro(posterior.base) and is_numpyro(prior.base) and families in _EXACT_IN_NUMPYRO:
        from numpyro.distributions import kl_divergence

        divergence = kl_divergence(posterior.family, prior.family)
        return jnp.broadcast_to(divergence, posterior.base.batch_shape)
    return None


@tuned_jit(static_argnums=2)
def _bound(key: Array, term: TracedFunction, count: int, estimator: Estimator) -> Array:
    log_weights, log_probs = for_keys(term, key, count)
    bound = jax.nn.logsumexp(log_weights, 0) - math.log(count)
    if not isinstance(estimator, ScoreFunction):
        return bound
    baselines = _without_each(lax.stop_gradient(log_weights)) if estimator.baseline else 0
    steadying = ((1 - unit_with_score(log_probs)) * baselines).sum(0)
    return unit_with_score(log_probs.sum(0)) * bound + steadying


def _without_each(log_weights: Float[Array, "n *examples"]) -> Float[Array, "n *examples"]:
    """The bound from the other samples. Subtracting a weight that dominates would lose them."""
    nothing = jnp.full_like(log_weights[:1], -jnp.inf)
    before = jnp.concatenate([nothing, lax.cumlogsumexp(log_weights[:-1])])
    after = jnp.concatenate([lax.cumlogsumexp(log_weights[1:], reverse=True), nothing])
    bounds = jnp.logaddexp(before, after) - math.log(len(log_weights) - 1)
    return jnp.where(jnp.isfinite(bounds), bounds, 0)
