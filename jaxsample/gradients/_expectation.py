"""Draws and expectations of any distribution, batched or not."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_count, as_flag, as_key
from jaxsample._core.tracing.functions import TracedFunction, as_pytree_function
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.gradients._estimators import Estimator, Integrand, Pathwise, choose
from jaxsample.gradients._latent import Latent
from jaxsample.gradients._repeat import for_keys
from jaxsample.random._shared import trace_sampler


def pathwise(key: Array, distribution: Any, *, num_samples: int | None = None) -> PyTree:
    """A draw that is differentiable in the distribution's parameters, and has their dtype.

    `num_samples` adds a leading axis. A distribution with no such gradient is refused.
    """

    def draw(latent: Latent, key: Array) -> PyTree:
        return latent.rounded(Pathwise().draw(key, latent))

    traced = trace_sampler("distribution", Partial(draw, Latent.of("distribution", distribution)))
    count = None if num_samples is None else as_count("num_samples", num_samples)
    return _draws(as_key(key), traced, count)


def expectation(
    key: Array,
    f: Callable[[PyTree], PyTree],
    distribution: Any,
    estimator: Estimator | None = None,
    *,
    num_samples: int | None = None,
    per_example: bool = False,
) -> PyTree:
    """An estimate of E[f(z)] whose `jax.grad` is the chosen estimator of its gradient.

    The gradient is in whatever the distribution was built from, and whatever f captured.

    Args:
        f: takes one draw of the whole distribution, with its batch axes.
        estimator: by default `Pathwise()` where that exists and f is not seen to jump, and
            otherwise `ScoreFunction()`.
        num_samples: by default 1, or 4 for `ScoreFunction`.
        per_example: promise that f returns one value for each index of the batch's leading axes,
            which depends on that part of the draw alone. Then `ScoreFunction` is far less noisy,
            and `Enumerate` sums over one example's outcomes.

    >>> def loss(logits):
    ...     choice, exactly = js.gradients.OneHot(logits), js.gradients.Enumerate()
    ...     return expectation(jax.random.key(0), lambda z: z[0], choice, exactly)
    >>> jax.grad(loss)(jnp.zeros(2)).tolist()
    [0.25, -0.25]
    """
    latent = Latent.of("distribution", distribution)
    integrand = Integrand(
        as_pytree_function("f", f), latent, "f", as_flag("per_example", per_example)
    )
    estimator, count = choose(estimator, integrand, num_samples)
    return estimator.average(as_key(key), integrand, count)


@tuned_jit(static_argnums=2)
def _draws(key: Array, draw: TracedFunction, count: int | None) -> PyTree:
    draws = for_keys(draw, key, count or 1)
    return draws if count else jax.tree.map(lambda leaf: leaf[0], draws)
