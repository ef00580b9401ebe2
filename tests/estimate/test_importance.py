import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats
from scipy import special, stats

import jaxsample as js
from tests.estimate.coverage import assert_covers, repeat
from tests.helpers import KEY, standard_normal

NORMAL, WIDE, NARROW = (dist.Normal(0.0, scale) for scale in (1.0, 1.5, 0.6))


def moments(x):
    return jnp.stack([x**2, x > 2])


def test_expectation_covers():
    results = repeat(lambda key: js.estimate.expectation(key, moments, NORMAL, 5000))
    assert_covers(results, [1, 0.022750])


def test_expectation_takes_any_sampler_and_is_differentiable():
    result = js.estimate.expectation(
        KEY, lambda x: x, lambda key: jax.random.poisson(key, 3.0), 10_000
    )
    assert abs(result.value - 3) < 4 * result.stderr

    def mean_square(loc):
        return js.estimate.expectation(KEY, jnp.square, dist.Normal(loc, 1.0), 200_000).value

    np.testing.assert_allclose(jax.grad(mean_square)(1.5), 3, atol=0.02)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("target", [NORMAL, standard_normal], ids=["plain", "self-normalised"])
@pytest.mark.slow(optimised=False)
def test_intervals_cover_and_bounded_weights_do_not_alarm(target, smooth):
    results = repeat(
        lambda key: js.estimate.importance(key, moments, target, WIDE, 2000, smooth=smooth)
    )
    assert_covers(results, [1, 0.022750], alarms=0)
    normalizer = results.replace(value=results.log_normalizer, stderr=results.log_normalizer_stderr)
    assert_covers(normalizer, 0 if target is NORMAL else np.log(2 * np.pi) / 2)


def test_a_rare_event_is_right_and_ok_though_its_weights_are_wild():
    result = js.estimate.importance(KEY, lambda z: z > 6, NORMAL, dist.Normal(6.0, 1.0), 10**6)
    np.testing.assert_allclose(result.value, 9.866e-10, rtol=0.01)
    assert result.ok
    assert result.ess < 1000
    assert result.log_normalizer_stderr == np.inf
    with pytest.warns(js.SamplingWarning, match="The tail of the weights is heavy"):
        js.estimate.importance(KEY, lambda z: z > 6, NORMAL, dist.Normal(6.0, 1.0), 10**6, True)


def test_an_event_whose_square_would_underflow():
    result = js.estimate.importance(KEY, lambda z: z > 11, NORMAL, dist.Normal(11.0, 1.0), 10**5)
    assert abs(result.value - stats.norm.sf(11)) < 4 * result.stderr < 0.06 * result.value


@pytest.mark.slow
@pytest.mark.parametrize("target", [NORMAL, standard_normal], ids=["plain", "self-normalised"])
def test_a_narrow_proposal_is_doubtful_until_it_is_defended(target):
    assert (
        np.mean(
            ~repeat(lambda key: js.estimate.importance(key, jnp.square, target, NARROW, 10_000)).ok
        )
        > 0.86
    )
    defended = js.estimate.defensive(NARROW, dist.Normal(0.0, 2.0), 0.2)
    assert_covers(
        repeat(lambda key: js.estimate.importance(key, jnp.square, target, defended, 2000)), 1
    )


@pytest.mark.parametrize("count", [4000, 300_001])
@pytest.mark.slow(optimised=False)
def test_every_figure_equals_one_computed_from_the_samples(count):
    def run(**options):
        return js.estimate.importance(
            KEY, lambda x: 1e3 + x, lambda x: standard_normal(x - 1) - 200, NORMAL, count, **options
        )

    results = jax.jit(lambda: (run(), run(keep_samples=True)))()
    x, log_weights = (np.asarray(v, float) for v in (results[1].samples, results[1].log_weights))
    weights = special.softmax(log_weights)
    value = weights @ x
    for result in results:
        np.testing.assert_allclose(result.value, 1e3 + value, rtol=1e-7)
        np.testing.assert_allclose(result.stderr, np.linalg.norm(weights * (x - value)), rtol=0.005)
        np.testing.assert_allclose(result.ess, 1 / (weights @ weights), rtol=1e-4)
        np.testing.assert_allclose(
            result.log_normalizer, special.logsumexp(log_weights, b=1 / count), rtol=1e-6
        )
        tolerance = 0.005 if count < 2**16 else 0.06
        np.testing.assert_allclose(
            result.pareto_k, array_stats.psislw(-log_weights)[1], atol=tolerance
        )


def test_draws_outside_the_target_count_for_nothing():
    result = js.estimate.importance(
        KEY, jnp.log, dist.Exponential(1.0), dist.Cauchy(0.0, 1.0), 10**8, tolerance=0.01
    )
    # An accelerator's first block alone holds more than a million.
    assert result.num_samples < (10**6 if jax.default_backend() == "cpu" else 10**7)
    assert abs(result.value + np.euler_gamma) < 4 * result.stderr
    assert "ESS" in repr(result)


def test_a_proposal_must_cover_the_target_where_f_is_not_zero():
    tail = dist.TruncatedNormal(3.0, 1.0, low=3.0)
    result = js.estimate.importance(KEY, lambda z: z > 3, NORMAL, tail, 10**5)
    assert abs(result.value - stats.norm.sf(3)) < 4 * result.stderr
    with pytest.warns(js.SamplingWarning, match="mass outside the proposal's support"):
        js.estimate.importance(KEY, lambda z: z > 2, NORMAL, tail, 10**5)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (dist.Uniform(50.0, 51.0), "All weights are zero"),
        (lambda x: jnp.where(x > 1, np.inf, 0), "weight is infinite"),
    ],
)
def test_invalid_weights_raise_or_give_nan(target, message):
    def run():
        return js.estimate.importance(KEY, jnp.square, target, NORMAL, 100_000)

    with pytest.raises(js.SamplingError, match=message):
        run()
    assert np.isnan(jax.jit(run)().value)


def test_a_batch_of_proposals_is_refused():
    with pytest.raises(ValueError, match=r"\.to_event\(1\)"):
        js.estimate.importance(KEY, jnp.sum, standard_normal, dist.Normal(np.zeros(2), 1), 100)


@pytest.mark.parametrize("flag", ["self_normalize", "smooth", "keep_samples"])
def test_a_flag_is_true_or_false(flag):
    with pytest.raises(TypeError, match=f"{flag} must be True or False"):
        js.estimate.importance(KEY, lambda x: x, NORMAL, NORMAL, 1000, **{flag: "False"})
