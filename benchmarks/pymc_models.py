"""The eight small posteriors in PyMC, for nutpie. Each takes the arguments of NumPyro's model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def eight_schools(y: Any, sigma: Any) -> None:
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("eta", shape=len(y)))
    pm.Normal("y", theta, sigma, observed=y)


def kidiq(kid_score: Any, mom_iq: Any) -> None:
    beta = pm.Flat("beta", shape=2)
    pm.Normal("y", beta[0] + beta[1] * mom_iq, pm.HalfCauchy("sigma", 2.5), observed=kid_score)


def autoregression(lagged: Any, y: Any) -> None:
    mean = pm.Normal("alpha", 0, 10) + pt.dot(lagged, pm.Normal("beta", 0, 10, shape=len(lagged.T)))
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=y)


def garch(y: Any, sigma1: float) -> None:
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    # The prior is flat, where this uniform's density depends on its bound.
    pm.Potential("flat", pt.log1p(-alpha1))
    first = pt.as_tensor(np.float64(sigma1**2))
    later = pytensor.scan(
        lambda shock, variance, decay: shock + decay * variance,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=first,
        non_sequences=beta1,
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def gaussian_mixture(y: Any) -> None:
    ordered = pm.distributions.transforms.ordered
    mu = pm.Normal("mu", 0, 2, shape=2, transform=ordered, initval=np.array([-1.0, 1.0]))
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=y)


def kilpisjarvi(x: Any, y: Any, prior: tuple[float, float, float, float]) -> None:
    mean = pm.Normal("alpha", *prior[:2]) + pm.Normal("beta", *prior[2:]) * x
    pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)


def diamonds(centred: Any, y: Any) -> None:
    b, intercept = pm.Normal("b", shape=len(centred.T)), pm.StudentT("Intercept", 3, mu=8, sigma=10)
    pm.Normal("y", intercept + pt.dot(centred, b), pm.HalfStudentT("sigma", 3, 10), observed=y)


def german_credit(features: Any, bad: Any) -> None:
    weights = pm.Normal("weights", shape=len(features.T))
    pm.Bernoulli("y", logit_p=pt.dot(features, weights), observed=bad)
