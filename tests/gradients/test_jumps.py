import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxsample as js
from tests.helpers import FALSE_ALARM_RATE, KEY

G = js.gradients
MEAN, DENSITY = 0.3, stats.norm.pdf(0.3)
JUMPING = {
    "indicator": lambda z: z > 0,
    "where": lambda z: jnp.where(jnp.tanh(z) > 0, 3.0, -1.0).sum() ** 2,
    "cond": lambda z: jax.lax.cond(z.sum() > 0, lambda: 1.0, lambda: 0.0),
    "floor": lambda z: jnp.floor(z).mean(),
    "argmax": lambda z: jnp.array([1.0, 4.0])[z.argmax()],
    "beside a slope": lambda z: jnp.mean(z**2 - 2 * jnp.sign(z)),
}
CONTINUOUS = {
    "relu": jax.nn.relu,
    "gated": lambda z: z * (z > 0),
    "leaky": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "huber": lambda z: jnp.where(abs(z) < 1, z**2 / 2, abs(z) - 0.5),
    "sorted": lambda z: jnp.sort(z)[0] + z[z.argmax()],
    "interpolated": lambda z: jnp.interp(z, jnp.arange(3.0), jnp.array([0.0, 2, 1])),
    "floor and rest": lambda z: 2 * (whole := jnp.floor(z)) + 2 * (z - whole),
    "periodic": lambda z: jnp.cos(z - 2 * np.pi * jnp.round(z / (2 * np.pi))),
    "guarded": lambda z: z + jnp.where(jnp.exp(z) > 0, 0, -jnp.inf),
    "a prior": lambda z: z + dist.Uniform(0, 1, validate_args=True).log_prob(jax.nn.sigmoid(z)),
    "counting NaNs": lambda z: z + jnp.isnan(z).sum(),
    "straight through": lambda z: jnp.round(z) + z - jax.lax.stop_gradient(z),
    "with a metric": lambda z: (z**2, z > 0),
    "constant": lambda z: 1.0,
}


def trace_gradient(f, family=dist.Normal):
    def loss(mean):
        values = G.expectation(KEY, f, family(mean * jnp.ones(2), 1.0), G.Pathwise())
        return jax.tree.leaves(values)[0].sum()

    jax.make_jaxpr(jax.grad(loss))(MEAN)


@pytest.mark.parametrize(
    ("f", "exact"),
    [(lambda z: jnp.where(z > 0, 1.0, 0.0), DENSITY), (lambda z: z + (z > 0), 1 + DENSITY)],
)
@pytest.mark.parametrize("num_samples", [None, 1])
def test_the_default_is_unbiased_for_a_function_that_jumps(f, exact, num_samples):
    def loss(mean, key):
        return G.expectation(key, f, dist.Normal(mean, 1.0), num_samples=num_samples)

    slopes = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(MEAN, jax.random.split(KEY, 20_000))
    assert stats.ttest_1samp(np.float64(slopes), exact).pvalue > FALSE_ALARM_RATE


@pytest.mark.parametrize("name", JUMPING)
def test_pathwise_warns_of_a_jump_only_when_it_is_differentiated(name):
    normal = dist.Normal(np.zeros(2), 1.0)
    jax.make_jaxpr(lambda key: G.expectation(key, JUMPING[name], normal, G.Pathwise()))(KEY)
    with pytest.warns(js.SamplingWarning, match="leaves the jumps out"):
        trace_gradient(JUMPING[name])


@pytest.mark.parametrize("name", CONTINUOUS)
def test_branches_that_meet_raise_no_alarm(name):
    trace_gradient(CONTINUOUS[name])


def test_a_penalty_outside_the_support_raises_no_alarm():
    trace_gradient(lambda z: z + 1e6 * (z < 0), dist.LogNormal)


@pytest.mark.parametrize("bound", [G.elbo, G.importance_weighted_bound])
def test_the_bounds_see_a_likelihood_that_jumps(bound):
    def slope(mean, estimator):
        posterior, prior = dist.Normal(mean, 1.0), dist.Normal(0.0, 1.0)
        return bound(KEY, jnp.sign, posterior, prior, estimator, num_samples=4)

    assert jax.grad(slope)(MEAN, None) == jax.grad(slope)(MEAN, G.ScoreFunction())
