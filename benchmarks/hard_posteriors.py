"""Hierarchical, large and stiff posteriors, sampled as they are written, from a cold start.

The models come with their data, in `hard/models.py` of the folder that JAXSAMPLE_DATA names.
"""

import functools
import math
import runpy
from typing import Any

import jax
import numpy as np

import jaxsample as js
from benchmarks.harness import in_new_process, print_header, print_row, require, timed
from benchmarks.posteriors import Posterior, data_folder, errors

MOST_MEAN_ERROR, MOST_SD_ERROR = 0.15, 0.2
_MOST_SECONDS = 75
_MOST_ELEMENTS = 200


def run() -> None:
    if data_folder() is None:
        print("Skipped: JAXSAMPLE_DATA does not name the folder of real data.")
        return
    columns = ("s", "ESS", "gradients per ESS")
    print_header("Posterior", *columns, *(f"NumPyro: {each}" for each in columns), "ESS/s ratio")
    ratios = []
    for name in _models()["NAMES"]:
        runs = [in_new_process(f, name, timeout=_MOST_SECONDS) for f in (by_default, by_numpyro)]
        ratio = ""
        if all(runs) and runs[0][1]:
            ratios.append(runs[0][1] / runs[0][0] / (runs[1][1] / runs[1][0]))
            ratio = f"{ratios[-1]:.1f}x"
        print_row(name, *_cells(runs[0]), *_cells(runs[1]), ratio)
    print(f"\nGeometric mean of {len(ratios)}: {np.exp(np.log(ratios).mean()):.0f}x")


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
    steps = result.num_chains * result.num_draws
    return seconds, _least_ess(result.draws), steps * float(result.tuning.num_leapfrog_steps)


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
