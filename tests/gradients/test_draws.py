import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxsample as js
from tests.helpers import (
    KEY,
    assert_count,
    assert_follows,
    assert_frequencies,
    assert_mean,
    assert_moments,
    compilations,
)

G = js.gradients
LOGITS = np.float32([1.0, -0.5, 0.3, -2.0])
HARD = {
    "gumbel_softmax": lambda *args, **kwargs: G.gumbel_softmax(*args, hard=True, **kwargs),
    "reinmax": G.reinmax,
    "gumbel_rao": G.gumbel_rao,
}
CATEGORICAL = HARD | {"soft": G.gumbel_softmax}


def test_the_gradients_of_a_gaussians_second_moment():
    def second_moment(mean, sd):
        return (G.gaussian(KEY, mean, 2 * jnp.log(sd)) ** 2).sum()

    slopes = jax.grad(second_moment, (0, 1))(jnp.full((100, 1000), 1.5), jnp.full((100, 1000), 0.7))
    assert_mean(np.stack(slopes, -1), [3.0, 1.4])


def test_noise_is_drawn_at_the_broadcast_shape():
    draws = G.gaussian(KEY, [[0.0], [5.0]], np.log([1.0, 4.0]), num_samples=50_000)
    assert_moments(draws.reshape(100, 500, 4), [0, 0, 5, 5], np.diag([1, 4, 1, 4]))


def test_a_cholesky_factor_gives_its_covariance_and_a_triangular_gradient():
    factor = np.float32([[1, 0], [-1.5, 0.5]])
    draws = G.multivariate_gaussian(KEY, np.tile([1, 2], (100, 500, 1)), factor)
    assert_moments(draws, [1, 2], factor @ factor.T)
    slope = jax.grad(
        lambda f: (G.multivariate_gaussian(KEY, [0, 0], f, num_samples=10**5) ** 2).sum(1).mean()
    )(factor)
    np.testing.assert_allclose(slope, 2 * factor, atol=0.06)
    assert slope[0, 1] == 0
    with pytest.raises(ValueError, match="lower triangular"):
        G.multivariate_gaussian(KEY, [0, 0], factor @ factor.T)
    assert np.isnan(jax.jit(G.multivariate_gaussian)(KEY, np.zeros(2), factor.T)).all()


@pytest.mark.parametrize(
    "draw",
    [
        lambda zeros: G.gaussian(KEY, zeros, 0.0),
        lambda zeros: G.pathwise(KEY, dist.Normal(zeros, 1.0)),
        lambda zeros: G.pathwise(KEY, distrax.Normal(zeros, zeros + 1)),
    ],
)
def test_half_precision_draws_are_rounded_from_full_ones(draw):
    draws = draw(jnp.zeros(100_000, jnp.bfloat16))
    assert draws.dtype == jnp.bfloat16
    assert len(np.unique(np.float32(draws))) > 1000
    assert_count(np.sum(np.float32(draws) > 3), draws.size, stats.norm.sf(3 + 2**-7))


def test_pathwise_differentiates_a_batch_of_gammas():
    shapes = jnp.tile(jnp.array([0.5, 4.0]), (50, 100, 1))
    draws, pull = jax.vjp(lambda shapes: G.pathwise(KEY, dist.Gamma(shapes, 2.0)), shapes)
    assert_follows(draws[..., 1], stats.gamma(4, scale=0.5))
    assert_mean(pull(2 * draws)[0], (2 * np.array([0.5, 4]) + 1) / 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dist.Poisson(2.0),
        lambda: dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), dist.Normal(np.zeros(2))),
        lambda: distrax.Independent(distrax.Bernoulli(jnp.zeros(2), dtype=float), 1),
        lambda: distrax.MixtureOfTwo(0.3, distrax.Normal(0.0, 1.0), distrax.Normal(3.0, 1.0)),
        lambda: G.OneHot(LOGITS),
        lambda: (lambda key: jax.random.poisson(key, 2.0), lambda x: 0.0),
    ],
)
def test_pathwise_refuses_draws_that_jump(make):
    with pytest.raises(ValueError, match="no pathwise gradient"):
        G.pathwise(KEY, make())


@pytest.mark.parametrize("name", HARD)
def test_hard_draws_are_exactly_one_hot_with_the_softmaxs_frequencies(name):
    logits = np.stack([LOGITS, np.full(4, -1e7)], 1)
    mask = np.array([[True, True], [True, True], [False, True], [True, True]])
    draws = np.asarray(HARD[name](KEY, logits, 0.7, axis=0, mask=mask, num_samples=50_000))
    assert np.isin(draws, (0, 1)).all()
    assert (draws.sum(1) == 1).all()
    assert_frequencies(draws[..., 0].argmax(1), np.exp(np.float64(LOGITS)) * mask[:, 0])
    assert_frequencies(draws[..., 1].argmax(1), np.ones(4))


def test_soft_draws_go_from_one_hot_to_uniform_with_the_temperature():
    temperatures = np.float32([0, 1e-30, 1e-3, 1, 1e3, np.inf])[:, None]
    draws = G.gumbel_softmax(KEY, np.tile(LOGITS, (6, 1)), temperatures, num_samples=20_000)
    np.testing.assert_allclose(draws.sum(-1), 1, atol=1e-6)
    peaks = draws.max(-1).mean(0)
    np.testing.assert_allclose(peaks[np.array([0, 1, 2, 4, 5])], [1, 1, 1, 0.25, 0.25], atol=2e-3)
    assert np.isin(draws[:, 0], (0, 1)).all()
    assert_follows(np.log(draws[:, 3, 0] / draws[:, 3, 1]), stats.logistic(1.5))


