"""Targets that float32 cannot hold: right outside `jit`, and reported inside it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import jaxsample as js
from tests.helpers import KEY, assert_mean

pytestmark = pytest.mark.slow(optimised=False)
STAMPS = 1.7e9 + np.linspace(0, 100, 50)
NOISE = np.random.default_rng(0).standard_normal(50)


def rates(successes, trials, prior):
    rate = numpyro.sample("rate", dist.Beta(prior, prior).expand(np.shape(trials)))
    numpyro.sample("successes", dist.Binomial(trials, rate), obs=successes)


def assert_float64(result, draws):
    assert draws.dtype == np.float64
    assert result.float64_reason in repr(result)
    assert not jax.enable_x64.value


def test_a_sparse_dirichlet():
    result = js.mcmc.sample(KEY, dist.Dirichlet(jnp.full(3, 0.05)))
    assert_mean(result.draws, 1 / 3)
    assert_mean(result.draws**2, stats.beta(0.05, 0.1).moment(2))
    assert result.float64_reason is None


def test_a_sparse_dirichlet_with_empty_cells():
    def model(counts):
        shares = numpyro.sample("shares", dist.Dirichlet(jnp.full(3, 0.05)))
        numpyro.sample("counts", dist.Multinomial(20, shares), obs=counts)

    counts = np.array([0, 0, 20])
    result = js.mcmc.sample(jax.random.key(1), js.from_numpyro(model, counts))
    assert_mean(result.draws["shares"], (counts + 0.05) / 20.15)


def test_a_beta_with_mass_against_one():
    assert_mean(js.mcmc.sample(KEY, dist.Beta(1.0, 0.1)).draws, 1 / 1.1)


def test_a_gamma_whose_draws_underflow():
    draws = js.mcmc.sample(KEY, dist.Gamma(0.001, 0.001)).draws
    assert (draws > 0).all()
    for limit in (1e-30, 1.0):
        assert_mean(draws < limit, stats.gamma(0.001, scale=1000).cdf(limit))


def test_a_million_successes_in_a_million():
    result = js.mcmc.sample(KEY, js.from_numpyro(rates, 10**6, 10**6, 0.5))
    assert_float64(result, result.draws["rate"])
    assert_mean(1 - result.draws["rate"], 0.5 / (10**6 + 1))


class TestLargeTermsThatCancel:
    SUCCESSES, TRIALS = np.array([200, 10**7]), np.array([2000, 2 * 10**7])

    def test_are_right_in_float64(self):
        result = js.mcmc.sample(KEY, js.from_numpyro(rates, self.SUCCESSES, self.TRIALS, 1.0))
        exact = stats.beta(self.SUCCESSES + 1.0, self.TRIALS - self.SUCCESSES + 1.0)
        assert_mean(result.draws["rate"], exact.mean())
        assert_mean((result.draws["rate"] - exact.mean()) ** 2, exact.var())
        np.testing.assert_allclose(result.summary().sd, exact.std(), rtol=0.05)

    def test_are_reported_under_jit(self):
        target = js.from_numpyro(rates, self.SUCCESSES, self.TRIALS, 1.0)
        result = jax.jit(lambda key: js.mcmc.sample(key, target, num_warmup=160, num_draws=64))(KEY)
        assert "changes the log density" in result.problems[0]
        assert "jax_enable_x64" in result.problems[0]


def test_a_regression_on_raw_unix_times():
    def model(t, y):
        flat = dist.ImproperUniform(constraints.real, (), ())
        mean = numpyro.sample("intercept", flat) + numpyro.sample("slope", flat) * t
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.HalfNormal(2))), obs=y)

    elapsed = STAMPS - STAMPS[0]
    y = 3 + 0.5 * elapsed + NOISE
    draws = js.mcmc.sample(KEY, js.from_numpyro(model, STAMPS, y)).draws
    slope, start = np.polyfit(elapsed, y, 1)
    assert_mean(draws["slope"], slope)
    assert_mean(draws["intercept"] + STAMPS[0] * draws["slope"], start)


class TestIntegersPastInt32:
    Y = np.array([29, 30, 31]) * 10**8

    @staticmethod
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0, 100)) * 1e9, 1e8), obs=y)

    def test_in_a_model(self):
        target = js.from_numpyro(self.model, self.Y)
        result = js.mcmc.sample(KEY, target)
        assert_float64(result, result.draws["m"])
        assert_mean(result.draws["m"], 3)
        assert target({"m": 3.0}) > target({"m": 2.9})
        pointwise = result.to_arviz(log_likelihood=True)["log_likelihood"]["y"]
        expected = stats.norm(result.draws["m"][..., None] * 1e9, 1e8).logpdf(self.Y)
        np.testing.assert_allclose(pointwise, expected)

    def test_are_refused_under_jit(self):
        target = js.from_numpyro(self.model, self.Y)
        with pytest.raises(ValueError, match=r"too large for int32.*jax_enable_x64"):
            jax.jit(lambda key: js.mcmc.sample(key, target))(KEY)

    def test_one_alone_is_refused_under_jit(self):
        with pytest.raises(ValueError, match="too large for int32"):
            jax.jit(lambda: js.mcmc.sample(KEY, lambda m: -((m * 1e9 - self.Y[0]) ** 2), 0.0))()

    @pytest.mark.parametrize("y", [np.int64(3 * 10**9), 3 * 10**9], ids=["NumPy", "Python"])
    def test_alone_in_a_function(self, y):
        assert_mean(js.mcmc.sample(KEY, lambda m: -(((m * 1e9 - y) / 1e8) ** 2), 0.0).draws, 3)


def test_gaps_between_time_stamps_that_span_a_year():
    """The stamps keep their spread in float32, so only a measurement shows the loss."""
    starts = 1.7e9 + np.linspace(0, 3e7, 50)
    ends = starts + 20 + NOISE

    def log_density(gap):
        return -jnp.sum(((ends - gap) - starts) ** 2) / 2

    # With this, JAX keeps its float32 copies of the data.
    jax.jit(log_density)(0.0)
    assert_mean(js.mcmc.sample(KEY, log_density, 0.0).draws, 20 + NOISE.mean())


def test_mass_at_a_bound_that_float64_cannot_hold_either_is_reported():
    with pytest.warns(js.SamplingWarning, match="x has mass nearer to a bound"):
        js.mcmc.sample(
            KEY, lambda x: -0.95 * jnp.log1p(-x), 0.5, constraints=constraints.unit_interval
        )


def test_correlations_that_round_to_one_are_reported():
    with pytest.warns(js.SamplingWarning, match="mass nearer to a bound"):
        js.mcmc.sample(KEY, dist.LKJCholesky(2, 0.05))


def test_a_value_derived_from_the_last_digits_is_not_clipped_silently():
    def model():
        numpyro.deterministic("log", jnp.log1p(-numpyro.sample("x", dist.Beta(1.0, 0.3))))

    target = js.from_numpyro(model)
    for seed in range(8):
        draws = js.mcmc.sample(jax.random.key(seed), target).draws
        assert_mean(draws["log"] < -17, np.exp(-17 * 0.3))


def test_random_numbers_in_a_target_are_not_drawn_anew():
    def log_density(x):
        return -jnp.sum((x + jax.random.normal(KEY) - STAMPS) ** 2)

    with pytest.raises(ValueError, match="Draw them outside"):
        js.mcmc.sample(KEY, log_density, 1.7e9)


def test_a_callback_is_not_handed_float64():
    def log_density(x):
        return jax.pure_callback(lambda x: -np.square(x) / 2, x32, x, vmap_method="expand_dims")

    x32, walk = jax.ShapeDtypeStruct((), np.float32), js.mcmc.RandomWalk(2.4)
    assert_mean(js.mcmc.sample(KEY, log_density, 0.0, kernel=walk, num_draws=256).draws ** 2, 1)


def test_code_that_is_tied_to_float32_is_reported():
    def log_density(x):
        return jax.lax.add(-(x**2) / 2, np.float32(-1e8))

    with pytest.warns(js.SamplingWarning, match="float64"):
        assert js.mcmc.sample(KEY, log_density, 0.0).float64_reason is None


def test_a_device_with_no_float64_reports_it(monkeypatch):
    monkeypatch.setattr("jaxsample._core.numerics.float64._PLATFORMS_WITH_FLOAT64", ())
    with pytest.warns(js.SamplingWarning, match="(?s)log density.*jax_enable_x64"):
        js.mcmc.sample(KEY, lambda x: -(x**2) / 2 - 1e8, 0.0)


def test_a_run_in_float64_is_saved_and_extended(tmp_path):
    def run(num_draws):
        keywords = {"num_warmup": 160, "num_draws": num_draws, "checkpoint": tmp_path}
        return js.mcmc.sample(KEY, lambda x: -(x**2) / 2 - 1e8, 0.0, **keywords)

    short, long = run(64), run(128)
    assert long.float64_reason == short.float64_reason is not None
    np.testing.assert_array_equal(long.draws[:, :64], short.draws)
    np.testing.assert_array_equal(js.mcmc.read_draws(tmp_path)["x"], long.draws)
    assert_mean(long.draws**2, 1)


@pytest.mark.parametrize("later", [0, 3e7], ids=["close together", "with one far off"])
def test_a_sweep_over_time_stamps(later):
    def model(t, y):
        slope = numpyro.sample("slope", dist.Normal(0, 100))
        numpyro.sample("y", dist.Normal(slope * (t - t[0])[:50], 1), obs=y)

    elapsed = STAMPS - STAMPS[0]
    dataset = {"t": np.append(STAMPS, STAMPS[-1] + later), "y": 0.5 * elapsed + NOISE}
    fits = js.experiments.sweep(KEY, lambda d: js.from_numpyro(model, *d.values()), [dataset] * 2)
    slope = elapsed @ dataset["y"] / (elapsed @ elapsed)
    assert_mean(fits[1].draws["slope"], slope)
    np.testing.assert_allclose(fits.summary().mean, slope, rtol=1e-3)
    assert "float64" in repr(fits)


def test_a_sweep_over_integers_whose_squares_wrap():
    x = np.linspace(30_000, 90_000, 50).astype(int)
    fits = js.experiments.sweep(
        KEY, lambda x: lambda m: -((m - jnp.mean(x**2 / 1e9)) ** 2), x[None], 0.0
    )
    assert_mean(fits[0].draws, np.mean(x**2 / 1e9))


def test_a_derived_time_stamp():
    draws = js.mcmc.sample(KEY, lambda x: -(x**2) / 2, 0.0, keep=lambda x: 1.7e9 + x).draws
    assert_mean((draws - 1.7e9) ** 2, 1)
