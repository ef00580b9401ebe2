"""Four of the hard posteriors in PyMC, for nutpie, each as its NumPyro model is written."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt

_ELECTION_GROUPS = {"age": 4, "edu": 4, "age_edu": 16, "state": 51, "region_full": 5}


def radon(data: dict[str, Any]) -> None:
    def by_county(name: str) -> Any:
        mean, sd = pm.Normal(f"mu_{name}", 0, 10), pm.HalfNormal(f"sigma_{name}", 1)
        return pm.Normal(name, mean, sd, shape=85)[data["county_idx"] - 1]

    mean = by_county("alpha") + by_county("beta") * data["floor_measure"]
    pm.Normal("y", mean, pm.HalfNormal("sigma_y", 1), observed=data["log_radon"])


def election(data: dict[str, Any]) -> None:
    black, female, beta = data["black"], data["female"], pm.Normal("beta", 0, 100, shape=5)
    columns = 1, black, female, data["v_prev_full"], black * female
    logits = sum(beta[i] * column for i, column in enumerate(columns))
    for name, (column, size) in zip("abcde", _ELECTION_GROUPS.items(), strict=True):
        effects = pm.Normal(name, 0, pm.HalfNormal(f"sigma_{name}", 1), shape=size)
        logits += effects[data[column] - 1]
    pm.Bernoulli("y", logit_p=logits, observed=data["y"])


def traffic(data: dict[str, Any]) -> None:
    size, sigma, rho = len(data["y"]), pm.HalfNormal("sigma", 1), pm.Beta("rho", 0.5, 0.5)
    theta, phi = pm.Normal("theta", shape=size), pm.Flat("phi", shape=size)
    contrasts = phi[data["node1"] - 1] - phi[data["node2"] - 1]
    pm.Potential("field", -((contrasts**2).sum() + (phi.mean() / 0.001) ** 2) / 2)
    effect = pt.sqrt(1 - rho) * theta + pt.sqrt(rho / data["scaling_factor"]) * phi
    pm.Poisson("y", data["E"] * pt.exp(pm.Normal("beta0") + sigma * effect), observed=data["y"])


def volatility(data: dict[str, Any]) -> None:
    phi = pm.Deterministic("persistence_of_volatility", 2 * pm.Beta("u", 20, 1.5) - 1)
    mean = pm.Cauchy("mean_log_volatility", 0, 5)
    sd = pm.HalfCauchy("white_noise_shock_scale", 2)
    path = pm.Flat("log_volatility", shape=len(data["y"]))
    first = pm.logp(pm.Normal.dist(mean, sd / pt.sqrt(1 - phi**2)), path[0])
    later = pm.logp(pm.Normal.dist(mean + phi * (path[:-1] - mean), sd), path[1:])
    pm.Potential("path", first + later.sum())
    pm.Normal("y", 0, pt.exp(path / 2), observed=data["y"])
