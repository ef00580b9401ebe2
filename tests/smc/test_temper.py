import warnings

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.tree_util import Partial
from scipy import stats

import jaxsample as js
from jaxsample.smc._stages import _PROGRESS
from tests import hard_targets
from tests.hard_targets import far_modes, wide
from tests.helpers import KEY, assert_mean

WALK = js.mcmc.RandomWalk()


def over(prior, target):
    return lambda x: target(x) - prior.log_prob(x)


def _measured(x, sd, lowest, offset):
    return jnp.where(x > lowest, dist.Normal(x, sd).log_prob(3.0) + offset, jnp.nan)


def measure(sd=1.0, lowest=-np.inf, offset=0.0, **keywords):
    """A Cauchy prior, and one measurement of 3. All of these share their compiled programs."""
    likelihood = Partial(_measured, sd=sd, lowest=lowest, offset=offset)
    return js.smc.temper(KEY, dist.Cauchy(0.0, 1.0), likelihood, kernel=WALK, **keywords)


def assert_evidence(result, exact, largest_stderr):
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr < 4 * largest_stderr


@pytest.mark.slow(optimised=False)
def test_a_cauchy_prior_reaches_a_narrow_likelihood():
    result = measure(sd=1e-3)
    assert result.betas[result.num_stages - 1] == 1
    assert_evidence(result, stats.cauchy.logpdf(3), 0.1)
    assert result.samples.mean() == pytest.approx(3, abs=1e-4)
    assert result.samples.std() == pytest.approx(1e-3, rel=0.05)
    assert "log evidence" in repr(result)


def test_a_likelihood_of_nan_counts_as_zero():
    result = measure(lowest=3.0)
    assert result.samples.min() > 3
    exact = stats.cauchy.expect(lambda x: stats.norm.pdf(x - 3), lb=3)
    assert_evidence(result, np.log(exact), 0.05)


@pytest.mark.slow(optimised=False)
def test_a_huge_finite_penalty_does_not_round_the_likelihood_away():
    def likelihood(x):
        return jnp.where(x > 0.5, dist.Normal(x, 0.1).log_prob(1.0), -1e20)

    result = js.smc.temper(KEY, dist.Normal(), likelihood)
    assert_evidence(result, stats.norm.logpdf(1, scale=1.01**0.5), 0.05)
    assert result.samples.std() == pytest.approx(101**-0.5, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lowest": 1e30}, "zero or NaN at every draw"), ({"offset": np.inf}, r"\+inf")],
)
def test_invalid_likelihoods(settings, message):
    with pytest.raises(js.SamplingError, match=message):
        measure(**settings)


def test_few_survivors_are_reported():
    with pytest.warns(js.SamplingWarning, match="Only .* draws of the prior"):
        assert not measure(lowest=200.0, sd=1e3).ok


@pytest.mark.slow(optimised=False)
def test_a_likelihood_too_large_for_float32_runs_in_float64():
    result = measure(offset=-1e8)
    assert result.samples.dtype == np.float64
    assert "It ran in float64. The log density is about 1.0e+08" in repr(result)
    assert_evidence(result, np.log(stats.cauchy.expect(stats.norm(3).pdf)) - 1e8, 0.05)


@pytest.mark.slow(optimised=False)
def test_under_jit_rounding_is_reported():
    assert "float64" in jax.jit(lambda: measure(offset=-1e8, num_particles=500))().problems[0]


@pytest.mark.slow(optimised=False)
def test_at_most_two_false_alarms_in_two_hundred_healthy_runs():
    """Heavy tails, and a second peak in each coordinate, so that the search has peaks to weigh."""
    prior, data = dist.Cauchy(0.0, 1.0).expand([3]).to_event(1), np.array([0.0, 6.0, -9.0])

    def likelihood(x):
        return -jnp.log1p((x - data) ** 2).sum()

    with warnings.catch_warnings(action="ignore", category=js.SamplingWarning):
        keys = jax.random.split(KEY, 200)
        results = [js.smc.temper(key, prior, likelihood, num_particles=500) for key in keys]
    alarms = [result.problems for result in results if not result.ok]
    assert len(alarms) <= 2, alarms
    evidences = np.exp([[result.log_evidence] for result in results])
    assert_mean(evidences, np.prod(np.pi * stats.cauchy.pdf(data, scale=2)))


@pytest.mark.slow(optimised=False)
def test_a_masked_site_is_flat():
    def model():
        x = numpyro.sample("x", dist.Normal(0.0, 3.0).expand([1]).mask(False).to_event(1))
        numpyro.sample("y", dist.Normal(x), obs=np.array([2.0]))

    assert_evidence(js.smc.temper(KEY, js.from_numpyro(model), kernel=WALK), 0, 0.05)


