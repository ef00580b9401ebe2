import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_mean, compilations

MEANS, SDS = np.linspace(-1, 1, 12), np.logspace(-2, 2, 12)


def normal_for(dataset):
    """With a gap, it has two modes."""
    mean, sd, gap = dataset
    return lambda x: -((abs((x - mean) / sd) - gap) ** 2) / 2


def fit(means=MEANS, sds=SDS, gaps=0 * SDS, key=KEY, **settings):
    return js.experiments.sweep(key, normal_for, (means, sds, gaps), 0.0, **settings)


def assert_standard(draws, means=MEANS, sds=SDS):
    scores = (np.moveaxis(draws, 0, -1) - means) / sds
    assert_mean(scores, 0)
    assert_mean(scores**2, 1)


@pytest.mark.slow(optimised=False)
def test_each_data_set_has_its_own_tuning_noise_and_row():
    result = fit()
    assert result.ok.all()
    assert_standard(result.draws)
    np.testing.assert_allclose(result.fits.tuning.metric.scale[:, 0], SDS, rtol=0.3)
    table = result.to_dict()
    assert table["dataset"].tolist() == list(range(12))
    np.testing.assert_allclose(table["sd"], SDS, rtol=0.1)
    assert result[-1].summary()["x"]["mean"] == pytest.approx(table["mean"][-1], abs=1e-6 * SDS[-1])
    assert (result[3].num_warmup, result[3].thin) == (160, 1)
    with compilations() as compiled:
        same = fit(0 * MEANS, 1 + 0 * SDS)
    assert compiled == []
    assert len(np.unique(same.draws[:, 0, -1])) == 12


def test_a_bad_data_set_is_retried_and_reported_and_harms_no_other():
    means, sds, gaps = MEANS.copy(), SDS.copy(), 0 * SDS
    means[2], (means[5], sds[5], gaps[5]) = np.nan, (0, 0.01, 100)
    with pytest.warns(js.SamplingWarning, match=r"2 of 12 fits(.|\n)*Run \[2\]: No start"):
        result = fit(means, sds, gaps)
    assert np.flatnonzero(~result.ok).tolist() == [2, 5]
    assert np.isnan(result.draws[2]).all()
    assert result.thin.tolist() == [1] * 5 + [16] + [1] * 6
    assert result[5].num_warmup == 2560
    assert "disagree" in result[5].problems[0]
    np.testing.assert_array_equal(result.draws[6:], fit().draws[6:])


def test_a_longer_attempt_replaces_one_that_failed():
    # The modes overlap, but the chains cross between them too seldom for a short run.
    result = fit(sds=1 + 0 * SDS, gaps=np.where(np.arange(12) == 4, 2.0, 0))
    assert result.ok.all()
    assert np.flatnonzero(result.thin > 1).tolist() == [4]
    assert_mean(result.draws[4], MEANS[4])


@pytest.mark.slow(optimised=False)
def test_over_a_mesh_and_under_jit_with_moments_alone(mesh):
    assert_standard(fit(MEANS[:11], SDS[:11], np.zeros(11), mesh=mesh).draws, MEANS[:11], SDS[:11])
    with jax.enable_x64():
        result = jax.jit(lambda means: fit(means, store="moments"))(MEANS)
        table = result.summary()
    assert result.ok.all()
    assert table.mean.dtype == np.float64
    assert (abs(np.asarray(table.mean)[:, 0] - MEANS) < 5 * np.asarray(table.mcse)[:, 0]).all()


def test_exact_draws_can_read_their_data_set():
    def kernel_for(chance):
        return js.mcmc.Gibbs({"k": lambda key, _: 1 * jax.random.bernoulli(key, chance)})

    chances = np.array([0.2, 0.7])
    result = js.experiments.sweep(KEY, None, chances, {"k": 0}, kernel=kernel_for)
    assert_mean(np.moveaxis(result.draws["k"], 0, -1), chances)


@pytest.mark.slow(optimised=False)
def test_an_invalid_fit_has_no_probability():
    with pytest.warns(js.SamplingWarning, match="1 of 2 fits"):
        result = fit(np.array([0, np.nan]), np.ones(2), np.zeros(2), keep=lambda x: x > 0)
    np.testing.assert_allclose(result.to_dict()["mean"], [0.5, np.nan], atol=0.06)


def model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)


@pytest.mark.slow(optimised=False)
def test_a_list_of_data_sets_for_a_model():
    datasets = [{"y": [value, 0.0, 1.0]} for value in (0.0, 4.0)]
    result = js.experiments.sweep(KEY, lambda data: js.from_numpyro(model, **data), datasets)
    assert_mean(np.moveaxis(result.draws["mu"], 0, -1), np.array([1, 5]) / 4)
    pointwise = result[1].to_arviz(log_likelihood=True)["log_likelihood"]["y"][..., 0]
    np.testing.assert_allclose(pointwise, dist.Normal(result.draws["mu"][1]).log_prob(4), rtol=1e-5)


@pytest.mark.parametrize(
    ("target_for", "datasets", "error", "message"),
    [
        (dist.Normal, [np.zeros(2), np.zeros(3)], ValueError, "all have one shape"),
        (dist.Normal, (np.zeros(2), np.zeros(3)), ValueError, "one row for each data set"),
        (dist.Normal, [], ValueError, "one row for each data set"),
        (dist.Normal, [pd.DataFrame({"y": [1.0]})], TypeError, "dict from its columns"),
        (jnp.sin, np.zeros(3), TypeError, "return a target"),
        (lambda x, y: x * y, np.zeros(3), TypeError, "return a target"),
        (model, np.zeros(3), Exception, "js.from_numpyro"),
    ],
)
def test_bad_input_is_named(target_for, datasets, error, message):
    with pytest.raises(error, match=message):
        js.experiments.sweep(KEY, target_for, datasets, 0.0)


def test_a_sweep_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="would take"):
        fit(num_draws=10**9)


@pytest.mark.slow(optimised=False)
def test_batch_size_reaches_each_fit():
    result = fit(MEANS[:2], SDS[:2], 0 * SDS[:2], batch_size=8)
    assert result[0].batch_size == 8
