import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxsample as js
from jaxsample.mcmc._driver.run import Driver
from jaxsample.targets._rescaling import StandIn
from tests.helpers import KEY, assert_mean
from tests.mcmc.saved_runs import EFFECTS, ERRORS, STORED, groups, of_groups

# Rubin's (1981) eight schools; no data, which leaves a funnel; strong data; and some of each.
DATA = {
    "weak": (EFFECTS, ERRORS),
    "none": (EFFECTS, np.full(8, 1e6)),
    "strong": (EFFECTS, np.full(8, 0.01)),
    "mixed": (EFFECTS / 30, np.geomspace(0.01, 30, 8)),
}


def assert_exact(draws, y, errors):
    """By quadrature over the scale, given which all is normal."""
    log_scales = np.linspace(-14, 10, 4001)
    variances = np.exp(2 * log_scales[:, None]) + errors**2
    log_weights = stats.norm.logpdf(y, 0, variances**0.5).sum(1) + stats.norm.logpdf(
        log_scales, 1, 2
    )
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    neck = np.interp(0.05, weights.cumsum() - weights / 2, log_scales)
    assert_mean(np.log(draws["scale"]) < neck, 0.05)
    assert_mean(np.log(draws["scale"]), weights @ log_scales)
    shares = np.exp(2 * log_scales[:, None]) / variances
    assert_mean(draws["effect"] > y, weights @ stats.norm.sf(y, shares * y, shares**0.5 * errors))


def gradients_per_effective_draw(result):
    gradients = result.num_chains * result.num_draws * result.tuning.num_leapfrog_steps
    return gradients / result.summary().ess_bulk.min()


@pytest.mark.parametrize("data", DATA)
def test_a_centred_model_is_right_and_cheap_whatever_its_data(data):
    result = js.mcmc.sample(KEY, js.from_numpyro(groups, *DATA[data]))
    assert_exact(result.draws, *DATA[data])
    assert gradients_per_effective_draw(result) < 20
    assert "reparameterized effect" in repr(result)


def test_the_recorded_sizes_reproduce_it():
    result = of_groups(None)
    again = of_groups(None, num_warmup=result.num_warmup, num_draws=result.num_draws)
    chex.assert_trees_all_equal(again.draws, result.draws)


@pytest.mark.slow
def test_nuts_agrees_as_it_is_spared_the_funnel_too():
    target = js.from_numpyro(groups, EFFECTS, ERRORS)
    assert js.mcmc.cross_check(KEY, target, of_groups(None)).ok


@pytest.mark.slow
def test_it_can_be_turned_off():
    with pytest.warns(js.SamplingWarning):
        result = of_groups(None, reparameterize=False, num_warmup=160, num_draws=64)
    assert result.reparameterized == ()


@pytest.mark.slow(optimised=False)
def test_init_and_starts_are_the_models_own_values():
    """They choose one of two modes, which the chains would not find from anywhere else."""

    def model():
        x = numpyro.sample("x", dist.Normal(0.0, numpyro.sample("scale", dist.LogNormal(3.0, 0.5))))
        numpyro.sample("y", dist.Normal(abs(x), 0.1), obs=30.0)

    starts = {"x": np.full(64, -25.0), "scale": np.full(64, 20.0)}
    for given in ({"starts": starts}, {"init": {"x": -5.0, "scale": 20.0}}):
        result = js.mcmc.sample(KEY, js.from_numpyro(model), **given)
        assert result.reparameterized == ("x",)
        assert abs(result.draws["x"] + 30).max() < 1


@pytest.mark.slow
def test_heavy_tails_hold_outliers_and_reach_their_ends():
    y = np.r_[np.zeros(16), 8, -6]

    def model():
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
        effect = numpyro.sample("effect", dist.StudentT(2.0, 0.0, scale).expand([18]))
        numpyro.sample("y", dist.Normal(effect, 0.1), obs=y)
        numpyro.deterministic("ratio", numpyro.sample("unseen", dist.Cauchy(0.0, scale)) / scale)

    result = js.mcmc.sample(KEY, js.from_numpyro(model))
    assert_mean(abs(result.draws["ratio"]) > 100, 2 * stats.cauchy.sf(100))
    assert gradients_per_effective_draw(result) < 30


