import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import potential_energy
from scipy import special

import jaxsample as js
from jaxsample.targets._supports import constrain, unconstrain


def target_of(distribution):
    def model():
        with numpyro.plate("copy", 2):
            numpyro.sample("x", distribution)

    return model, js.from_numpyro(model)


@pytest.mark.parametrize(
    "distribution",
    [
        dist.Beta(0.3, 2.0),
        dist.BetaProportion(0.2, 5.0),
        dist.Chi2(3.0),
        dist.Dirichlet(np.array([0.5, 2.0, 3.0])),
        dist.Gamma(np.array([0.4, 2.0, 7.0]), 3.0).to_event(1),
        dist.InverseGamma(2.0, 3.0),
        dist.Kumaraswamy(2.0, 0.5),
        dist.LogNormal(1.0, 2.0),
        dist.Weibull(2.0, 0.7),
    ],
    ids=lambda distribution: type(distribution).__name__,
)
def test_each_density_is_numpyros_where_that_is_accurate(distribution):
    model, target = target_of(distribution)
    assert target.names_of("log space") == ("x",)
    position = {"x": np.random.default_rng(0).normal(size=target.centre["x"].shape).astype("f")}
    ours, theirs = jax.jit(lambda x: (target(x), -potential_energy(model, (), {}, x)))(position)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize(
    ("distribution", "constant"),
    [(dist.Beta(2.0, 0.01), -special.betaln(2, 0.01)), (dist.Kumaraswamy(2.0, 0.01), -4.598)],
)
def test_densities_hold_past_the_last_float(distribution, constant):
    _, target = target_of(distribution)
    far = {"x": jnp.full(2, 1000.0)}
    assert target(far) == pytest.approx(2 * (constant - 10), abs=1e-3)
    assert (target.constrain(far)["x"] < 1).all()


def test_a_prior_may_depend_on_a_site_that_is_summed_out():
    def model():
        with numpyro.plate("row", 3):
            kind = numpyro.sample("kind", dist.Bernoulli(0.5))
            numpyro.sample("x", dist.Gamma(1.0 + kind))

    target, x = js.from_numpyro(model), np.array([0.5, 1.0, 3.0], "f")
    expected = np.log(x * np.exp(-x) * (1 + x) / 2).sum()
    assert target({"x": np.log(x)}) == pytest.approx(expected, rel=1e-5)


def test_small_shares_of_a_simplex_survive_the_round_trip():
    shares, simplex = jnp.array([1.0, 1e-12, 1e-25]), dist.constraints.simplex
    np.testing.assert_allclose(constrain(simplex, unconstrain(simplex, shares))[0], shares, 1e-4)
