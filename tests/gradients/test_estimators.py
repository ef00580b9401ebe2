import itertools
import types

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxsample as js
from tests.helpers import FALSE_ALARM_RATE, KEY

G = js.gradients
LOGITS = np.float32([[1.0, -0.5, 0.3], [0.0, 0.8, -1.0]])
WEIGHTS = np.float32([[1.0, -2.0, 0.5], [0.3, 1.5, -1.0]])


def cubic(z):
    return (jnp.sum(z * WEIGHTS) - 0.4) ** 3 + 20


def quadratic(z):
    return (jnp.sum(z * WEIGHTS) - 0.4) ** 2


def by_hand(f, logits=LOGITS):
    def mean(logits):
        p = jax.nn.softmax(logits)
        pairs = itertools.product(range(3), repeat=2)
        return sum(p[0, i] * p[1, j] * f(np.eye(3)[[i, j]]) for i, j in pairs)

    return jax.jit(jax.value_and_grad(mean))(logits)


def measured(estimator, f=cubic, **options):
    def loss(key, logits):
        return G.expectation(key, f, G.OneHot(logits), estimator, **options)

    return G.measure(KEY, loss, LOGITS, by_hand(f)[1], num_repeats=50_000)


def is_unbiased(result):
    bias, stderr = (np.hstack(jax.tree.leaves(tree)) for tree in (result.bias, result.stderr))
    rounding = 1e-6
    return (abs(bias) < stats.norm.isf(FALSE_ALARM_RATE / 2 / bias.size) * stderr + rounding).all()


@pytest.mark.parametrize(
    ("make", "as_one_hot"),
    [
        (G.OneHot, lambda z: z),
        (lambda logits: distrax.OneHotCategorical(logits), lambda z: z),
        (lambda logits: dist.Categorical(logits=logits).to_event(1), lambda z: jnp.eye(3)[z]),
        (lambda logits: distrax.Categorical(logits), lambda z: jnp.eye(3)[z]),
    ],
)
def test_enumeration_is_exact(make, as_one_hot):
    def loss(logits):
        return G.expectation(KEY, lambda z: cubic(as_one_hot(z)), make(logits), G.Enumerate())

    logits = np.where(LOGITS == -1, -np.inf, LOGITS)
    for ours, exact in zip(
        jax.jit(jax.value_and_grad(loss))(logits), by_hand(cubic, logits), strict=True
    ):
        np.testing.assert_allclose(ours, exact, rtol=1e-5, atol=1e-5)


@pytest.mark.slow(optimised=False)
def test_the_score_function_is_unbiased_and_its_baseline_helps():
    plain, centred = (measured(G.ScoreFunction(baseline)) for baseline in (False, True))
    assert is_unbiased(plain)
    assert is_unbiased(centred)
    assert centred.total_variance < plain.total_variance / 3


@pytest.mark.slow(optimised=False)
def test_gumbel_rao_has_the_bias_of_straight_through_with_less_variance():
    plain, averaged = measured(G.GumbelSoftmax(0.5, hard=True)), measured(G.GumbelRao(0.5))
    assert not is_unbiased(plain)
    assert (abs(plain.mean - averaged.mean) < 4.3 * np.hypot(plain.stderr, averaged.stderr)).all()
    assert averaged.total_variance < 0.7 * plain.total_variance


def test_reinmax_is_unbiased_for_quadratics_alone():
    assert is_unbiased(measured(G.ReinMax(), quadratic))
    assert not is_unbiased(measured(G.ReinMax(), cubic))


@pytest.mark.parametrize("estimator", [None, G.ScoreFunction()])
def test_a_normals_second_moment_with_a_captured_parameter(estimator):
    def loss(key, p):
        normal = dist.Normal(p["mean"], p["sd"])
        return G.expectation(key, lambda z: p["scale"] * z**2, normal, estimator)

    at, exact = {"mean": 1.5, "sd": 0.7, "scale": 1.0}, {"mean": 3, "sd": 1.4, "scale": 2.74}
    result = G.measure(KEY, loss, at, exact, num_repeats=50_000)
    assert is_unbiased(result)
    assert "gradient.mean" in repr(result)


@pytest.mark.parametrize("estimator", [G.ScoreFunction(), G.ReinMax(), G.Enumerate()])
@pytest.mark.parametrize("make", [lambda x: dist.Bernoulli(logits=x), distrax.Bernoulli])
def test_bernoullis_of_separate_examples(estimator, make):
    logits, goals = np.linspace(-2, 1, 40, dtype="f"), np.linspace(0, 2, 40, dtype="f")

    def loss(key, logits):
        def f(z):
            return (z - goals) ** 2

        return G.expectation(key, f, make(logits), estimator, per_example=True).sum()

    p = jax.nn.sigmoid(logits)
    result = G.measure(KEY, loss, logits, p * (1 - p) * (1 - 2 * goals))
    if isinstance(estimator, G.Enumerate):
        np.testing.assert_allclose(result.bias, 0, atol=1e-6)
    else:
        assert is_unbiased(result)
        assert result.variance.max() < 0.3


