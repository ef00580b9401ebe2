import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from jaxsample.mcmc._driver.run import Driver
from jaxsample.mcmc._tuning import hidden_scales
from jaxsample.mcmc._tuning.transport import Basis, Path, Transport
from tests.helpers import KEY, assert_mean
from tests.mcmc.saved_runs import EFFECTS, ERRORS, STORED, with_a_hidden_scale
from tests.mcmc.test_reparameterize import DATA, assert_exact, gradients_per_effective_draw


@pytest.mark.parametrize("data", DATA)
def test_a_function_with_a_scale_is_right_and_cheap_and_left_alone_if_it_has_no_funnel(data):
    result = with_a_hidden_scale(None, *DATA[data])
    assert_exact(result.draws, *DATA[data])
    assert gradients_per_effective_draw(result) < 20
    if data != "mixed":
        assert result.reparameterized == (() if data == "strong" else ("effect",))


def test_the_recorded_sizes_reproduce_it_and_it_can_be_turned_off():
    result = with_a_hidden_scale(None)
    again = with_a_hidden_scale(None, num_warmup=result.num_warmup, num_draws=result.num_draws)
    chex.assert_trees_all_equal(again.draws, result.draws)
    with pytest.warns(js.SamplingWarning):
        as_written = with_a_hidden_scale(None, num_warmup=160, num_draws=256, reparameterize=False)
    assert as_written.reparameterized == ()


@pytest.mark.slow(optimised=False)
def test_neals_funnel_has_its_neck():
    def funnel(x):
        return -(x[0] ** 2) / 18 - 4.5 * x[0] - jnp.exp(-x[0]) * (x[1:] ** 2).sum() / 2

    draws = js.mcmc.sample(KEY, funnel, np.zeros(10)).draws
    assert_mean(draws[..., 0] < 3 * stats.norm.ppf(0.05), 0.05)
    assert_mean(draws[..., 1] ** 2 * np.exp(-draws[..., 0]), 1)


@pytest.mark.slow(optimised=False)
def test_a_long_walk_inside_a_vector_moves_in_cosines(monkeypatch):
    monkeypatch.setattr(hidden_scales, "_MOST_DENSE", 0)
    rng = np.random.default_rng(0)
    y = rng.normal(0, 0.1, 101).cumsum() + rng.normal(size=101)

    def log_density(x):
        steps = jnp.diff(x[1:]) * jnp.exp(-x[0])
        return -((x[0] + 2) ** 2 + (steps**2).sum() + ((y - x[1:]) ** 2).sum()) / 2 - 100 * x[0]

    result = js.mcmc.sample(KEY, log_density, np.zeros(102))
    # Differences of y are normal, given the scale.
    logs, differences = np.linspace(-7, 1, 161), np.diff(np.eye(101), axis=0)
    covariances = (differences @ differences.T + np.exp(2 * log) * np.eye(100) for log in logs)
    likelihoods = [stats.multivariate_normal(cov=each).pdf(np.diff(y)) for each in covariances]
    weights = likelihoods * stats.norm.pdf(logs, -2)
    assert_mean(result.draws[..., 0], np.average(logs, weights=weights))
    assert_mean(result.draws[..., 0] ** 2, np.average(logs**2, weights=weights))
    assert gradients_per_effective_draw(result) < 20


@pytest.mark.slow(optimised=False)
def test_a_checkpoint_holds_the_transport_and_resumes_on_a_mesh(tmp_path, monkeypatch, mesh):
    unbroken = with_a_hidden_scale(None, num_draws=256, store="host")
    with_a_hidden_scale(tmp_path / "new", num_draws=128)
    with_a_hidden_scale(tmp_path / "mesh", num_draws=128, mesh=mesh).check()
    monkeypatch.setattr(Driver, "search", None)
    resumed = with_a_hidden_scale(tmp_path / "new", num_draws=256)
    chex.assert_trees_all_equal(resumed.draws, unbroken.draws)
    with pytest.raises(ValueError, match="reparameterize is True there"):
        with_a_hidden_scale(tmp_path / "new", reparameterize=False)

    shutil.copytree(STORED / "format-4" / "hidden", tmp_path / "old")
    stored = js.mcmc.read_draws(tmp_path / "old")["effect"]
    draws = with_a_hidden_scale(tmp_path / "old", num_draws=256, mesh=mesh).draws
    np.testing.assert_array_equal(draws["effect"][:, :10], stored)
    assert_exact(draws, EFFECTS, ERRORS)


@pytest.mark.parametrize("paths", [None, (Path(1, (7,), (0,)), Path(9, (3, 4), (0, 1)))])
def test_the_jacobian_and_the_inverse_are_those_of_the_map(paths):
    rng, is_rest = np.random.default_rng(0), np.arange(22) % 8 > 0
    is_rest[16] = True
    dense = np.where(is_rest & is_rest[:, None], rng.normal(size=(22, 22)), np.eye(22))
    basis = Basis(dense) if paths is None else Basis(np.exp(is_rest * rng.normal(size=22)), paths)
    shares, slopes = is_rest * rng.uniform(0, 0.5, (2, 22)), is_rest * rng.normal(size=(3, 22))
    fitted = rng.normal(size=22), basis, np.array([-2.0, 1.0]), shares, slopes
    transport, scores = Transport(*fitted, (0, 8), (0, 8)), rng.normal(size=(3, 22))
    points, log_dets = transport.original(scores)
    np.testing.assert_allclose(transport.scores(points), scores, atol=1e-9)
    with jax.enable_x64():
        compiled = jax.jit(jax.vmap(jax.jacfwd(lambda x: (transport(x)[0],) * 2, has_aux=True)))
        jacobians, again = compiled(scores)
    np.testing.assert_allclose(again, points, atol=1e-9)
    assert np.ptp(np.linalg.slogdet(jacobians)[1] - log_dets) < 1e-9 < np.ptp(log_dets)


def _beside_a_funnel(x):
    funnel = -(x[0] ** 2) / 18 - 4.5 * x[0] - jnp.exp(-x[0]) * (x[1:] ** 2).sum() / 2 - np.log(3)
    return jnp.logaddexp(funnel, -((x - 30) ** 2).sum() / 2)


@pytest.mark.slow(optimised=False)
def test_chains_in_a_mode_that_the_transport_does_not_suit_stay_and_are_reported():
    starts = np.random.default_rng(0).normal(size=(64, 10)) + 30 * (np.arange(64) >= 56)[:, None]
    settings = {"kernel": js.mcmc.HMC(max_leapfrog_steps=16), "num_warmup": 160, "num_draws": 256}
    with pytest.warns(js.SamplingWarning):
        result = js.mcmc.sample(KEY, _beside_a_funnel, starts=starts, **settings)
    assert result.reparameterized == ("x",)
    assert (result.draws[56:, :, 0] > 20).all()


@pytest.mark.slow(optimised=False)
def test_a_neck_that_is_a_few_floats_wide_is_sampled_in_float64():
    def log_density(x):
        spread = ((x[1:] - 1e4) ** 2).sum() * jnp.exp(-2 * x[0])
        return -(x[0] ** 2) / 18 - 8 * x[0] - spread / 2

    result = js.mcmc.sample(KEY, log_density, np.r_[0, np.full(8, 1e4)])
    assert "a scale is small" in result.float64_reason
    assert_mean(result.draws[..., 0] < 3 * stats.norm.ppf(0.02), 0.02)
