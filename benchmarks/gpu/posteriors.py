"""Effective draws per second on real posteriors, and the wait for the first of them."""

import math
from collections.abc import Iterator

import jax
import numpy as np

import jaxsample as js
from benchmarks import efficiency, posteriors
from benchmarks.harness import in_new_process, is_installed, require, timed
from benchmarks.peers import Peers, Sampler
from benchmarks.posteriors import Posterior

HEADINGS = ("Posterior", "jaxsample, ESS/s", "Run, s", "Best NUTS", "Best ChEES")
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
    ours, peers = efficiency.our_sampler(posterior, []), Peers(posterior)
    nuts = {
        metric: peers.nuts(metric == "dense", few, vectorised=True, num_warmup=_NUTS_WARMUP)
        for metric in ("diagonal", "dense")
    }
    counts = (few, 4 * few) if is_installed("blackjax") else ()
    chees = {f"{count:,} chains": peers.chees(count) for count in counts}
    for sampler in (ours, *nuts.values(), *chees.values()):
        _least_ess(posterior, sampler(0, 0))
    yield None

    runs = [_rate(posterior, ours, seed, math.inf) for seed in (1, 2, 3)]
    require(all(rate for rate, _ in runs), "the draws do not match the reference")
    rate, seconds = np.median(runs, axis=0)
    cells = (_best(posterior, settings, rate) for settings in (nuts, chees))
    yield name, f"{rate:,.0f}", f"{seconds:.3f}", *cells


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
        return f"{rate:,.0f} ({label}; {our_rate / rate:,.1f}x)"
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
