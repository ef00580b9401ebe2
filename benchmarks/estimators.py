"""The bias and variance of each gradient estimator, against enumeration."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import print_header, print_row
from jaxsample import gradients

LOGITS, WEIGHTS = np.random.default_rng(0).standard_normal((2, 4, 5), "f")
ESTIMATORS = {
    "`ScoreFunction(baseline=False)`": gradients.ScoreFunction(baseline=False),
    "`ScoreFunction()`": gradients.ScoreFunction(),
    "`GumbelSoftmax(1)`": gradients.GumbelSoftmax(1),
    "`GumbelSoftmax(0.3)`": gradients.GumbelSoftmax(0.3),
    "`GumbelSoftmax(1, hard=True)`": gradients.GumbelSoftmax(1, hard=True),
    "`GumbelSoftmax(0.3, hard=True)`": gradients.GumbelSoftmax(0.3, hard=True),
    "`GumbelRao(0.3)`": gradients.GumbelRao(0.3),
    "`ReinMax(1)`": gradients.ReinMax(1),
}


def loss(estimator: object, key: jax.Array, logits: jax.Array) -> jax.Array:
    def f(z: jax.Array) -> jax.Array:
        return 5 + jax.nn.softplus(jnp.sum(z * WEIGHTS))

    return gradients.expectation(key, f, gradients.OneHot(logits), estimator, num_samples=4)


def run() -> None:
    key = jax.random.key(0)
    exact = jax.grad(loss, 2)(gradients.Enumerate(), key, LOGITS)
    size = jnp.sum(exact**2)
    print_header("Estimator", "Bias", "Its noise", "Variance", "Mean squared error")
    for name, estimator in ESTIMATORS.items():
        own = functools.partial(loss, estimator)
        result = gradients.measure(key, own, LOGITS, exact, num_repeats=10**6)
        print_row(
            name,
            *(f"{(jnp.sum(part**2) / size) ** 0.5:.3f}" for part in (result.bias, result.stderr)),
            *(f"{part / size:.3g}" for part in (result.total_variance, result.mean_squared_error)),
        )
