import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from benchmarks import posteriors
from jaxsample.diagnostics._screen import screen
from jaxsample.mcmc import Stretch
from tests.helpers import KEY, assert_follows, assert_moments, autoregressive, standard_normal

MEAN = np.array([1.0, -2.0, 30.0])
ROOT = np.array([[0.01, 0, 0], [3, 0.5, 0], [-20, 10, 4]])


def skewed(x):
    # The loop has no gradient.
    white = jax.lax.while_loop(
        lambda v: v[0] > np.inf, lambda v: v, np.linalg.inv(ROOT) @ (x - MEAN)
    )
    return standard_normal(white)


def by_ensemble(result):
    """Only whole ensembles are independent."""
    draws = np.asarray(result.draws).reshape(-1, result.num_groups, *result.draws.shape[1:])
    return draws.swapaxes(0, 1).reshape(result.num_groups, -1, *result.draws.shape[2:])


@pytest.mark.parametrize("differential", [0.0, 0.8, 1.0])
def test_a_badly_scaled_target_with_no_gradient(differential):
    kernel = Stretch(differential=differential)
    result = js.mcmc.sample(KEY, skewed, MEAN, kernel=kernel, num_chains=512, num_draws=1000)
    assert_moments(by_ensemble(result), MEAN, ROOT @ ROOT.T)


@pytest.mark.parametrize("differential", [0.0, 1.0])
def test_steps_leave_a_skewed_target_invariant(differential):
    def log_gammas(x):
        return (2 * x - jnp.exp(x)).sum()

    kernel, law = Stretch(differential=differential), stats.loggamma(2)
    start = law.rvs((3, 100_000), random_state=0).astype(np.float32)
    state = kernel.init(log_gammas, jnp.asarray(start))
    for key in jax.random.split(KEY, 5):
        state, _ = kernel.step(key, log_gammas, state, kernel.init_tuning(state))
    assert np.mean(state.position != start) > 0.8
    assert_follows(state.position, law)


@pytest.mark.slow(optimised=False)
def test_walkers_that_move_together_count_for_less():
    own, shared = autoregressive(0, (8, 200, 100), 0.0), autoregressive(1, (200, 100), 0.0)
    draws = ((own + shared) / 2**0.5).reshape(1600, 100)
    exact_ess = 2 * 100 / (1 / 1600 + 1 / 200)
    assert js.diagnostics.summary(draws).ess_bulk[0] > 4 * exact_ess
    grouped = js.diagnostics.summary(draws, None, 200)
    assert grouped.mcse[0] == pytest.approx(exact_ess**-0.5, rel=0.1)
    assert screen(jnp.asarray(draws), None, 200).ess_bulk[0] == pytest.approx(exact_ess, rel=0.2)


@pytest.mark.parametrize("num_chains", [6, 9])
def test_too_few_walkers(num_chains):
    with pytest.raises(ValueError, match="even number of walkers, and at least 8 in 3 dimensions"):
        js.mcmc.sample(KEY, skewed, MEAN, kernel=Stretch(), num_chains=num_chains)


def test_an_init_far_from_zero_is_still_scattered():
    def target(x):
        return standard_normal((x - 1e8) / 1e6)

    result = js.mcmc.sample(KEY, target, np.full(3, 1e8), kernel=Stretch(), num_chains=512)
    assert_moments(by_ensemble(result), 1e8, 1e12 * np.eye(3))


def test_walkers_on_a_line_are_refused():
    starts = MEAN + np.linspace(0, 1, 512)[:, None] * ROOT[:, 0]
    with pytest.raises(js.SamplingError, match="one point, line or plane"):
        js.mcmc.sample(KEY, skewed, starts=starts, kernel=Stretch())


def test_a_coordinate_that_the_starts_share_is_named():
    starts = np.random.default_rng(0).normal(MEAN, size=(512, 3))
    starts[:, 1] = 0.5
    with pytest.raises(js.SamplingError, match=r"one value of x\[1\]"):
        js.mcmc.sample(KEY, skewed, starts=starts, kernel=Stretch())
    kernel = js.mcmc.Gibbs({"w": Stretch()})
    with pytest.raises(js.SamplingError, match=r"In block 'w': .* x\[1\]"):
        js.mcmc.sample(KEY, lambda at: skewed(at["w"]), starts={"w": starts}, kernel=kernel)


@pytest.mark.parametrize("settings", [{"scale": 1.0}, {"differential": 1.5}])
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Stretch(**settings)


@pytest.mark.slow
@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("name", ["kidiq", "kilpisjarvi"])
def test_defaults_match_the_reference(name):
    posterior = posteriors.load(name)
    target = js.from_numpyro(posterior.model, *posterior.args)
    mean_error, sd_error = posteriors.errors(
        posterior, js.mcmc.sample(KEY, target, kernel=Stretch()).draws
    )
    assert mean_error < 0.06
    assert sd_error < 0.05
