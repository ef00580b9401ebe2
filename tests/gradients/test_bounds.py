import itertools

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

import jaxsample as js
from tests.gradients.test_estimators import is_unbiased
from tests.helpers import KEY, assert_mean

G = js.gradients
# z ~ N(0, 1) and x ~ N(z, 1), so z | x ~ N(x / 2, 1 / 2). Three examples of two numbers.
X = np.float32([[0.5, -1.0], [2.0, 0.3], [-0.7, 1.5]])
LOG_EVIDENCE = stats.norm(0, 2**0.5).logpdf(X).sum(1)
LOGITS = np.float32([[1.0, -0.5, 0.3], [0.0, 0.8, -1.0]])
FITS = np.float32([[-1.0, -3.0, 0.5], [-2.0, -0.5, -4.0]])


def log_likelihood(z):
    return norm.logpdf(X, z).sum(1)


def test_the_gaussian_kl_matches_quadrature_and_stays_precise_near_zero():
    q, p = stats.norm(0.5, np.exp(-0.6)), stats.norm(-1, np.exp(0.2))
    exact = q.expect(lambda z: q.logpdf(z) - p.logpdf(z))
    ours = G.gaussian_kl(np.full((3, 2), 0.5), -1.2, -1, 0.4, axis=0)
    np.testing.assert_allclose(ours, [3 * exact] * 2, rtol=1e-5)
    np.testing.assert_allclose(G.gaussian_kl(0, 1e-3), 0.25e-6, rtol=2e-3)


def test_the_categorical_kl_takes_impossible_classes():
    logits = np.float32([[1, -np.inf, 0], [1, 2, 0], [0, -200, 1]])
    priors = np.float32([[0, 1, 2], [0, 1, 2], [0, -np.inf, 1]])
    exact = special.rel_entr(*(special.softmax(np.float64(x), 1) for x in (logits, priors)))
    np.testing.assert_allclose(G.categorical_kl(logits - 1e6, priors), exact.sum(1), rtol=1e-5)
    slopes = jax.grad(lambda *both: G.categorical_kl(*both), (0, 1))(logits[0], priors[0])
    assert np.isfinite(slopes).all()
    assert G.categorical_kl([3, 3, 0], mask=[True, True, False]) < 1e-6
    with pytest.raises(ValueError, match="no NaN"):
        G.categorical_kl([0, np.nan])


def test_both_bounds_are_tight_at_the_true_posterior():
    posterior, prior = distrax.Normal(X / 2, 0.5**0.5), distrax.Normal(0.0, 1.0)
    for bound in (G.elbo, G.importance_weighted_bound):
        ours = bound(KEY, log_likelihood, posterior, prior, num_samples=3)
        np.testing.assert_allclose(ours, LOG_EVIDENCE, rtol=1e-5)


def test_the_bounds_rise_from_the_elbo_to_the_evidence():
    posterior, prior = dist.Normal(X, 1.2).to_event(1), dist.Normal(0.0, 1.0)
    gap = (np.log(0.5**0.5 / 1.2) + (1.2**2 + (X / 2) ** 2) - 0.5).sum(1)

    def many(bound, count):
        def one(key):
            return bound(key, log_likelihood, posterior, prior, num_samples=count)

        return jax.vmap(one)(jax.random.split(KEY, 2000))[:, None]

    assert_mean(many(G.elbo, 1), LOG_EVIDENCE - gap)
    assert_mean(many(G.importance_weighted_bound, 1), LOG_EVIDENCE - gap)
    assert_mean(np.exp(many(G.importance_weighted_bound, 200)), np.exp(LOG_EVIDENCE))


def test_a_discrete_elbo_is_exact_by_enumeration():
    p = special.softmax(LOGITS, 1)
    exact = (p * (FITS - np.log(3 * p))).sum(1)
    for posterior, prior, fit in (
        (G.OneHot(LOGITS), G.OneHot(np.zeros(3)), lambda z: (z * FITS).sum(1)),
        (
            dist.Categorical(logits=LOGITS),
            dist.Categorical(logits=np.zeros(3)),
            lambda z: jnp.asarray(FITS)[np.arange(2), z],
        ),
    ):
        np.testing.assert_allclose(G.elbo(KEY, fit, posterior, prior, G.Enumerate()), exact, 1e-5)


