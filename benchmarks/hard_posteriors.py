"""Hierarchical, large and stiff posteriors, sampled as they are written, from a cold start.

The models come with their data, in `hard/models.py` of the folder that JAXSAMPLE_DATA names.
"""

import functools
import math
import runpy
from typing import Any

import jax
import numpy as np
import scipy.signal

import jaxsample as js
from benchmarks.harness import (
    in_fresh_pymc,
    in_new_process,
    is_installed,
    peak_megabytes,
    print_header,
    print_row,
    require,
    timed,
)
from benchmarks.posteriors import Posterior, data_folder, errors

MOST_MEAN_ERROR, MOST_SD_ERROR = 0.15, 0.2
_IN_PYMC, _ADAPTATIONS = ("radon", "election", "traffic", "volatility"), ("diag", "low_rank")
_MOST_SECONDS = 100
_MOST_ELEMENTS = 200


def run() -> None:
    columns = ("s", "ESS", "gradients per ESS")
    peers = [f"{peer}: {each}" for peer in ("NumPyro", "nutpie") for each in (*columns, "ratio")]
    print_header("Posterior", *columns, *peers)
    for name in _names():
        print_row(*row(name))


def row(name: str) -> list[str]:
    """nutpie counts at its better metric. A ratio is of ESS per second."""
    ours, *peers = (
        in_new_process(f, name, timeout=_MOST_SECONDS) for f in (by_default, by_numpyro)
    )
    if name in _IN_PYMC and is_installed("nutpie"):
        tries = (in_fresh_pymc(by_nutpie, name, m, timeout=_MOST_SECONDS) for m in _ADAPTATIONS)
        peers.append(max(tries, key=_rate))
    cells = [name, *_cells(ours)]
    for peer in peers:
        cells += [*_cells(peer), f"{_rate(ours) / _rate(peer):.1f}x" if _rate(peer) else ""]
    return cells


def five_keys() -> None:
    print_header("Posterior", "ok", "Worst mean, in sds", "Worst sd", "Gradients per ESS")
    for name in _names():
        posterior, found = load(name), []
        target = js.from_numpyro(posterior.model, *posterior.args)
        for seed in range(5):
            result = js.mcmc.sample(jax.random.key(seed), target, progress=False)
            cost = _gradients(result) / _least_ess(result.draws)
            found.append((bool(result.ok), *errors(posterior, result.draws), cost))
        ok, mean, sd, cost = np.transpose(found)
        costs = f"{cost.min():.0f} to {cost.max():.0f}"
        print_row(name, f"{ok.sum():.0f}", f"{mean.max():.2f}", f"{sd.max():.0%}", costs)


def long_paths() -> None:
    print_header("Steps of volatility", "s", "Peak MB")
    for length in (10_000, 40_000) * bool(_names()):
        print_row(f"{length:,}", *(f"{x:,.0f}" for x in in_new_process(on_long_path, length)))


def on_long_path(length: int) -> tuple[float, float]:
    """A quick look at simulated returns."""
    shocks, noise = np.random.default_rng(0).standard_normal((2, length))
    returns = noise * np.exp(scipy.signal.lfilter([0.2], [1, -0.97], shocks) / 2)
    target = js.from_numpyro(_models()["volatility"], {"y": returns})
    result, seconds = timed(lambda: js.mcmc.sample(jax.random.key(0), target, ess=400))
    require(result.ok, str(result.problems))
    return seconds, peak_megabytes()


def load(name: str) -> Posterior:
    model, data, sites = _models()["load"](name)
    reference = {site: (np.ravel(row["mean"]), np.ravel(row["sd"])) for site, row in sites.items()}
    return Posterior(model, (data,), reference)


def by_default(name: str) -> tuple[float, float, float]:
    """Seconds to the printed result, the least bulk ESS, and the gradients after warm-up.

    A result that is not `ok` counts as an ESS of 0.
    """
    posterior, sample, from_numpyro = load(name), js.mcmc.sample, js.from_numpyro

    def fit(key: jax.Array) -> js.mcmc.Result:
        print(result := sample(key, from_numpyro(posterior.model, *posterior.args)))
        return result

    result, seconds = timed(fit, jax.block_until_ready(jax.random.key(0)))
    mean_error, sd_error = errors(posterior, result.draws)
    if not result.ok:
        return seconds, 0.0, math.nan
    require(mean_error < MOST_MEAN_ERROR and sd_error < MOST_SD_ERROR, "the draws are off")
    return seconds, _least_ess(result.draws), _gradients(result)


def by_numpyro(name: str) -> tuple[float, float, float]:
    """The same for 4 chains in turn x (1,000 + 1,000), whatever their errors, with no summary."""
    from numpyro.infer import MCMC, NUTS

    posterior = load(name)
    # With its bar, NumPyro compiles sequential chains once rather than four times.
    sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
    mcmc = MCMC(NUTS(posterior.model), **sizes, chain_method="sequential")

    def fit(key: jax.Array) -> Any:
        mcmc.run(key, *posterior.args, extra_fields=("num_steps",))
        return mcmc.get_samples(group_by_chain=True)

    draws, seconds = timed(fit, jax.block_until_ready(jax.random.key(0)))
    return seconds, _least_ess(draws), float(mcmc.get_extra_fields()["num_steps"].sum())


def by_nutpie(name: str, adaptation: str) -> tuple[float, float, float]:
    """The same for 4 chains x (400 + 1,000) on all cores."""
    import nutpie
    import pymc

    from benchmarks import pymc_hard_models

    def fit() -> Any:
        with pymc.Model() as model:
            getattr(pymc_hard_models, name)(*load(name).args)
        settings = {"chains": 4, "tune": 400, "seed": 0, "progress_bar": False}
        return nutpie.sample(nutpie.compile_pymc_model(model), adaptation=adaptation, **settings)

    trace, seconds = timed(fit)
    draws = {site: values.values for site, values in trace.posterior.items()}
    return seconds, _least_ess(draws), float(trace.sample_stats["n_steps"].sum())


def _gradients(result: js.mcmc.Result) -> float:
    return result.num_chains * result.num_draws * float(result.tuning.num_leapfrog_steps)


def _rate(run: tuple[float, float, float] | None) -> float:
    return run[1] / run[0] if run else 0.0


def _names() -> list[str]:
    if data_folder() is None:
        print_row("skipped: JAXSAMPLE_DATA does not name the folder of real data")
        return []
    return _models()["NAMES"]


def _cells(run: tuple[float, float, float] | None) -> tuple[str, ...]:
    if run is None:
        return f"over {_MOST_SECONDS}", "", ""
    seconds, ess, gradients = run
    if not ess:
        return f"{seconds:.1f}", "not ok", ""
    return f"{seconds:.1f}", f"{ess:,.0f}", f"{gradients / ess:,.0f}"


def _least_ess(draws: dict[str, Any]) -> float:
    """By ArviZ, over evenly spaced elements of each site."""
    from arviz_stats.base import array_stats

    sites = (np.asarray(site).reshape(*site.shape[:2], -1) for site in draws.values())
    some = np.concatenate([x[..., :: 1 + x.shape[-1] // _MOST_ELEMENTS] for x in sites], -1)
    return float(np.nanmin(array_stats.ess(some, chain_axis=0, draw_axis=1)))


@functools.cache
def _models() -> dict[str, Any]:
    folder = data_folder()
    assert folder is not None
    return runpy.run_path(str(folder / "hard" / "models.py"))
