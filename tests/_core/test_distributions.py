import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from jaxsample._core.distributions import as_distribution
from tests.helpers import KEY, assert_follows


@pytest.mark.parametrize(
    "value",
    [
        dist.Normal(1.0, 2.0),
        distrax.Normal(1.0, 2.0),
        (
            lambda key: 1 + 2 * jax.random.normal(key),
            lambda x: jax.scipy.stats.norm.logpdf(x, 1, 2),
        ),
    ],
    ids=["numpyro", "distrax", "pair"],
)
def test_every_kind_gives_draws_and_densities(value):
    distribution = as_distribution("proposal", value)
    assert_follows(jax.vmap(distribution.sample)(jax.random.split(KEY, 20_000)), stats.norm(1, 2))
    assert distribution.log_prob(jnp.array(0.3)) == pytest.approx(stats.norm(1, 2).logpdf(0.3))


def test_the_support_holds_after_passing_through_jit():
    log_prob = jax.jit(lambda value, x: as_distribution("proposal", value).log_prob(x))
    assert log_prob(dist.Exponential(1.0), -1.0) == -np.inf
    assert log_prob(dist.Exponential(1.0), 2.0) == -2


@pytest.mark.parametrize("family", [dist.Normal, distrax.Normal])
def test_a_batch_is_refused(family):
    with pytest.raises(ValueError, match=r"proposal.*to_event\(1\)"):
        as_distribution("proposal", family(jnp.zeros(3), 1.0))


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="proposal must be a NumPyro or Distrax"):
        as_distribution("proposal", jnp.sin)


def test_a_distrax_bernoulli_has_only_two_outcomes():
    coin = as_distribution("coin", distrax.Bernoulli(probs=0.5))
    assert coin.log_prob(jnp.int32(1)) > coin.log_prob(jnp.int32(2)) == -jnp.inf
