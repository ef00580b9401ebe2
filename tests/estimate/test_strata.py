import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxsample as js
from tests.estimate.coverage import assert_covers, repeat
from tests.helpers import KEY, assert_frequencies

MEANS, SDS, SHARES = jnp.array([0.0, 10, 100]), jnp.array([1.0, 2, 30]), np.array([0.7, 0.25, 0.05])


def sample(key, stratum):
    return MEANS[stratum] + SDS[stratum] * jax.random.normal(key)


@pytest.mark.parametrize(
    ("allocation", "stderr"),
    [("proportional", np.sqrt(SHARES @ SDS**2 / 2000)), ("neyman", SHARES @ SDS / np.sqrt(1800))],
)
def test_intervals_cover_and_are_as_narrow_as_theory_says(allocation, stderr):
    results = repeat(
        lambda key: js.estimate.stratified(key, lambda x: x, sample, SHARES, 2000, allocation)
    )
    assert_covers(results, 7.5)
    np.testing.assert_allclose(results.stderr.mean(), stderr, rtol=0.04)
    assert (results.counts.sum(1) == (2000 if allocation == "proportional" else 1800)).all()
    assert (results.num_samples == 2000).all()


@pytest.mark.slow(optimised=False)
def test_a_list_of_distributions_over_many_blocks():
    strata = [dist.Normal(0.0, 1.0), dist.Exponential(0.1), lambda key: jnp.float32(100)]
    result = js.estimate.stratified(
        KEY, lambda x: {"x": x, "big": x > 5}, strata, SHARES, 10**6, "neyman"
    )
    assert abs(result.value["x"] - 7.5) < 4 * result.stderr["x"]
    np.testing.assert_allclose(result.means["big"], [0, np.exp(-0.5), 1], atol=0.005)
    assert result.counts[2] < 10_000


def test_bad_strata_are_named():
    with pytest.raises(ValueError, match="add up to 1"):
        js.estimate.stratified(KEY, jnp.abs, sample, [0.5, 0.2, 0.2], 100)
    with pytest.raises(ValueError, match="must list 3 distributions"):
        js.estimate.stratified(KEY, jnp.abs, [dist.Normal(0, 1)], SHARES, 100)
    with pytest.raises(ValueError, match="at least 12"):
        js.estimate.stratified(KEY, jnp.abs, sample, SHARES, 11)


def test_folds_balance_every_class():
    labels = np.random.default_rng(0).choice(["cat", "dog", "eel"], 1003, p=[0.9, 0.097, 0.003])
    folds = np.asarray(js.estimate.folds(KEY, labels, 5))
    for chosen in (folds, *(folds[labels == name] for name in set(labels))):
        assert np.ptp(np.bincount(chosen, minlength=5)) <= 1


def test_folds_are_random():
    folds = jax.vmap(lambda key: js.estimate.folds(key, jnp.array([0, 0, 0, 1]), 3))(
        jax.random.split(KEY, 6000)
    )
    assert_frequencies(np.asarray(folds[:, :2]) @ [3, 1], (1 - np.eye(3).ravel()) / 6)
    with pytest.raises(ValueError, match="NaN"):
        js.estimate.folds(KEY, [0, 1, np.nan], 2)


@pytest.mark.slow
def test_a_small_wide_stratum_covers_and_is_no_false_alarm():
    strata = [dist.Normal(0.0, 1.0), dist.Normal(100.0, 300.0)]
    results = repeat(
        lambda key: js.estimate.stratified(key, lambda x: x, strata, [0.999, 0.001], 4000)
    )
    assert_covers(results, 0.1, alarms=0)


def test_a_stratum_whose_error_rests_on_one_draw_is_doubtful():
    strata = [dist.Cauchy(0.0, 1.0), dist.Normal(0.0, 1.0)]
    with pytest.warns(js.SamplingWarning, match="One draw gives"):
        js.estimate.stratified(KEY, lambda x: x**4, strata, [0.999, 0.001], 4000)


def test_a_stratum_with_a_heavy_tail_is_doubtful():
    def pareto(key, stratum):
        return jax.random.uniform(key) ** (-0.75 * stratum)

    runs = repeat(lambda key: js.estimate.stratified(key, jnp.abs, pareto, [0.5, 0.5], 8000))
    assert np.mean(~runs.ok) > 0.9
