import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxsample as js
from jaxsample.experiments._calibration import _components
from tests.helpers import KEY, assert_follows, assert_frequencies


def simulate(key):
    keys = jax.random.split(key, 4)
    x, weights = jax.random.normal(keys[0], (20, 3)), jax.random.normal(keys[1], (3,))
    noise = jnp.exp(0.5 * jax.random.normal(keys[2]))
    y = x @ weights + noise * jax.random.normal(keys[3], (20,))
    return {"weights": weights, "noise": noise}, (x, y)


def regression(x, y, settings):
    centre, power = settings
    weights = numpyro.sample("weights", dist.Normal(centre, 1).expand([3]))
    noise = numpyro.sample("noise", dist.LogNormal(0, 0.5))
    with numpyro.handlers.scale(scale=power):
        numpyro.sample("y", dist.Normal(x @ weights, noise), obs=y)


def true_log_likelihood(parameters, dataset):
    x, y = dataset
    return dist.Normal(x @ parameters["weights"], parameters["noise"]).log_prob(y).sum()


def calibrate(quantities=true_log_likelihood, centre=0.0, power=1.0):
    settings = np.array([centre, power])
    return js.experiments.calibrate(
        KEY,
        simulate,
        lambda d: js.from_numpyro(regression, *d, settings),
        quantities=quantities,
    )


@pytest.mark.slow
@pytest.mark.full_compiler
def test_a_thousand_regressions_pass_and_wrong_models_fail():
    result = calibrate()
    assert result.ok
    assert result.ranks["weights"].shape == (1000, 3)
    assert_frequencies(result.ranks["noise"], np.ones(100))
    assert "1,000 fits" in repr(result)
    with pytest.warns(js.SamplingWarning, match=r"worst is weights\[.\].* lies too high"):
        assert not calibrate(centre=1.5).ok
    with pytest.warns(js.SamplingWarning, match="is too narrow"):
        calibrate(None, power=1.5)
    # The prior itself has uniform ranks in every parameter.
    with pytest.warns(js.SamplingWarning, match="1 of 6 quantities. The worst is quantities"):
        calibrate(power=1e-7)


@pytest.mark.slow
def test_ties_in_a_discrete_parameter_are_broken_at_random():
    def coin(key):
        side = jax.random.bernoulli(jax.random.fold_in(key, 0)).astype(int)
        return side, side + jax.random.normal(jax.random.fold_in(key, 1))

    result = js.experiments.calibrate(
        KEY, coin, lambda y: lambda side: -((y - side) ** 2) / 2, 0, kernel=js.mcmc.Enumeration(2)
    )
    assert result.ok
    assert_frequencies(result.ranks["x"], np.ones(100))


def test_the_statistic_has_its_stated_law_at_the_fewest_data_sets():
    uniforms = np.random.default_rng(0).random((60, 200_000))
    uniforms[50:] = 0
    statistics = np.square(_components(uniforms, np.arange(60) < 50)).sum(0)
    assert_follows(statistics[:2000], stats.chi2(4))
    assert np.mean(statistics > stats.chi2(4).isf(1e-3)) < 2e-3


@pytest.mark.parametrize(
    ("simulator", "options", "error", "message"),
    [
        (lambda key: 0.0, {}, TypeError, "must return a pair"),
        (lambda key: ({"mu": 0.0}, 0.0), {}, ValueError, r"parameters \{'mu': \(\)\}, but"),
        (lambda key: (0.0, 0.0), {"keep": "x"}, TypeError, "no keyword 'keep'"),
        (lambda key: (0.0, 0.0), {"num_datasets": 10}, ValueError, "at least 50"),
    ],
)
def test_bad_input_is_named(simulator, options, error, message):
    with pytest.raises(error, match=message):
        js.experiments.calibrate(KEY, simulator, dist.Normal, **options)
