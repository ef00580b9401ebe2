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


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ([0.5, 0.3, 0.2], [0.5, 0.29, 0.21]),
        # Nearly all, and then all, of the mass in one bin.
        ([0.999, 0.0005, 0.0005], [0.9996, 0.0002, 0.0002]),
        ([0, 1, 0], [0, 0.9999, 0.0001]),
    ],
)
def test_assert_frequencies_rejects_a_little_misplaced_mass(right, wrong):
    rng = np.random.default_rng(0)
    helpers.assert_frequencies(rng.choice(3, 200_000, p=right), np.array(right))
    with pytest.raises(AssertionError):
        helpers.assert_frequencies(rng.choice(3, 200_000, p=wrong), np.array(right))


def test_assert_frequencies_passes_no_sampler_on_too_few_draws():
    rng = np.random.default_rng(0)
    for chance in (0.5, 0.51, 1):
        with pytest.raises(ValueError, match="only one bin"):
            helpers.assert_frequencies(rng.binomial(1, chance, 39), np.ones(2))
    with pytest.raises(AssertionError, match="chi-square"):
        helpers.assert_frequencies(np.ones(40, int), np.ones(2))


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