@pytest.mark.slow(optimised=False)
def test_correlated_effects_are_rescaled_whether_their_data_are_weak_or_strong():
    factor = np.linalg.cholesky([[1, 0.8, 0.3], [0.8, 1, 0.5], [0.3, 0.5, 1]])
    errors = np.array([[30.0, 0.02, 30.0], [30.0, 30.0, 30.0]])
    y = np.array([[5.0, 0.03, -20.0], [10.0, -40.0, 3.0]])

    def model():
        scale = numpyro.sample("scale", dist.LogNormal(0.0, 2.0))
        with numpyro.plate("group", 2):
            effect = numpyro.sample(
                "effect", dist.MultivariateNormal(1.0, scale_tril=scale * factor)
            )
            numpyro.sample("y", dist.Normal(effect, errors).to_event(1), obs=y)

    result = js.mcmc.sample(KEY, js.from_numpyro(model))
    logs = np.linspace(-9, 9, 361)
    priors = np.exp(2 * logs)[:, None, None] * np.kron(np.eye(2), factor @ factor.T)
    totals = priors + np.diag(errors.ravel() ** 2)
    likelihoods = [stats.multivariate_normal(np.ones(6), each).pdf(y.ravel()) for each in totals]
    weights = likelihoods * stats.norm.pdf(logs, 0, 2)
    means = 1 + priors @ np.linalg.inv(totals) @ (y.ravel() - 1)
    assert_mean(np.log(result.draws["scale"]), np.average(logs, weights=weights))
    assert_mean(result.draws["effect"], np.average(means, 0, weights).reshape(2, 3))
    assert result.reparameterized == ("effect",)
    assert gradients_per_effective_draw(result) < 20


@pytest.mark.slow(optimised=False)
def test_on_a_mesh(mesh, tmp_path):
    of_groups(tmp_path, mesh=mesh, num_draws=128)
    assert_exact(of_groups(tmp_path, mesh=mesh, num_draws=256).draws, EFFECTS, ERRORS)


@pytest.mark.slow(optimised=False)
def test_a_checkpoint_holds_the_change_of_variables(tmp_path, monkeypatch):
    unbroken = of_groups(None, num_draws=256, store="host")
    of_groups(tmp_path / "new", num_draws=128)
    monkeypatch.setattr(Driver, "search", None)
    chex.assert_trees_all_equal(of_groups(tmp_path / "new", num_draws=256).draws, unbroken.draws)
    with pytest.raises(ValueError, match="reparameterized is effect there, and absent here"):
        of_groups(tmp_path / "new", reparameterize=False)

    shutil.copytree(STORED / "format-3" / "groups", tmp_path / "old")
    stored = js.mcmc.read_draws(tmp_path / "old")["effect"]
    draws = of_groups(tmp_path / "old", num_draws=256).draws
    np.testing.assert_array_equal(draws["effect"][:, :10], stored)
    assert_exact(draws, EFFECTS, ERRORS)


@pytest.mark.slow(optimised=False)
def test_a_checkpoint_from_before_format_3_goes_on_as_it_was_written(tmp_path):
    target = js.from_numpyro(groups, *DATA["strong"])
    first = js.mcmc.sample(KEY, target, num_draws=128, checkpoint=tmp_path, reparameterize=False)
    longer = js.mcmc.sample(KEY, target, num_draws=256, checkpoint=tmp_path)
    assert longer.reparameterized == ()
    np.testing.assert_array_equal(longer.draws["effect"][:, :128], first.draws["effect"])


@pytest.mark.slow
def test_it_is_calibrated_and_a_wrong_jacobian_is_not(monkeypatch):
    errors = np.geomspace(0.3, 10, 8).astype("f")

    def simulate(key):
        scale, effect, noise = jnp.split(jax.random.normal(key, 17), [1, 9])
        scale = jnp.exp(1 + 2 * scale[0])
        return {"scale": scale, "effect": scale * effect}, scale * effect + errors * noise

    def calibrate(jacobian_power):
        def standardized(*arguments):
            standard, log_det = right(*arguments)
            return standard, jacobian_power * log_det

        def target_for(y):
            monkeypatch.setattr(StandIn, "standardized", standardized)
            return js.from_numpyro(groups, y, errors)

        return js.experiments.calibrate(KEY, simulate, target_for, num_datasets=200)

    # As an array, it is data of one program.
    right = StandIn.standardized
    assert calibrate(jnp.ones(8)).ok
    with pytest.warns(js.SamplingWarning, match="worst is"):
        calibrate(jnp.full(8, 0.5))


@pytest.mark.slow(optimised=False)
def test_a_checkpoint_goes_on_with_only_the_sites_that_it_rescaled(tmp_path, monkeypatch):
    """Format 3 left multivariate normals as they were written."""

    def model():
        scale = numpyro.sample("scale", dist.LogNormal(0.0, 0.1))
        numpyro.sample("a", dist.Normal(0.0, scale))
        numpyro.sample("b", dist.MultivariateNormal(scale_tril=scale * np.eye(2)))

    with monkeypatch.context() as patch:
        patch.setattr("jaxsample.targets._rescaling._LIGHT", ("Normal",))
        first = js.mcmc.sample(KEY, js.from_numpyro(model), num_draws=128, checkpoint=tmp_path)
    longer = js.mcmc.sample(KEY, js.from_numpyro(model), num_draws=256, checkpoint=tmp_path)
    assert longer.reparameterized == ("a",)
    np.testing.assert_array_equal(longer.draws["b"][:, :128], first.draws["b"])
