"""Small targets on which obvious code is silently wrong."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxsample as js
from tests.helpers import KEY, assert_mean, standard_normal


def two_modes(x, weight, distance, offset):
    left = jnp.log1p(-weight) - (x + distance) ** 2 / 2
    return jnp.logaddexp(left, jnp.log(weight) - (x - distance) ** 2 / 2) + offset


def modes(weight=0.5, distance=0.0, offset=0.0):
    """All of these share their compiled programs. By default, it is a standard normal."""
    return jax.tree_util.Partial(two_modes, weight=weight, distance=distance, offset=offset)


@pytest.mark.slow(optimised=False)
def test_nan_counts_as_impossible_and_bad_starts_are_redrawn():
    result = js.mcmc.sample(KEY, lambda x: 2 * jnp.log(x) - x, 0.0)
    assert_mean(result.draws, 3)
    assert (np.ptp(result.draws, axis=1) > 0).all()


def test_an_infinite_region_is_reported():
    def target(x):
        return jnp.where(x > 2.5, jnp.inf, -(x**2) / 2)

    with pytest.raises(js.SamplingError, match=r"\+inf"):
        js.mcmc.sample(KEY, target, 0.0)


@pytest.mark.slow(optimised=False)
def test_a_density_too_large_for_float32_is_sampled_in_float64():
    for offset in (-1e6, -1e8):
        result = js.mcmc.sample(KEY, modes(offset=offset), 0.0)
        assert_mean(result.draws**2, 1)
        assert result.draws.dtype == (np.float32 if offset == -1e6 else np.float64)


@pytest.mark.slow(optimised=False)
def test_a_position_too_large_for_float32_is_sampled_in_float64():
    assert_mean((js.mcmc.sample(KEY, modes(weight=1.0, distance=3e7), 3e7).draws - 3e7) ** 2, 1)


def test_separate_modes_are_doubtful_and_the_run_stops_early():
    message = "(?s)separate modes.*ParallelTempering.*smc.temper.*doubling it did not help"
    with pytest.warns(js.SamplingWarning, match=message):
        result = js.mcmc.sample(KEY, modes(weight=0.8, distance=10.0), 0.0)
    assert not result.ok
    assert 0.1 < np.mean(result.draws > 0) < 0.9


def test_a_mode_of_negligible_mass_is_left():
    assert_mean(js.mcmc.sample(KEY, modes(weight=1e-30, distance=10.0), 0.0).draws, -10)


@pytest.mark.cpu_only
def test_a_mode_is_judged_by_its_mass_and_not_by_its_height():
    # Its first axis is no coordinate's.
    rotation = np.linalg.qr(np.tri(10))[0]

    def sample(widths, log_mass):
        """Half the chains start in a second mode."""

        def log_density(widths, log_mass, x):
            second = (
                standard_normal((x - 100) @ rotation / widths) - jnp.log(widths).sum() + log_mass
            )
            return jnp.logaddexp(standard_normal(x), second)

        starts = np.random.default_rng(0).standard_normal((64, 10))
        starts[::2] = 100 + (widths * starts[::2]) @ rotation.T
        target = jax.tree_util.Partial(log_density, widths, log_mass)
        settings = {"kernel": js.mcmc.HMC(max_leapfrog_steps=8), "num_warmup": 160, "num_draws": 64}
        return js.mcmc.sample(KEY, target, starts=starts, **settings)

    assert abs(sample(np.ones(10), -50.0).draws).max() < 10
    # As heavy as the first, but lower by e**-92; then by e**-44, with a steep slope in every axis.
    for widths in (np.full(10, 1e4), np.r_[0.3, np.full(9, 150.0)]):
        with pytest.warns(js.SamplingWarning):
            assert np.mean(abs(sample(widths, 0.0).draws[:, 0]).max(1) > 10) > 0.4


class TestManyShortChains:
    def sample(self, target, **keywords):
        return js.mcmc.sample(KEY, target, num_chains=1024, num_draws=100, **keywords)

    @pytest.mark.slow(optimised=False)
    def test_healthy_ones_are_ok_though_plain_rhat_is_high(self):
        result = self.sample(modes(), init=0.0, kernel=js.mcmc.RandomWalk(2.4))
        assert js.diagnostics.rhat(result.draws) > 1.02
        assert result.ok

    def test_stuck_ones_are_reported(self):
        with pytest.warns(js.SamplingWarning, match="nested R-hat"):
            self.sample(modes(distance=10.0), init=0.0, kernel=js.mcmc.RandomWalk(0.5))

    def test_those_that_chose_a_mode_after_forgetting_their_start_are_reported(self):
        with pytest.warns(js.SamplingWarning, match="have not mixed"):
            self.sample(modes(distance=1000.0), init=0.0, kernel=js.mcmc.RandomWalk(200.0), thin=9)

    @pytest.mark.slow(optimised=False)
    def test_stuck_at_given_starts_of_their_own(self):
        with pytest.warns(js.SamplingWarning, match="its R-hat is 1"):
            self.sample(modes(distance=10.0), starts=np.tile([-10.0, 10.0], 512))

    def test_five_stuck_twenty_sds_out(self):
        starts = np.where(np.arange(1024) < 5, 10.0, -10.0)
        with pytest.warns(js.SamplingWarning, match="5 of the chains are stuck"):
            self.sample(modes(weight=1e-6, distance=10.0), starts=starts)

    def test_all_at_one_point(self):
        assert_mean(self.sample(modes(), starts=np.zeros(1024)).draws ** 2, 1)


@pytest.mark.slow
def test_eight_schools_left_centred_is_right_or_reported():
    def model(y, sigma):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        theta = numpyro.sample("theta", dist.Normal(mu, tau).expand([8]))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)

    # Rubin (1981).
    data = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]], float)
    target = js.from_numpyro(model, *data)
    for key in jax.random.split(KEY, 5):
        with warnings.catch_warnings(action="ignore", category=js.SamplingWarning):
            result = js.mcmc.sample(key, target, reparameterize=False)
        assert not result.ok or np.mean(result.draws["tau"] < 0.5) == pytest.approx(0.1, abs=0.015)


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("kernel", [js.mcmc.HMC(), js.mcmc.RandomWalk()], ids=["HMC", "RandomWalk"])
def test_an_improper_target_is_reported(kernel):
    with pytest.warns(js.SamplingWarning):
        js.mcmc.sample(
            KEY,
            lambda x: -(x[0] ** 2),
            jnp.zeros(2),
            kernel=kernel,
            num_chains=1024,
            num_warmup=50,
            num_draws=50,
        )


@pytest.mark.slow
def test_chains_that_overflow_do_not_pass_for_a_constant():
    for seed in range(10):
        with pytest.warns(js.SamplingWarning):
            js.mcmc.sample(jax.random.key(seed), lambda x: -((x[0] - x[1]) ** 2), jnp.zeros(2))


@pytest.mark.slow
def test_a_chain_that_is_stuck_as_the_draws_begin_is_started_again():
    y = stats.genextreme.rvs(0.3, 10, 3, 60, random_state=np.random.default_rng(0))

    def model(y):
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        location, shape = numpyro.sample("location", flat), numpyro.sample("shape", flat)
        scale = numpyro.sample("scale", dist.ImproperUniform(dist.constraints.positive, (), ()))
        t = 1 + shape * (y - location) / scale
        numpyro.factor("y", -jnp.log(scale) - (1 + 1 / shape) * jnp.log(t) - t ** (-1 / shape))

    target = js.from_numpyro(model, y)
    for seed in range(40):
        scale = js.mcmc.sample(jax.random.key(seed), target).draws["scale"]
        assert scale.std() == pytest.approx(0.348, rel=0.05)


class TestHeavyTails:
    @pytest.mark.slow
    @pytest.mark.parametrize("df", [0.5, 1.0])
    def test_are_reached(self, df):
        def log_density(df, x):
            return dist.StudentT(df).log_prob(x)

        for seed in range(4):
            target = jax.tree_util.Partial(log_density, df)
            draws = js.mcmc.sample(jax.random.key(seed), target, 0.0).draws
            assert_mean(abs(draws) > stats.t(df).isf(0.01), 0.02)

    @pytest.mark.slow(optimised=False)
    def test_are_reported_where_the_variables_cannot_change(self):
        with pytest.warns(js.SamplingWarning, match="of x lies further out than any chain"):
            js.mcmc.sample(KEY, dist.StudentT(0.5), starts=np.zeros(64), num_draws=256)


def test_a_pass_with_divergences_says_their_share_and_why():
    result = js.mcmc.sample(KEY, modes(), 0.0)
    assert "divergences are" not in repr(result)
    count = result.num_chains * result.num_draws // 500
    assert "0.2% of the transitions. That passes" in repr(result.replace(num_divergences=count))


@pytest.mark.slow(optimised=False)
def test_an_integer_that_never_moves_is_not_taken_for_a_constant():
    def even_only(k):
        return jnp.where(k % 2 == 0, -((k - 6.0) ** 2) / 8, -jnp.inf)

    kernel = js.mcmc.MetropolisHastings(lambda key, k: k + jax.random.randint(key, (), -1, 2))
    with pytest.warns(js.SamplingWarning, match="never left its start"):
        js.mcmc.sample(KEY, even_only, 0, kernel=kernel)


def test_one_small_step_from_one_point_is_not_a_sample():
    keywords = {"kernel": js.mcmc.RandomWalk(0.05), "num_warmup": 0, "num_draws": 1}
    with pytest.warns(js.SamplingWarning, match="drifting"):
        js.mcmc.sample(KEY, modes(), starts=np.zeros(1024), **keywords)


def test_a_rare_nan_is_not_thinned_away():
    keywords = {"kernel": js.mcmc.RandomWalk(2.4), "num_draws": 4096}
    largest = js.mcmc.sample(KEY, modes(), 0.0, **keywords).draws.max()
    with pytest.warns(js.SamplingWarning, match="NaN or infinite"):
        js.mcmc.sample(KEY, modes(), 0.0, judge=lambda x: jnp.log(largest - x), **keywords)


@pytest.mark.slow(optimised=False)
def test_all_chains_starting_on_a_kink():
    draws = js.mcmc.sample(KEY, lambda x: -jnp.sqrt(x @ x), starts=np.zeros((64, 3))).draws
    assert_mean(np.linalg.norm(draws, axis=-1), 3)


@pytest.mark.slow(optimised=False)
def test_a_float32_position_with_a_float64_density():
    with jax.enable_x64():
        draws = js.mcmc.sample(
            KEY, lambda x: -jnp.sum((x - np.ones(3)) ** 2), np.zeros(3, "f")
        ).draws
    assert_mean(draws, 1)
