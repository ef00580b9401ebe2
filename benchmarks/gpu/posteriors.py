"""Effective draws per second on real posteriors, and the wait for the first of them."""

import math
from collections.abc import Iterator

import jax
import numpy as np

import jaxsample as js
from benchmarks import efficiency, posteriors
from benchmarks.harness import in_new_process, is_installed, require, timed
from benchmarks.peers import Peers, Sampler, chees_draws
from benchmarks.posteriors import Posterior

HEADINGS = ("Posterior, ESS/s", "By default", "As large as ChEES", "Best NUTS", "Best ChEES")
FIRST_HEADINGS = ("First answer", "jaxsample, s", "NumPyro, 4 chains, s")
# Those on which ChEES-HMC mixes well.
NAMES = ("eight_schools", "autoregression", "german_credit", "garch")
_PEER_SECONDS = 8.0
_NUTS_WARMUP = 256
_MOST_MEAN_ERROR, _MOST_SD_ERROR = 0.06, 0.1


def ess_per_second(name: str, shrink: int) -> Iterator[tuple[str, ...] | None]:
    if posteriors.data_folder() is None:
        yield from (None, (name, "skipped: no JAXSAMPLE_DATA"))
        return
    posterior, few = posteriors.load(name), max(1024 // shrink, 16)
    large = {"num_chains": 4 * few, "num_draws": chees_draws(4 * few)}
    ours = [efficiency.our_sampler(posterior, [], **sizes) for sizes in ({}, large)]
    peers = Peers(posterior)
    nuts = {
        metric: peers.nuts(metric == "dense", few, vectorised=True, num_warmup=_NUTS_WARMUP)
        for metric in ("diagonal", "dense")
    }
    counts = (few, 4 * few) if is_installed("blackjax") else ()
    chees = {f"{count:,} chains": peers.chees(count) for count in counts}
    for sampler in (*ours, *nuts.values(), *chees.values()):
        _least_ess(posterior, sampler(0, 0))
    yield None

    runs = [[_rate(posterior, each, seed, math.inf) for seed in (1, 2, 3)] for each in ours]
    require(np.all(runs), "the draws do not match the reference")
    medians = np.median(runs, axis=1)
    own = (f"{rate:,.0f} in {seconds:.3f} s" for rate, seconds in medians)
    yield name, *own, *(_best(posterior, each, medians[1, 0]) for each in (nuts, chees))


def first_answer(name: str) -> tuple[str, ...]:
    if posteriors.data_folder() is None:
        return name, "skipped: no JAXSAMPLE_DATA"
    methods = ("jaxsample", "vectorized")
    return name, *(f"{in_new_process(efficiency.first_result, name, m):.1f}" for m in methods)


def _best(posterior: Posterior, settings: dict[str, Sampler], our_rate: float) -> str:
    if not settings:
        return "skipped"
    runs = {label: _rate(posterior, run, 1, _PEER_SECONDS) for label, run in settings.items()}
    label = max(runs, key=runs.__getitem__)
    rate, seconds = runs[label]
    if rate:
        return f"{rate:,.0f} in {seconds:.2f} s ({label}; {our_rate / rate:,.1f}x)"
    return f"over {_PEER_SECONDS:.0f} s" if seconds > _PEER_SECONDS else "did not converge"


def _rate(posterior: Posterior, sampler: Sampler, seed: int, limit: float) -> tuple[float, float]:
    """ESS per second, which is 0 for late or wrong draws, and the seconds."""
    draws, seconds = timed(sampler, seed, limit)
    if draws is None:
        return 0.0, seconds
    mean_error, sd_error = posteriors.errors(posterior, draws)
    is_right = mean_error < _MOST_MEAN_ERROR and sd_error < _MOST_SD_ERROR
    return is_right * _least_ess(posterior, draws) / seconds, seconds


def _least_ess(posterior: Posterior, draws: dict[str, jax.Array]) -> float:
    judged = {site: draws[site] for site in posterior.reference}
    sizes = jax.tree.leaves((js.diagnostics.ess_bulk(judged), js.diagnostics.ess_tail(judged)))
    return float(np.nan_to_num(min(map(np.min, jax.device_get(sizes)))))