def test_the_discrete_importance_weighted_bound_has_an_unbiased_gradient():
    def by_hand(logits):
        log_q = jax.nn.log_softmax(logits)
        picks = np.array(list(itertools.product(range(3), repeat=3)))
        bounds = jax.nn.logsumexp((FITS - np.log(3) - log_q)[:, picks], -1) - np.log(3)
        return (jnp.exp(log_q[:, picks].sum(-1)) * bounds).sum()

    def measured(estimator):
        def loss(key, logits):
            models = lambda z: (z * FITS).sum(1), G.OneHot(logits), G.OneHot(np.zeros(3))
            return G.importance_weighted_bound(key, *models, estimator, num_samples=3).sum()

        return G.measure(KEY, loss, LOGITS, jax.grad(by_hand)(LOGITS), num_repeats=50_000)

    centred, plain = measured(None), measured(G.ScoreFunction(baseline=False))
    assert is_unbiased(centred)
    assert is_unbiased(plain)
    assert centred.total_variance < plain.total_variance


def test_a_likelihood_that_is_not_summed_within_examples_is_refused():
    with pytest.raises(ValueError, match="one value for each example"):
        G.elbo(KEY, lambda z: z @ np.ones((2, 5)), dist.Normal(X), dist.Normal())


@pytest.mark.parametrize(
    ("posterior", "prior", "message"),
    [
        (dist.Normal(np.zeros((2, 1))), distrax.Normal(np.zeros(5), 1.0), "A draw of prior"),
        (G.OneHot(LOGITS), distrax.Categorical(np.zeros(3)), "both be one-hot"),
    ],
)
def test_a_prior_that_does_not_fit_is_refused(posterior, prior, message):
    for bound in (G.elbo, G.importance_weighted_bound):
        with pytest.raises(ValueError, match=message):
            bound(KEY, lambda z: jnp.zeros(2), posterior, prior, num_samples=2)


def test_the_bounds_gradients_in_a_gaussians_mean():
    for bound in (G.elbo, G.importance_weighted_bound):

        def loss(key, mean, bound=bound):
            models = log_likelihood, dist.Normal(mean, 0.8), dist.Normal()
            return bound(key, *models, num_samples=1).sum()

        assert is_unbiased(G.measure(KEY, loss, X, -X))


def test_a_bernoulli_elbo_by_reinmax_is_unbiased_for_a_linear_fit():
    def loss(key, logits):
        models = dist.Bernoulli(logits=logits), distrax.Bernoulli(probs=0.2)
        return G.elbo(key, lambda z: (z * FITS).sum(1), *models, G.ReinMax()).sum()

    p = special.expit(LOGITS)
    assert is_unbiased(G.measure(KEY, loss, LOGITS, p * (1 - p) * (FITS - LOGITS + np.log(0.25))))


def test_a_kl_with_no_exact_formula_is_sampled():
    posterior, prior = dist.Kumaraswamy(2.0, 0.8), dist.Beta(1.0, 5.0)
    z = (1 - np.linspace(0, 1, 10**6 + 1)[1:-1] ** 1.25) ** 0.5
    terms = stats.beta(1, 5).logpdf(z) - np.log(1.6 * z * (1 - z**2) ** -0.2)
    ours = G.elbo(KEY, lambda z: 0 * z, posterior, prior, num_samples=20_000)
    assert abs(ours - terms.mean()) < 4 * terms.std() / 20_000**0.5


def test_draws_outside_the_priors_support_leave_the_gradient_finite():
    def bound(mean):
        models = lambda z: 0 * z, dist.Normal(mean), dist.LogNormal()
        return G.importance_weighted_bound(KEY, *models, num_samples=100)

    assert np.isfinite(jax.value_and_grad(bound)(1.0)).all()
