"""Two real time series and their models, with exact log likelihoods."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxsample as js

# Stochastic volatility, at the values of Pitt and Shephard (1999).
MU, RHO, SIGMA = -1.02, 0.9702, 0.178
FIRST_SD = SIGMA / (1 - RHO**2) ** 0.5
HALF_LOG_2PI = float(np.log(2 * np.pi) / 2)
POUND_LOG_LIKELIHOOD = -492.454243
# A local level, at the values of Durbin and Koopman (2012).
LEVEL_VARIANCE, FLOW_VARIANCE, FIRST_VARIANCE = 1469.1, 15099.0, 1e7
NILE_LOG_LIKELIHOOD = -641.585578

VOLATILITY = js.smc.StateSpaceModel(
    initial=lambda key: MU + FIRST_SD * jax.random.normal(key),
    transition=lambda key, x, u: MU + RHO * (x - MU) + SIGMA * jax.random.normal(key),
    log_likelihood=lambda y, x, u: -HALF_LOG_2PI - 0.5 * (x + y**2 * jnp.exp(-x)),
)
LOCAL_LEVEL = js.smc.StateSpaceModel(
    initial=lambda key: FIRST_VARIANCE**0.5 * jax.random.normal(key),
    transition=lambda key, x, u: x + LEVEL_VARIANCE**0.5 * jax.random.normal(key),
    log_likelihood=lambda y, x, u: norm.logpdf(y, x, FLOW_VARIANCE**0.5),
    log_transition=lambda to, from_, u: norm.logpdf(to, from_, LEVEL_VARIANCE**0.5),
)


def pound_returns() -> np.ndarray:
    path = Path(os.environ["JAXSAMPLE_DATA"], "series", "GBP_vs_USD_9798.txt")
    return 100 * np.diff(np.log(np.loadtxt(path, skiprows=2, usecols=3, comments="(C)")))


def nile_flows() -> np.ndarray:
    path = Path(os.environ["JAXSAMPLE_DATA"], "series", "nile.csv")
    return np.loadtxt(path, skiprows=1, usecols=1, delimiter=",")