def test_a_tie_at_zero_temperature_is_one_hot():
    from jaxsample.gradients._softmax import softmax

    assert softmax(jnp.array([0.0, 2.0, 2.0]), 0.0, -1).tolist() == [0, 1, 0]


def test_soft_draws_have_the_derivatives_of_their_formulas():
    def reference(logits, temperature):
        scores = jnp.log(jax.lax.stop_gradient(G.gumbel_softmax(KEY, logits, 1.0)))
        return jax.nn.softmax((scores + logits - jax.lax.stop_gradient(logits)) / temperature)

    def derivatives(draw):
        def loss(both):
            return draw(both[:-1], both[-1]) @ np.arange(4.0)

        return jax.jit(lambda at: (jax.grad(loss)(at), jax.hessian(loss)(at)))(
            np.append(LOGITS, 1.7)
        )

    ours = derivatives(lambda *both: G.gumbel_softmax(KEY, *both))
    for pair in zip(ours, derivatives(reference), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    soft, slope = jax.value_and_grad(lambda x: G.relaxed_bernoulli(KEY, x, 1.7))(0.3)
    np.testing.assert_allclose(slope, soft * (1 - soft) / 1.7, rtol=1e-5)


def test_pathwise_keeps_float32_when_float64_is_on():
    with jax.enable_x64():
        assert G.pathwise(KEY, dist.Normal(jnp.zeros(2, "f"), 1.0)).dtype == np.float32


def test_straight_through_has_the_soft_draws_gradient():
    def slopes(hard):
        def loss(logits, temperature):
            return G.gumbel_softmax(KEY, logits, temperature, hard) @ np.arange(4.0)

        return np.append(*jax.grad(loss, (0, 1))(LOGITS, 2.0))

    np.testing.assert_allclose(slopes(True), slopes(False), rtol=1e-5)
    assert slopes(True).all()


@pytest.mark.parametrize("name", CATEGORICAL)
def test_impossible_classes_keep_gradients_finite_and_new_temperatures_compile_nothing(name):
    logits = jnp.array([0.5, -np.inf, np.finfo("f").min, 0.0])

    def loss(logits, temperature):
        draws = CATEGORICAL[name](KEY, logits, temperature, num_samples=1000)
        return (draws @ np.arange(4.0)).mean(), draws

    jax.grad(loss, (0, 1), has_aux=True)(logits, 1.0)
    for temperature in (0.0, 1e-20, 1e-3, 0.5):
        with compilations() as compiled:
            slopes, draws = jax.grad(loss, (0, 1), has_aux=True)(logits, temperature)
        assert compiled == []
        assert np.isfinite(np.append(*slopes)).all()
        assert not np.asarray(draws)[:, 1:3].any()


@pytest.mark.parametrize("name", CATEGORICAL)
def test_bad_rows_raise_or_are_nan(name):
    logits = np.float32([[0, 1], [np.nan, 0], [np.inf, 0], [-np.inf, -np.inf], [0, 1]])
    draws = jax.jit(CATEGORICAL[name])(KEY, logits, np.float32([[1], [1], [0], [1], [-1]]))
    assert np.isnan(draws).tolist() == [[False] * 2] + [[True] * 2] * 4
    with pytest.raises(ValueError, match="no NaN"):
        CATEGORICAL[name](KEY, logits, np.ones((5, 1)))


def test_relaxed_bernoulli_follows_its_law():
    logits = jnp.array([-1.0, np.inf, -np.inf])
    soft = G.relaxed_bernoulli(KEY, logits, 2.0, num_samples=50_000)
    assert_follows(special.logit(np.float64(soft[:, 0])), stats.logistic(-0.5, 0.5))
    for hard in (
        G.relaxed_bernoulli(KEY, logits, 2.0, True, num_samples=50_000),
        G.relaxed_bernoulli(KEY, logits, 0, num_samples=50_000),
    ):
        np.testing.assert_array_equal(hard, soft > 0.5)
    assert (soft[:, 1:] == np.array([1, 0])).all()
    slopes = jax.grad(lambda *a: G.relaxed_bernoulli(KEY, *a, True).sum(), (0, 1))(logits, 2.0)
    assert np.isfinite(np.append(*slopes)).all()
    assert slopes[0][0] > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: G.gumbel_softmax(KEY, LOGITS, -1), "temperature must be 0 or more"),
        (lambda: G.gumbel_softmax(KEY, np.eye(4), np.ones(4)), "temperature, of shape"),
        (lambda: G.gumbel_softmax(KEY, LOGITS, 1, axis=1), "axis must be at most 0"),
        (lambda: G.gumbel_softmax(KEY, 1.0, 1), "one or more classes"),
        (lambda: G.gumbel_softmax(KEY, LOGITS, 1, mask=np.zeros(4)), "mask must be boolean"),
        (lambda: G.gumbel_softmax(KEY, LOGITS, 1, "yes"), "hard must be True or False"),
        (lambda: G.gaussian(KEY, np.zeros(2), np.zeros(3)), "cannot be broadcast"),
        (lambda: G.gaussian(KEY, np.nan, 0), "mean must be finite"),
        (lambda: G.gaussian(KEY, LOGITS, 0, num_samples=10**12), "GB are free"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
