"""A cart pushed by known forces and seen through noise, with its exact filter and smoother."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.stats import norm
from scipy import stats

import jaxsample as js

A, PUSH = np.array([[1, 0.5], [0, 0.8]]), np.array([0.0, 1.0])
FIRST_MEAN, FIRST_SD, STEP_SD, SEEN_SD = np.array([1.0, -1.0]), 1.5, np.array([0.3, 0.5]), 0.7
MISSING = [0, 7, 8]


class Exact(NamedTuple):
    log_evidence: float
    filtered: tuple
    smoothed: tuple
    neighbours: np.ndarray


def predicted(x, u):
    return A @ x["cart"] + PUSH * u


def transition(key, x, u):
    return {"cart": predicted(x, u) + STEP_SD * jax.random.normal(key, (2,)), "age": x["age"] + 1}


def log_transition(to, from_, u):
    return norm.logpdf(to["cart"], predicted(from_, u), STEP_SD).sum()


def around(mean, sd, age):
    normal = dist.Normal(mean, sd).to_event(1)
    return lambda key: {"cart": normal.sample(key), "age": age}, lambda x: normal.log_prob(
        x["cart"]
    )


def toward(mean, sd, y, u, age):
    """The exact conditional of the state, given its observation."""
    gain = jnp.array([sd[0] ** 2 / (sd[0] ** 2 + SEEN_SD**2), 0])
    return around(mean + gain * (y - 0.2 * u - mean[0]), sd * jnp.sqrt(1 - gain), age)


MODEL = js.smc.StateSpaceModel(
    around(FIRST_MEAN, FIRST_SD, 0),
    transition,
    lambda y, x, u: norm.logpdf(y, x["cart"][0] + 0.2 * u, SEEN_SD),
    log_transition,
)
GUIDED = MODEL.replace(
    proposal=lambda x, y, u: toward(predicted(x, u), STEP_SD, y, u, x["age"] + 1),
    initial_proposal=lambda y, u: toward(FIRST_MEAN, np.full(2, FIRST_SD), y, u, 0),
)


def series(num_steps=25, missing=MISSING):
    rng = np.random.default_rng(0)
    inputs, observations, x = rng.normal(size=num_steps), [], rng.normal(FIRST_MEAN, FIRST_SD)
    for t, u in enumerate(inputs):
        x = rng.normal(A @ x + PUSH * u, STEP_SD) if t else x
        observations.append(np.nan if t in missing else rng.normal(x[0] + 0.2 * u, SEEN_SD))
    return np.array(observations), inputs


def exact(observations, inputs, seen_sd=SEEN_SD):
    """By conditioning the joint normal of all states and observations, with no recursion."""
    size = len(inputs)
    shocks = np.linalg.inv(np.eye(2 * size) - np.kron(np.eye(size, k=-1), A))
    mean = shocks @ np.concatenate([FIRST_MEAN, np.outer(inputs[1:], PUSH).ravel()])
    root = shocks * np.concatenate([[FIRST_SD] * 2, np.tile(STEP_SD, size - 1)])
    prior, residuals = root @ root.T, observations - 0.2 * inputs - mean[::2]

    def given(count):
        seen = np.flatnonzero(~np.isnan(residuals[:count]))
        spread = prior[np.ix_(2 * seen, 2 * seen)] + seen_sd**2 * np.eye(len(seen))
        gain = prior[:, 2 * seen] @ np.linalg.inv(spread)
        return mean + gain @ residuals[seen], prior - gain @ prior[2 * seen], seen, spread

    def moments(count):
        centre, covariance, *_ = given(count)
        return centre.reshape(-1, 2), covariance.diagonal().reshape(-1, 2)

    _, covariance, seen, spread = given(size)
    return Exact(
        stats.multivariate_normal(cov=spread).logpdf(residuals[seen]),
        tuple(np.stack([np.stack(moments(t + 1))[:, t] for t in range(size)], 1)),
        moments(size),
        covariance.diagonal(2).reshape(-1, 2),
    )
