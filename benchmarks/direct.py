"""Direct sampling, estimation and resampling, against NumPy, SciPy and BlackJAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special, stats
from scipy.stats import sampling

import jaxsample as js
from benchmarks.harness import (
    beside,
    in_new_process,
    is_installed,
    peak_megabytes,
    print_header,
    print_row,
    race,
    require,
    timed,
)

N = 10**7
# Contenders by name, each a function of a seed; and the check of their outputs.
Race = tuple[dict[str, Callable[[int], Any]], Callable[[Any], None]]
key, rng = jax.random.key, np.random.default_rng


def bell(x: jax.Array) -> jax.Array:
    return jnp.exp(-(x**2))


def inverse_cdf(n: int) -> Race:
    def ours(seed: int) -> jax.Array:
        return js.direct.inverse_cdf(key(seed), lambda u: -jnp.log1p(-u) / 2, n)

    def numpy(seed: int) -> np.ndarray:
        return -np.log1p(-rng(seed).random(n, "f")) / 2

    return {"ours": ours, "NumPy": numpy}, _follows(stats.expon(scale=0.5))


def rejection(n: int) -> Race:
    def ours(seed: int) -> jax.Array:
        proposal = dist.Uniform(-3.0, 3.0)
        return js.direct.rejection(key(seed), lambda x: -(x**2), proposal, n, np.log(6)).samples

    def numpy(seed: int) -> np.ndarray:
        generator, samples, count = rng(seed), np.empty(n, "f"), 0
        while count < n:
            x = 6 * generator.random(2**16, "f") - 3
            accepted = x.compress(generator.random(2**16, "f") < np.exp(-x * x))[: n - count]
            samples[count : count + len(accepted)] = accepted
            count += len(accepted)
        return samples

    return {"ours": ours, "NumPy": numpy}, _follows(stats.norm(scale=0.5**0.5))


def integrate(n: int) -> Race:
    def ours(seed: int) -> tuple[Any, Any]:
        result = js.estimate.integrate(key(seed), bell, 0, 1, n)
        return result.value, result.stderr

    def numpy(seed: int) -> tuple[Any, Any]:
        x = rng(seed).random(n, "f")
        values = np.exp(-x * x)
        return values.mean(), values.std() / n**0.5

    return {"ours": ours, "NumPy": numpy}, _estimates(np.pi**0.5 / 2 * special.erf(1))


def importance(n: int) -> Race:
    def ours(seed: int) -> tuple[Any, Any]:
        result = js.estimate.importance(
            key(seed), bell, dist.Normal(0.0, 1.0), dist.Normal(0.0, 2.0), n
        )
        return result.value, result.stderr

    def numpy(seed: int) -> tuple[Any, Any]:
        x = 2 * rng(seed).standard_normal(n, "f")
        squares = x * x
        weights = 2 * np.exp(-0.375 * squares)
        terms = np.exp(-squares) * weights
        require(weights.sum() ** 2 / (weights @ weights) > n / 2, "the ESS is low")
        return terms.mean(), terms.std() / n**0.5

    return {"ours": ours, "NumPy": numpy}, _estimates(3**-0.5)


def from_density(n: int, builds_once: bool = False) -> Race:
    class Density:
        def pdf(self, x: float) -> float:
            return np.exp(-x * x)

    def our_table() -> Any:
        return js.direct.from_density(lambda x: -(x**2))

    def their_table() -> Any:
        return sampling.NumericalInversePolynomial(Density(), center=0, u_resolution=1e-6)

    ours, theirs = (functools.cache(f) if builds_once else f for f in (our_table, their_table))
    return {
        "ours": lambda seed: ours().sample(key(seed), n),
        "SciPy": lambda seed: theirs().rvs(n, random_state=rng(seed)),
    }, _follows(stats.norm(scale=0.5**0.5))


def alias_table(n: int) -> Race:
    logits = rng(0).standard_normal(1000)
    p = special.softmax(logits)

    def ours(seed: int) -> jax.Array:
        return js.direct.alias_table(logits).sample(key(seed), n)

    def scipy(seed: int) -> np.ndarray:
        return sampling.DiscreteAliasUrn(p, random_state=rng(seed)).rvs(n)

    def check(draws: Any) -> None:
        require(
            stats.chisquare(np.bincount(draws, minlength=1000), n * p).pvalue > 1e-6, "wrong counts"
        )

    return {"ours": ours, "SciPy": scipy}, check


def truncated_normal(n: int) -> Race:
    def ours(seed: int) -> jax.Array:
        return js.direct.truncated_normal(key(seed), 1.0, 4.0, n)

    peer = stats.truncnorm(1, 4)
    return {"ours": ours, "SciPy": lambda seed: peer.rvs(n, rng(seed))}, _follows(peer)


def sobol(n: int) -> Race:
    power = round(np.log2(n / 10))

    def check(points: Any) -> None:
        require(np.abs(np.asarray(points).mean(0, float) - 0.5).max() < 1e-6, "uneven points")

    return {
        "ours": lambda seed: js.qmc.sobol(key(seed), 2**power, 10),
        "SciPy": lambda seed: stats.qmc.Sobol(10, seed=seed).random_base2(power),
    }, check


def resample(n: int) -> Race:
    host = rng(0).standard_normal(n // 10, "f")
    size, log_weights = len(host), jnp.asarray(host)
    expected = size * special.softmax(host.astype(float))

    def numpy(seed: int) -> np.ndarray:
        # Counting the ends is several times faster than `searchsorted`.
        sums = np.cumsum(np.exp(host - host.max()), dtype=float)
        sums *= size / sums[-1]
        sums += rng(seed).random()
        return np.bincount(sums.astype(int), minlength=size)[:size].cumsum()

    contenders = {
        "ours": lambda seed: js.weights.resample(key(seed), log_weights).indices,
        "NumPy": numpy,
    }
    if is_installed("blackjax"):
        from blackjax.smc.resampling import systematic

        peer = jax.jit(lambda key, log_weights: systematic(key, jax.nn.softmax(log_weights), size))
        contenders["BlackJAX"] = lambda seed: peer(key(seed), log_weights)

    def check(indices: Any) -> None:
        # The margin is for BlackJAX, whose running sum is in float32.
        require(
            np.abs(np.bincount(indices, minlength=size) - expected).mean() < 0.7, "wrong counts"
        )

    return contenders, check


JOBS = {
    "Inverse CDF": inverse_cdf,
    "Rejection, accepting 30%": rejection,
    "`integrate`": integrate,
    "`importance`": importance,
    "`from_density`, once built": functools.partial(from_density, builds_once=True),
    "`from_density`, with its set-up": from_density,
    "Alias table of 1,000, with its set-up": alias_table,
    "Truncated normal": truncated_normal,
    "Sobol, 10 dimensions": sobol,
    "Systematic resampling, a tenth as many": resample,
}


def run() -> None:
    print_header("Job", "jaxsample, ms", "Compile, s", "Peers, ms")
    for name, job in JOBS.items():
        timings = race(*job(N), rounds=3 if job is truncated_normal else 9, burst_seconds=0.05)
        print_row(name, *beside(timings))


def sizes() -> None:
    print_header("Job", "Size", "Time, s", "Peak MB")
    for name, job in JOBS.items():
        count = 100 * N if job in (integrate, importance) else 10 * N
        seconds, megabytes = in_new_process(measure, name, count)
        print_row(name, f"{count:.0e}", f"{seconds:.2f}", f"{megabytes:,.0f}")


def measure(name: str, count: int) -> tuple[float, float]:
    contenders, check = JOBS[name](count)
    timed(contenders["ours"], 0)
    output, seconds = timed(contenders["ours"], 1)
    megabytes = peak_megabytes()
    check(output)
    return seconds, megabytes


def _follows(distribution: Any) -> Callable[[Any], None]:
    def check(draws: Any) -> None:
        some = np.asarray(draws)[:: len(draws) // 10**5]
        require(stats.kstest(some, distribution.cdf).pvalue > 1e-6, "the draws have another law")

    return check


def _estimates(truth: float) -> Callable[[Any], None]:
    def check(estimate: tuple[Any, Any]) -> None:
        require(abs(estimate[0] - truth) < 6 * estimate[1] < 0.01, f"{estimate} is not {truth}")

    return check
