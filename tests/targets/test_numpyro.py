import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive, log_likelihood
from scipy import stats

import jaxsample as js
from jaxsample.targets._resolve import as_target
from tests.helpers import KEY, assert_mean

Y = np.array([0.3, 1.9, 1.1])
COUNTS = np.array([2, 0, 7])


def zoo(y, counts):
    """Independent parts, each with a known posterior."""
    with numpyro.plate("group", len(y)):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("y", dist.Normal(numpyro.deterministic("centre", mu), 1), obs=y)
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))
    numpyro.sample("counts", dist.Multinomial(9, shares), obs=counts)
    upper = numpyro.sample("upper", dist.Gamma(3, 1))
    numpyro.sample("below", dist.Uniform(0, upper))
    numpyro.sample("cholesky", dist.LKJCholesky(2, 2.0))
    numpyro.deterministic("constant", 7.0)
    numpyro.deterministic("total", shares.sum())


def mixture(y):
    mu = numpyro.sample("mu", dist.Normal())
    numpyro.deterministic("twice", 2 * mu)
    with numpyro.plate("row", len(y)):
        shifted = numpyro.sample("shifted", dist.Bernoulli(0.3))
        numpyro.sample("y", dist.Normal(numpyro.deterministic("loc", mu + 2 * shifted), 1), obs=y)


@pytest.fixture(scope="module")
def result():
    return js.mcmc.sample(KEY, js.from_numpyro(zoo, Y, counts=COUNTS))


@pytest.mark.slow(optimised=False)
def test_plates_simplexes_and_dependent_bounds(result):
    draws = result.draws
    assert_mean(draws["mu"], Y / 2)
    assert_mean(draws["shares"], (1 + COUNTS) / 12)
    assert_mean(draws["upper"], 3)
    assert_mean((draws["below"] / draws["upper"]) ** 2, 1 / 3)
    assert_mean(draws["cholesky"][..., 1, 0] ** 2, 1 / 5)


def test_constant_sites_and_structural_zeros_raise_no_alarm(result):
    assert result.ok
    assert (result.draws["constant"] == 7).all()


def test_samples_suit_predictive_and_log_likelihood(result):
    samples = result.samples(500)
    assert Predictive(zoo, samples)(KEY, Y, None)["counts"].shape == (500, 3)
    expected = stats.norm(samples["mu"]).logpdf(Y)
    np.testing.assert_allclose(log_likelihood(zoo, samples, Y, COUNTS)["y"], expected, rtol=1e-5)
    assert "centre" not in samples
    assert "centre" in result.samples(5, deterministic=True)


def test_export_with_pointwise_log_likelihoods(result):
    tree = result.to_arviz(log_likelihood=True)
    np.testing.assert_array_equal(tree["posterior"]["shares"], result.draws["shares"])
    assert set(tree["sample_stats"].data_vars) == {"lp", "acceptance_rate", "diverging"}
    expected = stats.norm(result.draws["mu"]).logpdf(Y)
    np.testing.assert_allclose(tree["log_likelihood"]["y"], expected, rtol=1e-5)


@pytest.mark.slow(optimised=False)
def test_new_data_share_the_programs():
    first, second = (js.from_numpyro(zoo, y, COUNTS) for y in (Y, Y + 1))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert first(first.centre) != second(second.centre)


def test_init_may_give_some_sites():
    target = js.from_numpyro(zoo, Y, COUNTS)
    moved = as_target(target, {"upper": 10.0, "below": 9.0}, None)
    values = moved.constrain(moved.centre)
    assert (values["upper"], values["below"]) == pytest.approx((10, 9))


def test_discrete_sites_are_summed_out():
    target = js.from_numpyro(mixture, Y)
    likelihood = 0.7 * stats.norm(0.4).pdf(Y) + 0.3 * stats.norm(2.4).pdf(Y)
    position = {"mu": jnp.array(0.4)}
    assert target(position) == pytest.approx(stats.norm.logpdf(0.4) + np.log(likelihood).sum())
    assert set(target.constrain(position)) == {"mu", "twice"}


def test_without_funsor_the_site_and_fix_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "funsor", None)
    with pytest.raises(ImportError, match=r"'shifted'.*pip install funsor"):
        js.from_numpyro(mixture, Y)


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize("data", [([1, np.nan], [1, 2]), ([1, 2], [1, np.nan])], ids=["x", "y"])
def test_nan_in_the_data_names_its_site(data):
    def model(x, y):
        numpyro.sample("height", dist.Normal(numpyro.sample("slope", dist.Normal()) * x), obs=y)

    with pytest.raises(js.SamplingError, match="site 'height'"):
        js.mcmc.sample(KEY, js.from_numpyro(model, *np.array(data)))


def test_the_likelihood_keeps_the_globals_that_the_target_was_made_with():
    data = {"y": 1.0}

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=data["y"])

    target = js.from_numpyro(model)
    data["y"] = 5.0
    assert target.source.log_likelihood(target.centre)["y"] == pytest.approx(stats.norm.logpdf(1))


def subsampled():
    with numpyro.plate("rows", 100, subsample_size=10):
        numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled, "Remove subsample_size"),
        (lambda: numpyro.sample("n", dist.Poisson(2.0)), "'n' is discrete"),
        (lambda: numpyro.sample("d", dist.Delta(2.0)), "numpyro.deterministic"),
        (lambda: numpyro.sample("y", dist.Normal(), obs=1.0), "nothing to sample"),
    ],
)
def test_unsupported_models(model, message):
    with pytest.raises(ValueError, match=message):
        js.from_numpyro(model)


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"nu": 1.0}, "'nu'"),
        ({"centre": Y}, "sites that are sampled"),
        ({"mu": 1.0}, r"shape \(3,\)"),
        ({"upper": -1.0}, "inside its"),
    ],
)
def test_bad_init(init, message):
    with pytest.raises(ValueError, match=message):
        js.mcmc.sample(KEY, js.from_numpyro(zoo, Y, COUNTS), init)


def test_a_position_with_other_names_or_shapes_is_refused():
    def model():
        numpyro.sample("mu", dist.Normal())
        numpyro.sample("sigma", dist.HalfNormal())

    target = js.from_numpyro(model)
    expected = stats.norm.logpdf(2) + stats.halfnorm.logpdf(1)
    np.testing.assert_allclose(target({"mu": 2.0, "sigma": 0.0}), expected, rtol=1e-5)
    for position in ({"mu": 2.0, "log_sigma": 0.0}, {"mu": np.ones(2), "sigma": 0.0}):
        for function in (target, target.constrain):
            with pytest.raises(ValueError, match="names and shapes"):
                function(position)
