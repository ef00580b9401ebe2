"""The default call on real posteriors."""

import math
import sys
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxsample as js
from benchmarks import posteriors
from benchmarks.harness import (
    in_fresh_pymc,
    in_new_process,
    is_installed,
    print_header,
    print_row,
    require,
    timed,
)
from benchmarks.peers import Peers, Sampler, chees_draws, nuts_draws
from benchmarks.posteriors import Posterior

_ROUNDS = 5
# A run that would lose even with this ESS per draw is cut short.
_MOST_ESS_PER_DRAW = 1.2
# A setting that needs longer is timed only once.
_SLOW_SECONDS = 8.0
# A first answer that takes longer counts as taking this long.
_LONGEST_START = 25.0


def ess_per_second() -> None:
    print_header(
        "Posterior",
        "jaxsample, ESS/s",
        "Run, s",
        "Compile, s",
        "Best NUTS",
        "Ratio",
        "Best ChEES",
        "Ratio",
    )
    ratios: dict[str, list[float]] = {"NUTS": [], "ChEES": []}
    for name, posterior in _posteriors():
        our_draws: list[dict[str, jax.Array]] = []
        ours, peers = our_sampler(posterior, our_draws), Peers(posterior)
        first_seconds = timed(ours, 99, math.inf)[1]
        best = {"NUTS": _best_nuts(posterior, peers)}
        if is_installed("blackjax"):
            best["ChEES"] = _best_chees(posterior, peers)
        our_runs, rates = [], {peer: [] for peer in best}
        for seed in range(1, _ROUNDS + 1):
            our_runs.append(_rate(posterior, ours, seed))
            for peer, (_, sampler, pilot, seconds) in best.items():
                is_slow = seconds > _SLOW_SECONDS
                rates[peer].append(pilot if is_slow else _rate(posterior, sampler, seed)[0])
        _require_reference(posterior, our_draws)
        our_rate, our_seconds = np.median(our_runs, axis=0)
        cells = []
        for peer, found in ratios.items():
            if peer not in best:
                cells += ["skipped", ""]
                continue
            found.append(our_rate / np.median(rates[peer]))
            cells += [f"{np.median(rates[peer]):,.1f} ({best[peer][0]})", f"{found[-1]:,.1f}x"]
        print_row(
            name,
            f"{our_rate:,.0f}",
            f"{our_seconds:.3f}",
            f"{first_seconds - our_seconds:.0f}",
            *cells,
        )
        jax.clear_caches()
    for peer, found in ratios.items():
        if found:
            print(
                f"\nOver {peer}: geometric mean {np.exp(np.mean(np.log(found))):.1f}x, "
                f"median {np.median(found):.1f}x, least {min(found):.1f}x."
            )


def diagnostics_cost() -> None:
    from jaxsample.mcmc._driver import run, stores

    print_header("Posterior", "Sampling, ms", "Verdict, ms", "`summary()`, ms")
    verdicts = []

    def clocked(function: Any) -> Any:
        def call(*args: Any, **keywords: Any) -> Any:
            jax.block_until_ready(args)
            output, seconds = timed(lambda: function(*args, **keywords))
            verdicts.append(seconds)
            return output

        return call

    screening = mock.patch.object(stores, "screened_history", clocked(stores.screened_history))
    judging = mock.patch.object(run, "judge_run", clocked(run.judge_run))
    for name, posterior in _posteriors():
        target, rows = js.from_numpyro(posterior.model, *posterior.args), []
        for seed in range(_ROUNDS):
            verdicts.clear()
            with screening, judging:
                result, seconds = timed(js.mcmc.sample, jax.random.key(seed), target)
            result.summary()
            rows.append((seconds - sum(verdicts), sum(verdicts), timed(result.summary)[1]))
        print_row(name, *(f"{1e3 * seconds:.0f}" for seconds in np.median(rows, axis=0)))


