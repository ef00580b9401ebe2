"""Targets whose modes' weights or normalising constants are known."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.nn import logsumexp
from scipy import stats

BANANA_LOG_EVIDENCE = 9.914246
_rng = np.random.default_rng(0)
FEATURES = _rng.standard_normal((30, 3))
OUTCOMES = _rng.normal(FEATURES @ [1.0, -2.0, 0.5])
# Given the noise's precision, the weights are normal with that precision.
REGRESSION_LOG_EVIDENCE = stats.multivariate_t(
    np.zeros(30), (np.eye(30) + FEATURES @ FEATURES.T) * 2 / 3, df=6
).logpdf(OUTCOMES)
REGRESSION_MEAN = np.linalg.solve(FEATURES.T @ FEATURES + np.eye(3), FEATURES.T @ OUTCOMES)


def wide(dimension, sd=10.0):
    return dist.Normal(0.0, sd).expand([dimension]).to_event(1)


def far_modes(x):
    """Normalised, with weight 0.8 at +10 and 0.2 at -10."""
    light, heavy = (dist.Normal(centre).log_prob(x).sum() for centre in (-10.0, 10.0))
    return jnp.logaddexp(np.log(0.2) + light, np.log(0.8) + heavy)


def banana(position):
    x, y = position
    return -(x**2 * y**2 + x**2 + y**2 - 8 * x - 8 * y) / 2


def conjugate_regression():
    sd = numpyro.sample("precision", dist.Gamma(3.0, 2.0)) ** -0.5
    weights = numpyro.sample("weights", dist.Normal(0, sd).expand([3]))
    numpyro.sample("y", dist.Normal(FEATURES @ weights, sd), obs=OUTCOMES)


def normal_mixture(means, sds, weights, x):
    return logsumexp(jnp.log(weights) + dist.Normal(means, sds[:, None]).log_prob(x).sum(1))