@pytest.mark.slow(optimised=False)
def test_a_simplex_that_numpyro_does_not_describe():
    def counts(p):
        return 5 * jnp.log(p[0]) + jnp.log(p[1])

    prior, exact = distrax.Dirichlet(jnp.ones(3)), np.log(1 / 168)
    assert_evidence(js.smc.temper(KEY, prior, counts, kernel=WALK), exact, 0.05)
    pair = (lambda key: prior.sample(seed=key), prior.log_prob)
    with pytest.raises(js.SamplingError, match="sum to 1"):
        js.smc.temper(KEY, pair, counts, kernel=WALK)
    result = js.smc.temper(KEY, pair, counts, kernel=WALK, constraints=dist.constraints.simplex)
    assert_evidence(result, exact, 0.05)


@pytest.mark.slow(optimised=False)
def test_a_vague_prior_whose_draws_underflow():
    def count(observed):
        likelihood = Partial(lambda n, rate: n * jnp.log(rate) - rate, observed)
        return js.smc.temper(KEY, dist.Gamma(0.01, 0.01), likelihood, kernel=WALK)

    for observed in (1.0, 0.0):
        assert_evidence(count(observed), stats.nbinom.logpmf(observed, 0.01, 0.01 / 1.01), 0.1)


@pytest.mark.slow(optimised=False)
def test_large_terms_that_cancel_run_in_float64():
    successes, trials = 10**7, 2 * 10**7
    result = js.smc.temper(
        KEY, dist.Beta(1.0, 1.0), lambda p: dist.Binomial(trials, p).log_prob(successes)
    )
    assert result.float64_reason
    assert_evidence(result, -np.log(trials + 1), 0.1)


@pytest.mark.slow(optimised=False)
def test_a_constant_rounding_error_does_not_reach_the_evidence():
    trials, cases = np.array([830_000, 2_100_000]), np.array([8, 19])
    result = js.smc.temper(
        KEY, dist.Beta(1.0, 1e4), lambda p: dist.Binomial(trials, p).log_prob(cases).sum()
    )
    pooled = stats.betabinom.logpmf(cases.sum(), trials.sum(), 1, 1e4)
    split = stats.hypergeom.logpmf(cases[0], trials.sum(), trials[0], cases.sum())
    assert_evidence(result, pooled + split, 0.1)


def test_an_index_out_of_range_is_refused():
    prior = dist.Normal().expand([3]).to_event(1)
    with pytest.raises(js.SamplingError, match="Index 3 is out of range"):
        js.smc.temper(KEY, prior, lambda x: -jnp.sum(x[np.array([1, 2, 3])] ** 2), kernel=WALK)


def test_moves_that_go_nowhere_are_reported():
    kernel = js.mcmc.RandomWalk(1e-6)
    with pytest.warns(js.SamplingWarning, match="hardly changed"):
        js.smc.temper(KEY, wide(1), far_modes, kernel=kernel, num_particles=1000)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((wide(2),), {}, "a prior and a log_likelihood"),
        ((wide(2), jnp.sin), {}, "log_likelihood must return"),
        ((wide(2), far_modes), {"num_particles": 5}, "num_particles"),
        ((wide(10**4), far_modes), {"num_particles": 10**8}, "GB"),
        ((wide(2), far_modes), {"ess_share": 1.0}, "ess_share"),
        ((wide(2), far_modes), {"kernel": js.mcmc.ParallelTempering()}, "outermost"),
    ],
)
def test_bad_arguments(arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.smc.temper(KEY, *arguments, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("dimension", [1, 10])
def test_the_weights_of_far_modes(dimension):
    prior = wide(dimension)
    result = js.smc.temper(KEY, prior, over(prior, far_modes), num_particles=100_000)
    assert np.mean(result.samples[:, 0] > 0) == pytest.approx(0.8, abs=0.02)
    assert_evidence(result, 0, 0.05)


@pytest.mark.slow(optimised=False)
def test_a_curved_targets_evidence():
    prior = wide(2)
    result = js.smc.temper(KEY, prior, over(prior, hard_targets.banana), num_particles=100_000)
    assert result.log_evidence == pytest.approx(hard_targets.BANANA_LOG_EVIDENCE, abs=0.05)


@pytest.mark.slow
def test_the_standard_error_covers_a_conjugate_regressions_evidence():
    target = js.from_numpyro(hard_targets.conjugate_regression)
    results = [js.smc.temper(key, target, num_particles=2000) for key in jax.random.split(KEY, 100)]
    errors = np.array([run.log_evidence for run in results]) - hard_targets.REGRESSION_LOG_EVIDENCE
    scores = errors / [run.log_evidence_stderr for run in results]
    assert abs(scores.mean()) < 0.45
    assert 0.72 < scores.std() < 1.3
    assert_mean([run.samples["weights"] for run in results], hard_targets.REGRESSION_MEAN)


def test_a_particle_that_was_rejected_gets_no_step_size_of_its_own():
    kernel, positions = js.mcmc.HMC(), jnp.linspace(0.0, 20.0, 16)

    def steep(x):
        return -(x**4)

    state = kernel.init(steep, positions)
    tuning = kernel.init_tuning(state)
    state, info = kernel.step(KEY, steep, state, tuning)
    assert info.acceptance.min() < 0.01 < info.acceptance.max()
    sizes = kernel.learn(tuning, state, info, jnp.float32(_PROGRESS)).step_size
    assert np.ptp(sizes) == 0