def cold_start() -> None:
    peers = ["NumPyro", "NumPyro inside one `jit`", *["PyMC with nutpie"] * is_installed("nutpie")]
    print_header("Posterior", *(f"{name}, s" for name in ("jaxsample", *peers)))
    ratios = []
    for name, _ in _posteriors():
        own, found = [], {}
        for method in ("vectorized", "sequential", "jit"):
            own.append(in_new_process(first_result, name, "jaxsample"))
            found[method] = in_new_process(first_result, name, method, timeout=_LONGEST_START + 5)
        if len(peers) > 2:
            found["pymc"] = in_fresh_pymc(nutpie_result, name, timeout=_LONGEST_START + 8)
        vectorised, sequential, *rest = (min(t or math.inf, _LONGEST_START) for t in found.values())
        ours, times = np.median(own), np.array([min(vectorised, sequential), *rest])
        ratios.append(times / ours)
        cells = (f"{'over ' * int(t == _LONGEST_START)}{t:.1f} ({t / ours:.1f}x)" for t in times)
        print_row(name, f"{ours:.1f}", *cells)
    if ratios:
        print_row("Geometric mean", "", *(f"{r:.1f}x" for r in np.exp(np.log(ratios).mean(0))))


def nutpie_result(name: str) -> float:
    """`first_result` for PyMC's model, by nutpie's 4 chains x (400 + 1,000) on all cores."""
    import nutpie
    import pymc
    from arviz_stats import summary

    from benchmarks import pymc_models

    posterior = posteriors.load(name)
    data = [np.asarray(x, float) if np.ndim(x) else x for x in posterior.args]

    def run() -> Any:
        with pymc.Model() as model:
            getattr(pymc_models, name)(*data)
        compiled = nutpie.compile_pymc_model(model)
        trace = nutpie.sample(compiled, chains=4, tune=400, seed=0, progress_bar=False)
        print(summary(trace))
        return trace

    trace, seconds = timed(run)
    draws = {site: trace.posterior[site].values for site in posterior.reference}
    require(posteriors.errors(posterior, draws)[0] < 0.3, "PyMC's model has another posterior")
    return seconds


def first_result(name: str, method: str) -> float:
    """Seconds from the model to its printed summary, in a process that has compiled nothing."""
    from numpyro.diagnostics import print_summary
    from numpyro.infer import MCMC, NUTS

    posterior, sample, from_numpyro = posteriors.load(name), js.mcmc.sample, js.from_numpyro
    sizes = {"num_warmup": 1000, "num_samples": 1000}

    def nuts(key: jax.Array, **settings: Any) -> MCMC:
        mcmc = MCMC(NUTS(posterior.model), **sizes, **settings)
        mcmc.run(key, *posterior.args)
        return mcmc

    def run(key: jax.Array) -> Any:
        if method == "jaxsample":
            result = sample(key, from_numpyro(posterior.model, *posterior.args))
            print(result)
            return result
        if method == "jit":
            keys = jax.random.split(key, 4)
            draws = jax.lax.map(lambda key: nuts(key, progress_bar=False).get_samples(), keys)
            return print_summary(draws)
        # With its bar, NumPyro compiles sequential chains once rather than four times.
        has_bar = method == "sequential"
        return nuts(key, num_chains=4, chain_method=method, progress_bar=has_bar).print_summary()

    result, seconds = timed(run, jax.block_until_ready(jax.random.key(0)))
    if method == "jaxsample":
        require(result.ok, str(result.problems))
        _require_reference(posterior, [result.draws])
    return seconds


def _posteriors() -> Iterator[tuple[str, Posterior]]:
    if posteriors.data_folder() is None:
        print_row("skipped: JAXSAMPLE_DATA does not name the folder of real data")
        return
    for name in posteriors.NAMES:
        yield name, posteriors.load(name)


