import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.tree_util import Partial

import jaxsample as js
from jaxsample.mcmc import Enumeration, Gibbs, ParallelTempering, RandomWalk
from tests import hard_targets
from tests.hard_targets import far_modes, wide
from tests.helpers import KEY, assert_mean


def walk(reference, **keywords):
    kernel = ParallelTempering(reference, RandomWalk())
    return js.mcmc.sample(KEY, far_modes, starts=np.full((64, 1), -10.0), kernel=kernel, **keywords)


def test_weights_evidence_and_an_even_ladder():
    result = walk(wide(1), num_draws=1000)
    assert_mean(result.draws > 0, 0.8)
    assert abs(result.log_evidence) < 4 * result.log_evidence_stderr < 0.05
    assert np.ptp(result.swap_rates) < 0.15
    assert (result.betas[0], result.betas[-1]) == (0, 1)
    assert "round_trips" in repr(result)


@pytest.mark.slow(optimised=False)
def test_round_trips_when_every_swap_is_taken():
    reference = wide(1)
    kernel = ParallelTempering(reference, RandomWalk(), num_rungs=4)
    result = js.mcmc.sample(KEY, reference, kernel=kernel, num_draws=1000)
    # One state of each ladder comes home at every other step.
    assert result.round_trips == pytest.approx(64 * 1000 / 2, rel=1e-3)
    assert result.log_evidence == pytest.approx(0, abs=1e-4)

    with pytest.warns(js.SamplingWarning, match="The log evidence is"):
        js.mcmc.sample(
            KEY, lambda x: reference.log_prob(x) - 2000, np.zeros(1), kernel=kernel, num_warmup=0
        )


@pytest.mark.slow(optimised=False)
def test_a_start_outside_the_reference_is_named():
    with pytest.raises(js.SamplingError, match="reference has no mass at the starts"):
        walk(dist.Uniform(0.0, 15.0).expand([1]).to_event(1))


@pytest.mark.slow(optimised=False)
def test_too_few_round_trips_are_reported():
    with pytest.warns(js.SamplingWarning, match="round trips"):
        assert not walk(wide(1, sd=1e-3), num_draws=1000).ok


@pytest.mark.slow(optimised=False)
def test_a_reference_that_misses_some_of_the_target_is_reported():
    with pytest.warns(js.SamplingWarning, match="wider reference"):
        walk(dist.Uniform(-10.5, 15.0).expand([1]).to_event(1), num_draws=1000)


@pytest.mark.slow
@pytest.mark.parametrize("dimension", [1, 10])
def test_all_chains_start_in_the_lighter_mode(dimension):
    starts, kernel = np.full((64, dimension), -10.0), ParallelTempering(wide(dimension))
    result = js.mcmc.sample(KEY, far_modes, starts=starts, kernel=kernel)
    assert np.mean(result.draws[..., 0] > 0) == pytest.approx(0.8, abs=0.02)
    assert abs(result.log_evidence) < 4 * result.log_evidence_stderr


@pytest.mark.slow(optimised=False)
def test_a_curved_targets_evidence():
    kernel = ParallelTempering(wide(2))
    result = js.mcmc.sample(KEY, hard_targets.banana, np.zeros(2), kernel=kernel)
    assert result.log_evidence == pytest.approx(hard_targets.BANANA_LOG_EVIDENCE, abs=0.05)
    assert_mean(result.draws, 1.859966)


@pytest.mark.slow(optimised=False)
def test_a_models_prior_is_its_reference():
    target = js.from_numpyro(hard_targets.conjugate_regression)
    result = js.mcmc.sample(KEY, target, kernel=ParallelTempering(kernel=RandomWalk()))
    error = result.log_evidence - hard_targets.REGRESSION_LOG_EVIDENCE
    assert abs(error) < 4 * result.log_evidence_stderr < 0.1
    assert_mean(result.draws["weights"], hard_targets.REGRESSION_MEAN)


@pytest.mark.slow(optimised=False)
def test_gibbs_inside_crosses_between_discrete_modes():
    def target(at):
        return jnp.log(jnp.array([0.3, 0.7]))[at["k"]] + dist.Normal(16.0 * at["k"] - 8).log_prob(
            at["x"]
        )

    reference = {"k": dist.Bernoulli(0.5), "x": dist.Normal(0.0, 10.0)}
    kernel = ParallelTempering(reference, Gibbs({"k": Enumeration(2), "x": RandomWalk()}))
    result = js.mcmc.sample(KEY, target, {"k": 0, "x": -8.0}, kernel=kernel, num_draws=1000)
    assert_mean(result.draws["k"], 0.7)
    assert abs(result.log_evidence) < 4 * result.log_evidence_stderr


@pytest.mark.slow
def test_a_mode_a_third_as_wide_gets_its_weight():
    means, sds = np.array([[-5.0] * 10, [5.0] * 10]), np.array([1, 1 / 3])
    target = Partial(hard_targets.normal_mixture, means, sds, np.full(2, 0.5))
    result = js.mcmc.sample(KEY, target, np.zeros(10), kernel=ParallelTempering(wide(10)))
    assert_mean(result.draws[..., 0] > 0, 0.5)
    assert_mean((result.draws[..., 0] > 0) * (result.draws[..., 1] - 5) ** 2, 0.5 / 9)
    assert abs(result.log_evidence) < 4 * result.log_evidence_stderr < 0.2


@pytest.mark.slow(optimised=False)
def test_a_mode_that_jumps_do_not_reach_is_reported():
    """The slab has no peak of its own, so the mixture does not cover it."""
    means, sds = np.zeros((2, 4)), np.array([1, 1e-3])
    target = Partial(hard_targets.normal_mixture, means, sds, np.full(2, 0.5))
    kernel = ParallelTempering(wide(4, 2.0), RandomWalk(1.0), num_rungs=4)
    with pytest.warns(js.SamplingWarning, match=r"passed by a mode that holds about [45]\d%"):
        js.mcmc.sample(KEY, target, np.zeros(4), kernel=kernel, num_warmup=300, num_draws=300)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "reference is needed"),
        ({"reference": wide(3)}, r"draws float32\[3\], but a position is float32\[2\]"),
        ({"reference": wide(2), "num_rungs": 2}, "num_rungs"),
        ({"kernel": Gibbs({"x": lambda key, at: jax.random.normal(key)})}, "has exact draws"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.mcmc.sample(KEY, far_modes, np.zeros(2), kernel=ParallelTempering(**settings))