@pytest.mark.parametrize(
    "make",
    [
        lambda p: dist.Bernoulli(probs=p),
        lambda p: distrax.Bernoulli(probs=p, dtype=bool),
        lambda p: dist.Categorical(probs=jnp.stack([1 - p, p])),
    ],
)
def test_enumeration_keeps_the_slope_at_a_probability_of_zero(make):
    slope = jax.grad(lambda p: G.expectation(KEY, lambda z: 3.0 * z + 1, make(p), G.Enumerate()))
    np.testing.assert_allclose(jax.jit(jax.vmap(slope))(np.float32([0, 0.3, 1])), 3, rtol=1e-5)


def test_enumeration_in_batches_never_asks_about_an_impossible_outcome():
    def loss(scale):
        def f(z):
            return jnp.log(scale * z[:, 1:].sum(1)).sum() + 0 * jnp.outer(z, jnp.ones(20_000)).sum()

        return G.expectation(KEY, f, G.OneHot(np.tile([-np.inf, 0, 1], (3, 1))), G.Enumerate())

    np.testing.assert_allclose(jax.value_and_grad(loss)(2.0), [3 * np.log(2), 1.5], rtol=1e-5)


def test_numpyros_slope_is_mended_at_a_logit_of_zero():
    def mean(logit):
        counts = dist.Binomial(3, logits=logit).expand([2]).to_event(1)
        return G.expectation(KEY, jnp.sum, counts, G.Enumerate())

    np.testing.assert_allclose(jax.grad(mean)(0.0), 1.5, rtol=1e-5)


def test_many_samples_go_in_batches():
    def f(z):
        return {"mean": z, "widest": jnp.outer(z, jnp.ones(10_000)).max()}

    value = G.expectation(KEY, f, dist.Normal(np.float32([1, -2]), 1.0), num_samples=10_001)
    np.testing.assert_allclose(value["mean"], [1, -2], atol=0.04)


def test_measure_keeps_a_small_variance_beside_a_large_mean():
    def loss(key, x):
        return x @ (1e4 + 0.1 * jax.random.normal(key, x.shape))

    result = G.measure(KEY, loss, np.zeros(1000), np.full(1000, 1e4 - 1))
    np.testing.assert_allclose(result.total_variance, 10, rtol=0.005)
    np.testing.assert_allclose(result.mean_squared_error, 1010, rtol=0.005)
    with pytest.raises(js.SamplingError, match="NaN or infinite"):
        G.measure(KEY, lambda key, x: jnp.sqrt(x * jax.random.normal(key)), 1.0)


@pytest.mark.parametrize(
    "family",
    [
        dist.Uniform,
        distrax.Uniform,
        lambda _, high: distrax.Transformed(distrax.Uniform(), distrax.ScalarAffine(high)),
        lambda _, low: dist.TransformedDistribution(
            dist.Exponential(), dist.transforms.AffineTransform(low, 1.0)
        ),
    ],
)
def test_the_score_function_refuses_a_support_that_moves(family):
    def loss(high, scale):
        return G.expectation(KEY, lambda z: scale * z, family(0.0, high), G.ScoreFunction())

    assert jax.grad(jax.jit(loss), 1)(2.0, 1.0) > 0
    for function in (loss, jax.jit(loss)):
        with pytest.raises(ValueError, match="support moves"):
            jax.grad(function)(2.0, 1.0)


@pytest.mark.parametrize(
    ("distribution", "estimator", "options", "message"),
    [
        (G.OneHot(np.zeros((30, 3))), G.Enumerate(), {}, r"3\*\*30 joint outcomes"),
        (dist.Poisson(1.0), G.Enumerate(), {}, "no finite list"),
        (dist.Bernoulli(np.ones(2) / 2).mask(np.array([True, False])), G.Enumerate(), {}, "masked"),
        (types.SimpleNamespace(sample=None, log_prob=None), None, {}, "name the estimator"),
        (dist.Categorical(logits=LOGITS), G.ReinMax(), {}, "OneHot"),
        (G.OneHot(LOGITS), G.ScoreFunction(), {"num_samples": 1}, "2 or more"),
        (G.OneHot(LOGITS), None, {"per_example": True}, "one value for each example"),
        (G.OneHot(LOGITS), "score", {}, "estimator must be"),
        ((jax.random.normal, jnp.sin), None, {}, "name the estimator"),
    ],
)
def test_what_cannot_be_estimated_is_refused(distribution, estimator, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        G.expectation(KEY, lambda z: z, distribution, estimator, **options)


def test_a_measured_variance_has_a_gradient():
    def variance(scale):
        def loss(key, parameter):
            return parameter * scale * jax.random.normal(key)

        return js.gradients.measure(KEY, loss, 1.0, num_repeats=1000).total_variance

    value, gradient = jax.value_and_grad(variance)(2.0)
    np.testing.assert_allclose(gradient, value, rtol=1e-4)