def our_sampler(posterior: Posterior, kept: list[dict[str, jax.Array]], **sizes: int) -> Sampler:
    target = js.from_numpyro(posterior.model, *posterior.args)

    def run(seed: int, limit: float) -> dict[str, jax.Array]:
        result = js.mcmc.sample(jax.random.key(seed), target, progress=False, **sizes)
        require(result.ok, str(result.problems))
        kept.append(result.draws)
        return result.draws

    return run


def _require_reference(posterior: Posterior, runs: list[dict[str, jax.Array]]) -> None:
    """Only the pooled sds must be within 5%: one right run in forty is not, in eight schools."""
    mean_error, sd_error = np.max([posteriors.errors(posterior, draws) for draws in runs], axis=0)
    pooled = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *runs)
    require(
        mean_error < 0.06 and sd_error < 0.1 and posteriors.errors(posterior, pooled)[1] < 0.05,
        "the draws do not match the reference",
    )


def _rate(
    posterior: Posterior, sampler: Sampler, seed: int, limit: float = math.inf
) -> tuple[float, float]:
    """The smallest bulk or tail ESS per second, by ArviZ, and the seconds."""
    from arviz_stats.base import array_stats

    draws, seconds = timed(sampler, seed, limit)
    if draws is None:
        return 0.0, seconds
    sizes = [
        array_stats.ess(np.asarray(draws[site], float), 0, 1, **method)
        for site in posterior.reference
        for method in ({"method": "bulk"}, {"method": "tail", "prob": (0.05, 0.95)})
    ]
    return float(np.nan_to_num(min(map(np.min, sizes)))) / seconds, seconds


Choice = tuple[str, Sampler, float, float]


def _pilot(
    posterior: Posterior, label: str, sampler: Sampler, num_draws: int, best: Choice | None
) -> Choice:
    """The better of `best` and this setting, which gets two seeds unless it is slow."""
    began = time.perf_counter()
    jax.block_until_ready(sampler(0, 0))
    limit = math.inf if best is None else _MOST_ESS_PER_DRAW * num_draws / max(best[2], 1e-9)
    rate, seconds = _rate(posterior, sampler, 0, limit)
    if rate and seconds < _SLOW_SECONDS:
        rate, seconds = max((rate, seconds), _rate(posterior, sampler, 100, limit))
    elapsed = time.perf_counter() - began
    print(f"    {label}: {rate:,.1f} ESS/s (found in {elapsed:.0f} s)", file=sys.stderr)
    return (label, sampler, rate, seconds) if best is None or rate > best[2] else best


def _best_nuts(posterior: Posterior, peers: Peers) -> Choice:
    best = None
    for num_chains, vectorised in ((4, False), (16, True)):
        num_draws = num_chains * nuts_draws(num_chains)
        for dense in (True, False):
            label = (
                f"{'dense' if dense else 'diagonal'}, {'vectorised' if vectorised else 'in turn'}"
            )
            sampler = peers.nuts(dense, num_chains, vectorised)
            best = _pilot(posterior, label, sampler, num_draws, best)
    return best


def _best_chees(posterior: Posterior, peers: Peers) -> Choice:
    """More chains are tried for as long as they help, then each other setting in turn."""
    best, chosen = None, {}

    def helps(**changes: Any) -> bool:
        nonlocal best, chosen
        settings = chosen | changes
        label, count = ", ".join(f"{k} {v}" for k, v in settings.items()), settings["num_chains"]
        best = _pilot(posterior, label, peers.chees(**settings), count * chees_draws(count), best)
        chosen = settings if best[0] == label else chosen
        return best[0] == label

    for num_chains in (8, 32, 128, 512):
        if not helps(num_chains=num_chains) or best[3] > 2 * _SLOW_SECONDS:
            break
    for name, value in (("acceptance", 0.8), ("num_warmup", 200), ("rate", 0.25)):
        if best[3] < _SLOW_SECONDS:
            helps(**{name: value})
    return best
