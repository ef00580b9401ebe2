"""Each helper passes a right sampler and rejects a subtly wrong one."""

import jax
import numpy as np
import pytest
from scipy import stats

from tests import helpers


def test_assert_follows_rejects_a_spread_three_percent_off():
    samples = np.random.default_rng(0).standard_normal(400_000)
    helpers.assert_follows(samples, stats.norm)
    with pytest.raises(AssertionError):
        helpers.assert_follows(1.03 * samples, stats.norm)


def test_assert_count_rejects_a_thin_tail():
    helpers.assert_count(1020, 10**6, 1e-3)
    with pytest.raises(AssertionError):
        helpers.assert_count(850, 10**6, 1e-3)


def test_assert_mean_rejects_a_tenth_of_an_sd():
    draws = helpers.autoregressive(0, (64, 500), 0.5)
    helpers.assert_mean(draws, 0)
    with pytest.raises(AssertionError):
        helpers.assert_mean(draws + 0.1, 0)


def test_assert_moments_rejects_a_missing_correlation():
    draws = helpers.autoregressive(0, (64, 500, 2), 0.5)
    helpers.assert_moments(draws, 0, np.eye(2))
    with pytest.raises(AssertionError):
        helpers.assert_moments(draws, 0, np.array([[1, 0.1], [0.1, 1]]))


def test_compilations_sees_only_new_programs():
    double = jax.jit(lambda x: 2 * x)
    with helpers.compilations() as first:
        double(1.0)
    with helpers.compilations() as second:
        double(2.0)
    assert first
    assert not second
