"""Statistical assertions. Each fails a right sampler about once in 10,000 times."""

import contextlib
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

FALSE_ALARM_RATE = 1e-4
KEY = jax.random.key(0)


def standard_normal(x):
    return -0.5 * jnp.sum(x**2)


def assert_follows(samples, distribution):
    """Kolmogorov-Smirnov, for independent samples."""
    p = stats.kstest(np.asarray(samples, float).ravel(), distribution.cdf).pvalue
    assert p > FALSE_ALARM_RATE, f"p = {p:.2g}"


def assert_count(count, trials, probability):
    p = stats.binomtest(int(count), trials, probability).pvalue
    assert p > FALSE_ALARM_RATE, f"{count} against {trials * probability:.1f} expected"


def assert_frequencies(indices, probabilities):
    """Chi-square. Rare indices are pooled with the next likeliest until a bin expects about 20."""
    indices = np.asarray(indices).ravel()
    assert indices.min() >= 0, "a draw failed"
    counts = np.bincount(indices, minlength=len(probabilities))
    assert not counts[probabilities == 0].any(), "an impossible index was drawn"
    if np.count_nonzero(probabilities) == 1:
        # The check above is then exact.
        return
    order = np.argsort(-probabilities, kind="stable")[: np.count_nonzero(probabilities)]
    expected = probabilities[order] / probabilities.sum() * len(indices)
    starts = np.minimum(np.cumsum(expected) - expected, len(indices) - 20)
    _, bins = np.unique(starts // 20, return_inverse=True)
    if not bins.max():
        # Not an assertion, which a test that expects a rejection would take for one.
        raise ValueError(f"{len(indices)} draws fill only one bin, so any frequencies would pass")
    p = stats.chisquare(np.bincount(bins, counts[order]), np.bincount(bins, expected)).pvalue
    assert p > FALSE_ALARM_RATE, f"chi-square p = {p:.2g}"


def assert_mean(values, expected):
    """Values are chain x draw x ...; the error comes from the spread of the chains' means."""
    means = np.asarray(values, float).mean(1)
    t = (means.mean(0) - expected) / stats.sem(means)
    limit = stats.t.isf(FALSE_ALARM_RATE / 2 / np.size(t), len(means) - 1)
    assert np.all(np.abs(t) < limit), f"mean {means.mean(0)}, expected {expected}, t = {t}"


def assert_moments(draws, mean, covariance):
    """The means and all joint second moments of draws shaped chain x draw x dimension."""
    offsets = np.asarray(draws, float) - mean
    assert_mean(offsets, 0)
    assert_mean(offsets[..., None] * offsets[..., None, :], covariance)


def autoregressive(seed, shape, correlation):
    """Stationary standard normal chains, chain x draw x ...."""
    draws = np.random.default_rng(seed).standard_normal(shape)
    for t in range(1, shape[1]):
        draws[:, t] = correlation * draws[:, t - 1] + (1 - correlation**2) ** 0.5 * draws[:, t]
    return draws.astype(np.float32)


def collectives(function, *arguments):
    """The exchanges between devices in the compiled function."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return re.findall(r" (all-\w[\w-]*|collective-[\w-]+|reduce-scatter)\(", text)


@contextlib.contextmanager
def compilations():
    """The names of the programs that are compiled inside the block."""
    # An earlier run that raised may have left programs compiling.
    for thread in threading.enumerate():
        if thread.name.startswith("jaxsample-compiler"):
            thread.join()
    names = []

    def listen(event, duration, fun_name=None, **details):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
