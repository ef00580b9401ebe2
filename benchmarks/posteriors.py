"""Real posteriors with reference answers, as NumPyro models. Tests use them too.

The data are read from the folder that JAXSAMPLE_DATA names; each has its origin and credit there.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints


class Posterior(NamedTuple):
    """`reference` maps each site to its posterior means and sds."""

    model: Callable[..., None]
    args: tuple[Any, ...]
    reference: dict[str, tuple[np.ndarray, np.ndarray]]


def flat(support: Any, *shape: int) -> dist.Distribution:
    return dist.ImproperUniform(support, (), shape)


def eight_schools(y: Any, sigma: Any) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("eta", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(kid_score: Any, mom_iq: Any) -> None:
    beta = numpyro.sample("beta", flat(constraints.real, 2))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def autoregression(lagged: Any, y: Any) -> None:
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([lagged.shape[1]]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(alpha + jnp.dot(lagged, beta), sigma), obs=y)


def garch(y: Any, sigma1: float) -> None:
    mu = numpyro.sample("mu", flat(constraints.real))
    alpha0 = numpyro.sample("alpha0", flat(constraints.positive))
    alpha1 = numpyro.sample("alpha1", flat(constraints.unit_interval))
    beta1 = numpyro.sample("beta1", flat(constraints.interval(0, 1 - alpha1)))

    def next_variance(variance: jax.Array, previous: jax.Array) -> tuple[jax.Array, jax.Array]:
        return alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * variance, variance

    _, variances = jax.lax.scan(next_variance, jnp.asarray(sigma1**2), y)
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def gaussian_mixture(y: Any) -> None:
    mu = numpyro.sample("mu", flat(constraints.ordered_vector, 2))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    first = jnp.log(theta) + dist.Normal(mu[0], sigma[0]).log_prob(y)
    second = jnp.log1p(-theta) + dist.Normal(mu[1], sigma[1]).log_prob(y)
    numpyro.factor("y", jnp.logaddexp(first, second).sum())


def kilpisjarvi(x: Any, y: Any, prior: tuple[float, float, float, float]) -> None:
    alpha = numpyro.sample("alpha", dist.Normal(*prior[:2]))
    beta = numpyro.sample("beta", dist.Normal(*prior[2:]))
    sigma = numpyro.sample("sigma", flat(constraints.positive))
    numpyro.sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)


def diamonds(centred: Any, y: Any) -> None:
    b = numpyro.sample("b", dist.Normal().expand([centred.shape[1]]))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    numpyro.sample("y", dist.Normal(intercept + jnp.dot(centred, b), sigma), obs=y)


def german_credit(features: Any, bad: Any) -> None:
    weights = numpyro.sample("weights", dist.Normal().expand([features.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=jnp.dot(features, weights)), obs=bad)


def sparse_german_credit(features: Any, bad: Any) -> None:
    size = features.shape[1]
    overall = numpyro.sample("global_scale", dist.Gamma(0.5, 0.5))
    local = numpyro.sample("local_scales", dist.Gamma(0.5, 0.5).expand([size]))
    weights = overall * local * numpyro.sample("unscaled_weights", dist.Normal().expand([size]))
    numpyro.sample("y", dist.Bernoulli(logits=jnp.dot(features, weights)), obs=bad)


def _lagged(data: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    y, order = data["y"], data["K"]
    return np.stack([y[order - k : -k] for k in range(1, order + 1)], axis=1), y[order:]


_POSTERIORDB: dict[str, tuple[str, Callable[..., None], Callable[[Any], tuple[Any, ...]]]] = {
    "eight_schools": (
        "eight_schools-eight_schools_noncentered",
        eight_schools,
        lambda d: (d["y"], d["sigma"]),
    ),
    "kidiq": ("kidiq-kidscore_momiq", kidiq, lambda d: (d["kid_score"], d["mom_iq"])),
    "autoregression": ("arK-arK", autoregression, _lagged),
    "garch": ("garch-garch11", garch, lambda d: (d["y"], d["sigma1"])),
    "gaussian_mixture": (
        "low_dim_gauss_mix-low_dim_gauss_mix",
        gaussian_mixture,
        lambda d: (d["y"],),
    ),
    "kilpisjarvi": (
        "kilpisjarvi_mod-kilpisjarvi",
        kilpisjarvi,
        lambda d: (d["x"], d["y"], (d["pmualpha"], d["psalpha"], d["pmubeta"], d["psbeta"])),
    ),
    "diamonds": (
        "diamonds-diamonds",
        diamonds,
        lambda d: (d["X"][:, 1:] - d["X"][:, 1:].mean(0), d["Y"]),
    ),
}
NAMES = (*_POSTERIORDB, "german_credit")


def data_folder() -> Path | None:
    folder = os.environ.get("JAXSAMPLE_DATA")
    return Path(folder) if folder else None


def load(name: str) -> Posterior:
    root = data_folder()
    if root is None:
        raise FileNotFoundError("Set JAXSAMPLE_DATA to the folder of real data.")
    if name.endswith("german_credit"):
        return _load_german_credit(root / "german_credit", is_sparse=name != "german_credit")
    folder, model, arguments = _POSTERIORDB[name]
    data = _read(root / "posteriordb" / folder / "data.json")
    data = {k: np.array(v, float) if isinstance(v, list) else v for k, v in data.items()}
    rows: dict[str, list[tuple[float, float]]] = {}
    parameters = _read(root / "posteriordb" / folder / "reference.json")["parameters"]
    for parameter, row in parameters.items():
        rows.setdefault(parameter.split("[")[0], []).append((row["mean"], row["sd"]))
    reference = {site: (np.array(v)[:, 0], np.array(v)[:, 1]) for site, v in rows.items()}
    return Posterior(model, arguments(data), reference)


def errors(posterior: Posterior, draws: dict[str, Any]) -> tuple[float, float]:
    """The largest error of a mean, in reference sds, and the largest relative error of an sd."""
    mean_errors, sd_errors = [], []
    for site, (mean, sd) in posterior.reference.items():
        values = np.asarray(draws[site], float).reshape(-1, len(mean))
        mean_errors.extend(np.abs(values.mean(0) - mean) / sd)
        sd_errors.extend(np.abs(values.std(0) / sd - 1))
    return float(np.max(mean_errors)), float(np.max(sd_errors))


def _load_german_credit(folder: Path, is_sparse: bool) -> Posterior:
    table = np.loadtxt(folder / "german.data-numeric")
    features = (table[:, :-1] - table[:, :-1].mean(0)) / table[:, :-1].std(0)
    features = np.column_stack([features, np.ones(len(table))])
    sites = _read(folder / f"reference_{'sparse_' * is_sparse}logistic.json")
    reference = {site: (np.ravel(row["mean"]), np.ravel(row["sd"])) for site, row in sites.items()}
    return Posterior(
        sparse_german_credit if is_sparse else german_credit,
        (features, table[:, -1] - 1),
        reference,
    )


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
