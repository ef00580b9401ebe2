"""Autocorrelation, effective sample size and Monte Carlo standard errors."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxsample._core.numerics.float64 import keeps_float64
from jaxsample._core.numerics.namespace import namespace_of
from jaxsample.diagnostics._quantities import (
    Chains,
    as_draws,
    for_each_quantity,
    is_constant,
    split_chains,
    standardise,
)
from jaxsample.diagnostics._ranks import normal_scores, quantile, sort

TAIL_PROBABILITY = 0.05
# Shorter chains have too few lags for Geyer's estimator.
FEWEST_DRAWS = 12


@keeps_float64
def autocorrelation(draws: PyTree) -> PyTree:
    """Each chain's autocorrelation at every lag, shaped chain x lag x ...."""
    return for_each_quantity(_autocorrelation, as_draws(draws, minimum=2))


@keeps_float64
def ess_bulk(draws: PyTree) -> PyTree:
    """The effective sample size of the rank-normalised draws. A constant counts every draw."""
    return for_each_quantity(_ess_bulk, as_draws(draws))


@keeps_float64
def ess_tail(draws: PyTree) -> PyTree:
    """The smaller effective sample size of the 5% and 95% quantiles."""
    return for_each_quantity(_ess_tail, as_draws(draws))


@keeps_float64
def ess_mean(draws: PyTree) -> PyTree:
    """The effective sample size of the mean."""
    return for_each_quantity(mean_ess, as_draws(draws))


@keeps_float64
def mcse_mean(draws: PyTree) -> PyTree:
    """The Monte Carlo standard error of the mean."""
    return for_each_quantity(mean_error, as_draws(draws))


@keeps_float64
def mcse_sd(draws: PyTree) -> PyTree:
    """The Monte Carlo standard error of the standard deviation."""
    return for_each_quantity(_sd_error, as_draws(draws))


def effective_size(chains: Chains) -> Float[Array, ""]:
    """Geyer's initial monotone sequence over several chains, of values of order one."""
    xp = namespace_of(chains)
    num_chains, num_draws = chains.shape
    autocovariance = _from_power(_power(chains).mean(0), num_draws)
    between = chains.mean(1).var(ddof=1) if num_chains > 1 else 0.0
    total = autocovariance[0] + between
    within = autocovariance[0] * num_draws / (num_draws - 1)
    lags = xp.arange(num_draws)
    correlation = xp.where(lags == 0, 1, 1 - (within - autocovariance) / total)

    num_pairs = max(num_draws - 3, 0) // 2 + 1
    even, odd = correlation[: 2 * num_pairs].reshape(num_pairs, 2).T
    pairs, index = even + odd, xp.arange(num_pairs)
    last = xp.min(xp.where(pairs > 0, num_pairs - 1, index))
    lowest = np.minimum.accumulate(pairs) if xp is np else lax.cummin(pairs)
    monotone = xp.where(index < last, lowest, 0)
    # The last even lag steadies the estimate for antithetic chains.
    remainder = xp.where((index == last) & ((even > 0) | (pairs >= 0)), even, 0)
    time = xp.maximum(xp.sum(2 * monotone + remainder) - 1, 1 / math.log10(chains.size))
    size = xp.where(is_constant(chains), chains.size, chains.size / time)
    return xp.where(xp.isnan(total), xp.nan, size)


def tail_ess(chains: Chains, ordered: Float[Array, " n"]) -> Float[Array, ""]:
    xp = namespace_of(chains)
    sizes = [
        effective_size(split_chains(chains <= quantile(ordered, probability)).astype(chains.dtype))
        for probability in (TAIL_PROBABILITY, 1 - TAIL_PROBABILITY)
    ]
    return xp.where(xp.isnan(chains).any(), xp.nan, xp.minimum(*sizes))


def mean_ess(chains: Chains) -> Float[Array, ""]:
    return effective_size(split_chains(standardise(chains)[0]))


def mean_error(chains: Chains) -> Float[Array, ""]:
    deviations, _, unit = standardise(chains)
    return unit * deviations.std(ddof=1) / namespace_of(chains).sqrt(mean_ess(chains))


def _sd_error(chains: Chains) -> Float[Array, ""]:
    xp = namespace_of(chains)
    deviations, _, unit = standardise(chains)
    squares = deviations**2
    error = unit * xp.sqrt(squares.var() / mean_ess(squares) / squares.mean()) / 2
    return xp.where(unit == 0, 0, error)


def _ess_bulk(chains: Chains) -> Float[Array, ""]:
    halves = split_chains(chains)
    return effective_size(normal_scores(halves, sort(halves)))


def _ess_tail(chains: Chains) -> Float[Array, ""]:
    return tail_ess(chains, sort(chains))


def _autocorrelation(chains: Chains) -> Chains:
    autocovariance = _from_power(_power(standardise(chains)[0]), chains.shape[1])
    return autocovariance / autocovariance[:, :1]


def _padded_length(num_draws: int) -> int:
    """Long enough that lags do not wrap around, and with small factors for a fast FFT."""
    step = 2 ** max((2 * num_draws).bit_length() - 3, 1)
    return step * math.ceil(2 * num_draws / step)


def _power(chains: Chains) -> Float[Array, "chain frequency"]:
    centred = chains - chains.mean(1, keepdims=True)
    # SciPy transforms several rows at once, in half of NumPy's time.
    fft: Any = scipy.fft if isinstance(chains, np.ndarray) else jnp.fft
    spectrum = fft.rfft(centred, _padded_length(chains.shape[1]))
    return spectrum.real**2 + spectrum.imag**2


def _from_power(power: Array, num_draws: int) -> Array:
    sums = namespace_of(power).fft.irfft(power, _padded_length(num_draws))
    return sums[..., :num_draws] / num_draws
