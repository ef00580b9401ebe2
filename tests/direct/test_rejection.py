import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxsample as js
from tests.estimate.coverage import near_one
from tests.helpers import KEY, assert_follows, assert_frequencies, assert_moments, standard_normal

N = 100_000
UNIFORM, CAUCHY = dist.Uniform(0.0, 1.0), dist.Cauchy(0.0, 1.0)


@pytest.mark.parametrize(("b", "bound", "rate"), [(2.0, 1.5, 2 / 3), (5.0, 2.4576, 0.4069)])
def test_known_acceptance_rates(b, bound, rate):
    result = js.direct.rejection(KEY, dist.Beta(2.0, b).log_prob, UNIFORM, N, np.log(bound))
    assert result.samples.shape == (N,)
    assert_follows(result.samples, stats.beta(2, b))
    np.testing.assert_allclose(result.acceptance_rate, rate, rtol=4 * result.log_normalizer_stderr)
    assert "given" in repr(result)


def test_the_bound_is_found_and_said_to_be_estimated():
    result = js.direct.rejection(KEY, standard_normal, CAUCHY, N)
    assert_follows(result.samples, stats.norm())
    np.testing.assert_allclose(
        np.exp(result.log_bound), 1.05 * 1.5204 * np.sqrt(2 * np.pi), rtol=1e-3
    )
    np.testing.assert_allclose(
        np.exp(result.log_normalizer), np.sqrt(2 * np.pi), rtol=4 * result.log_normalizer_stderr
    )
    assert result.bound_is_estimated
    assert result.num_restarts == 0
    assert "estimated" in repr(result)


@pytest.mark.slow(optimised=False)
def test_a_correlated_pytree_in_five_dimensions():
    covariance = 0.5 * np.eye(5) + 0.2

    def sample(key):
        x = 1.5 * jax.random.normal(key, 5)
        return {"a": x[0], "b": x[1:]}

    def flat(x):
        return jnp.append(x["a"], x["b"])

    proposal = sample, lambda x: dist.Normal(0, 1.5).log_prob(flat(x)).sum()
    target = dist.MultivariateNormal(np.full(5, 0.2), covariance)
    result = js.direct.rejection(KEY, lambda x: target.log_prob(flat(x)), proposal, 20_000)
    assert_moments(jax.vmap(flat)(result.samples).reshape(100, -1, 5), 0.2, covariance)
    assert abs(result.log_normalizer) < 4 * result.log_normalizer_stderr


@pytest.mark.slow(optimised=False)
def test_integers_from_a_proposal_that_needs_jaxs_own_keys():
    result = js.direct.rejection(KEY, dist.Binomial(10, 0.3), dist.Poisson(3.0), 20_000)
    assert_frequencies(result.samples, stats.binom.pmf(np.arange(11), 10, 0.3))


@pytest.mark.slow
def test_a_spike_that_the_pilot_missed_starts_the_run_again():
    def spiked(x):
        return jnp.where(abs(x - 0.5) < 0.6, jnp.log(jnp.where(x < 2e-6, 5.0, 1.0)), -jnp.inf)

    proposal = jax.random.uniform, lambda x: 0 * x
    run = jax.jit(
        lambda key: js.direct.rejection(
            key, lambda x: jnp.where(x < 0, -jnp.inf, spiked(x)), proposal, 2 * 10**6
        )
    )
    results = [run(key) for key in jax.random.split(KEY, 6)]
    restarted = [result for result in results if result.num_restarts]
    assert restarted
    for result in restarted:
        assert result.ok
        np.testing.assert_allclose(
            [np.exp(result.log_bound), result.acceptance_rate], [5.25, 1 / 5.25], rtol=0.01
        )


@pytest.mark.slow(optimised=False)
def test_a_bound_that_is_too_low_is_reported_with_the_largest_ratio():
    with pytest.raises(js.SamplingError, match=r"too low.*a ratio of 1.520"):
        js.direct.rejection(KEY, dist.Normal(0.0, 1.0), CAUCHY, 1000, 0.0)

    def run(log_bound):
        return js.direct.rejection(KEY, dist.Normal(0.0, 1.0), CAUCHY, 1000, log_bound)

    results = jax.vmap(run)(jnp.log(jnp.array([1, 1.5204])))
    np.testing.assert_array_equal(results.ok, [False, True])
    np.testing.assert_array_equal(np.isnan(results.samples).all(1), [True, False])


@pytest.mark.parametrize(
    ("target", "proposal"),
    [(CAUCHY, dist.Normal(0.0, 3.0)), (dist.Normal(0.1, 1.0), dist.Normal(0.0, 1.0))],
)
@pytest.mark.slow
def test_a_ratio_with_no_bound_is_reported_for_every_key(target, proposal):
    results = jax.vmap(lambda key: js.direct.rejection(key, target, proposal, 100))(
        jax.random.split(KEY, 40)
    )
    assert len(results.problems) >= 40
    assert sum("no bound exists" in message for message in results.problems) == 40


def test_a_proposal_equal_to_the_target_is_no_false_alarm():
    result = js.direct.rejection(KEY, lambda x: -x * x / 2 + 1e5, dist.Normal(0.0, 1.0), 1000)
    assert result.acceptance_rate > 0.8


@pytest.mark.parametrize("log_bound", [None, 0.0])
def test_a_target_that_is_never_reached_does_not_hang(log_bound):
    with pytest.raises(js.SamplingError, match="Only 0 of"):
        js.direct.rejection(KEY, dist.Uniform(5.0, 6.0), UNIFORM, 1000, log_bound)


@pytest.mark.slow(optimised=False)
def test_a_proposal_that_does_not_cover_the_target_is_doubtful():
    with pytest.warns(js.SamplingWarning, match="mass outside the proposal's support"):
        js.direct.rejection(KEY, standard_normal, dist.Uniform(-1.0, 1.0), 1000)
    assert js.direct.rejection(KEY, standard_normal, dist.Uniform(-5.0, 5.0), 1000).ok
    on_simplex = js.direct.rejection(
        KEY, lambda x: jnp.log(x).sum(), dist.Dirichlet(np.ones(3)), 1000
    )
    assert abs(on_simplex.log_normalizer - np.log(1 / special.gamma(6))) < 0.15


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"\.to_event\(1\)"):
        js.direct.rejection(KEY, standard_normal, dist.Normal(np.zeros(2), 1), 10)
    with pytest.raises(ValueError, match="log_bound must be one finite number"):
        js.direct.rejection(KEY, standard_normal, CAUCHY, 10, np.inf)
    with pytest.raises(ValueError, match="must return a scalar"):
        js.direct.rejection(KEY, lambda x: x * np.ones(2), CAUCHY, 10)


@pytest.mark.slow(optimised=False)
def test_draws_that_pile_up_at_a_bound_turn_to_float64():
    result = js.direct.rejection(KEY, *(near_one(power) for power in (0.3, 0.1)), 20_000)
    assert "nearer to a bound" in repr(result)
    assert_follows((1 - result.samples) ** 0.3, stats.uniform)
