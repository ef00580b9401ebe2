import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import jaxsample as js
from jaxsample.mcmc._checks import cross_check
from tests.helpers import KEY, standard_normal

Y = np.array([0.3, 1.9, 1.1, -0.4, 2.6, 0.9, 1.4, 0.1])
NUTS_KEY = jax.random.key(1)


def model(y):
    mu = numpyro.sample("mu", dist.Normal(0, 3))
    sigma = numpyro.sample("sigma", dist.Gamma(2, 2))
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def log_density(x):
    return numpyro.infer.util.log_density(model, (Y,), {}, x)[0]


@pytest.fixture(scope="module")
def checked():
    target = js.from_numpyro(model, Y)
    result = js.mcmc.sample(KEY, target)
    return target, result, js.mcmc.cross_check(NUTS_KEY, target, result)


@pytest.mark.slow(optimised=False)
def test_right_draws_pass(checked):
    check = checked[2]
    assert check.ok
    assert check.names == ("mu", "sigma")
    assert check.z.shape == (2, 5)
    assert "Agrees with NUTS" in repr(check)


def shifted(draws):
    return draws | {"mu": draws["mu"] + draws["mu"].std() / 5}


def narrowed(draws):
    return draws | {"mu": draws["mu"].mean() + 0.8 * (draws["mu"] - draws["mu"].mean())}


def without_jacobian(draws):
    def forgetful(x):
        return log_density({"mu": x["mu"], "sigma": jnp.exp(x["sigma"])})

    wrong = js.mcmc.sample(KEY, forgetful, {"mu": 0.0, "sigma": 0.0}).draws
    return wrong | {"sigma": jnp.exp(wrong["sigma"])}


@pytest.mark.parametrize(
    ("spoil", "culprit"), [(shifted, "of mu"), (narrowed, "of mu"), (without_jacobian, "of sigma")]
)
def test_wrong_draws_fail(checked, monkeypatch, spoil, culprit):
    target, result, right = checked
    # The same NUTS run serves every comparison.
    monkeypatch.setattr(cross_check, "run_nuts", lambda *_, **__: (right.nuts_draws, np.zeros(1)))
    with pytest.warns(js.SamplingWarning, match=f"disagree with NUTS.*{culprit}"):
        check = js.mcmc.cross_check(NUTS_KEY, target, result.replace(draws=spoil(result.draws)))
    assert check.nuts_converged
    assert not check.ok


def test_stuck_draws_cannot_hide_behind_their_large_error(checked, monkeypatch):
    target, result, right = checked
    monkeypatch.setattr(cross_check, "run_nuts", lambda *_, **__: (right.nuts_draws, np.zeros(1)))
    stuck = jax.tree.map(lambda x: jnp.repeat(x[:64, :1], x.shape[1], 1), result.draws)
    with pytest.warns(js.SamplingWarning, match="Sample for longer"):
        js.mcmc.cross_check(NUTS_KEY, target, result.replace(draws=stuck))


@pytest.mark.slow(optimised=False)
def test_a_function_with_constraints():
    init, bounds = {"mu": 0.0, "sigma": 1.0}, {"sigma": constraints.positive}
    result = js.mcmc.sample(KEY, log_density, init, constraints=bounds)
    assert js.mcmc.cross_check(NUTS_KEY, log_density, result).ok


@pytest.mark.slow(optimised=False)
def test_it_says_when_nuts_did_not_converge(checked):
    target, result, _ = checked
    with pytest.warns(js.SamplingWarning, match="NUTS itself did not converge"):
        check = js.mcmc.cross_check(NUTS_KEY, target, result, num_warmup=5, num_draws=20)
    assert not check.nuts_converged
    assert len(check.problems) == 1


def test_bad_arguments(checked):
    target, result, _ = checked
    with pytest.raises(TypeError, match=r"result\.replace"):
        js.mcmc.cross_check(KEY, target, result.draws)
    with pytest.raises(TypeError, match="from_numpyro"):
        js.mcmc.cross_check(KEY, standard_normal, result)
    with pytest.raises(ValueError, match="model's sites"):
        js.mcmc.cross_check(KEY, target, result.replace(draws={"mu": result.draws["mu"]}))
