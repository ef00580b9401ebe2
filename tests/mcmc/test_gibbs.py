import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import jaxsample as js
from jaxsample.mcmc import HMC, Enumeration, Gibbs, RandomWalk
from tests.helpers import KEY, assert_frequencies, assert_mean, assert_moments

RHO = 0.9
ORIGIN = {"x": 0.0, "y": 0.0}


def given(other):
    return lambda key, at: RHO * at[other] + (1 - RHO**2) ** 0.5 * jax.random.normal(key)


def correlated(at):
    return -(at["x"] ** 2 - 2 * RHO * at["x"] * at["y"] + at["y"] ** 2) / (2 * (1 - RHO**2))


def assert_correlated(result):
    draws = np.stack([result.draws["x"], result.draws["y"]], -1)
    assert_moments(draws, 0, np.array([[1, RHO], [RHO, 1]]))


@pytest.mark.parametrize("order", ["fixed", "random"])
def test_each_block_sees_the_latest_of_the_others(order):
    kernel = Gibbs({"x": given("y"), "y": given("x")}, order)
    result = js.mcmc.sample(KEY, None, ORIGIN, kernel=kernel, num_draws=1000)
    assert_correlated(result)
    # In a fixed order, x is drawn from the last step's y.
    lagged = result.draws["x"][:, 1:] * result.draws["y"][:, :-1]
    assert_mean(lagged, RHO if order == "fixed" else (RHO + RHO**3) / 2)


@pytest.mark.slow(optimised=False)
def test_a_blocks_kernel_is_tuned():
    kernel = Gibbs({"x": RandomWalk(), "y": given("x")})
    result = js.mcmc.sample(KEY, correlated, ORIGIN, kernel=kernel, num_draws=2000)
    assert_correlated(result)
    assert result.acceptance_rate == pytest.approx(0.444, abs=0.03)


def test_a_draw_that_leaves_the_targets_support_is_reported():
    kernel = Gibbs({"x": given("y"), "y": given("x")})

    def cut(at):
        return jnp.where(at["x"] < 2, correlated(at), -jnp.inf)

    with pytest.warns(js.SamplingWarning, match="not from the target's conditional"):
        js.mcmc.sample(KEY, cut, ORIGIN, kernel=kernel, num_draws=1000)


def draws_alone(draw, constraint):
    kernel, bounds = Gibbs({"p": lambda key, at: draw(key)}), {"p": constraint}
    return js.mcmc.sample(KEY, None, {"p": 0.5}, kernel=kernel, constraints=bounds, num_draws=500)


@pytest.mark.slow(optimised=False)
def test_draws_that_round_onto_a_bound_are_kept():
    result = draws_alone(lambda key: jax.random.beta(key, 0.05, 0.05), constraints.unit_interval)
    assert_mean(result.draws["p"], 0.5)


@pytest.mark.slow(optimised=False)
def test_draws_beyond_a_bound_are_rejected():
    result = draws_alone(lambda key: jax.random.normal(key), constraints.positive)
    assert_mean(result.draws["p"], stats.halfnorm.mean())
    with pytest.warns(js.SamplingWarning, match="hardly move"):
        draws_alone(lambda key: -jax.random.exponential(key), constraints.positive)


def test_a_step_of_ones_own_knows_a_models_constraints():
    target = js.from_numpyro(lambda: numpyro.sample("s", dist.Exponential()))
    kernel = Gibbs({"s": lambda key, at: 3.0})
    state = kernel.init(target, {"s": jnp.zeros(4)})
    state, _ = kernel.step(KEY, target, state, kernel.init_tuning(state))
    np.testing.assert_allclose(state.position["s"], np.log(3), rtol=1e-6)


def test_a_kernel_with_its_own_state_is_not_nested_unless_it_says_so():
    class Persistent(js.mcmc.Kernel):
        def init(self, target, positions):
            return super().init(target, positions)

    with pytest.raises(ValueError, match="is_memoryless = True"):
        Gibbs({"x": Persistent()})


def test_enumeration_leaves_a_value_that_it_does_not_list():
    kernel, flat = Enumeration(2), lambda k: 0.0 * k
    state = kernel.init(flat, jnp.full(100, 7))
    state, _ = kernel.step(KEY, flat, state, kernel.init_tuning(state))
    assert (state.position == 7).all()
    with pytest.raises(js.SamplingError, match="is 7, which Enumeration does not list"):
        js.mcmc.sample(KEY, flat, 7, kernel=kernel)


@pytest.mark.slow(optimised=False)
def test_a_discrete_mode_far_from_init_is_reported():
    def target(at):
        return -((at["x"] - jnp.array([-1, 0, 12])[at["k"]]) ** 2) / 2

    kernel = Gibbs({"k": Enumeration(3), "x": RandomWalk()})
    with pytest.warns(js.SamplingWarning, match="separate modes"):
        js.mcmc.sample(KEY, target, {"k": 0, "x": 0.0}, kernel=kernel)


@pytest.mark.slow(optimised=False)
def test_enumeration_of_an_array_with_a_forbidden_value():
    values, coupling = np.array([-2, 0, 1, 5]), np.array([0.3, -0.2, 0.1])

    def target(z):
        return jnp.where(z[0] == 5, -jnp.inf, (coupling * z * jnp.roll(z, 1)).sum() / 2)

    result = js.mcmc.sample(
        KEY, target, np.zeros(3, int), kernel=Enumeration(values), num_draws=200, thin=10
    )
    worlds = np.array(list(itertools.product(values, repeat=3)))
    chances = np.exp(np.asarray(jax.vmap(target)(worlds), float))
    assert_frequencies(np.searchsorted(values, result.draws) @ [16, 4, 1], chances)


@pytest.mark.slow(optimised=False)
def test_discrete_and_continuous_blocks_mix():
    weights, means = np.array([0.2, 0.5, 0.3]), np.array([-1.0, 0.5, 2.0])

    def target(at):
        offset = at["x"] - jnp.asarray(means)[at["k"]]
        return jnp.log(weights)[at["k"]] - offset**2 / 2 - (at["y"] - at["x"]) ** 2 / 8

    kernel = Gibbs({"k": Enumeration(3), ("x", "y"): HMC()}, "random")
    draws = js.mcmc.sample(KEY, target, {"k": 0, **ORIGIN}, kernel=kernel, num_draws=2000).draws
    is_in = np.asarray(draws["k"])[..., None] == np.arange(3)
    assert_mean(is_in, weights)
    assert_mean(is_in * np.asarray(draws["y"])[..., None], weights * means)
    assert_mean((draws["y"] - draws["x"]) ** 2, 4)


@pytest.mark.slow(optimised=False)
def test_a_draw_sees_and_gives_a_models_constrained_values():
    y = np.array([0.4, 2.1, 1.3, 3.0, 1.7])

    def model():
        precision = numpyro.sample("precision", dist.Gamma(2, 1))
        mean = numpyro.sample("mean", dist.Normal(0, precision**-0.5))
        numpyro.sample("y", dist.Normal(mean, precision**-0.5), obs=y)

    def draw_precision(key, at):
        rate = 1 + (at["mean"] ** 2 + ((y - at["mean"]) ** 2).sum()) / 2
        return jax.random.gamma(key, 2 + (len(y) + 1) / 2) / rate

    kernel = Gibbs({"precision": draw_precision, "mean": RandomWalk()})
    draws = js.mcmc.sample(KEY, js.from_numpyro(model), kernel=kernel, num_draws=1000).draws
    mean = y.sum() / (len(y) + 1)
    exact = stats.gamma(2 + len(y) / 2, scale=1 / (1 + (y @ y - mean * y.sum()) / 2))
    assert_mean(draws["mean"], mean)
    assert_mean(draws["precision"], exact.mean())
    assert_mean(draws["precision"] ** 2, exact.moment(2))


@pytest.mark.slow(optimised=False)
def test_an_ensemble_and_a_gibbs_as_blocks():
    kernel = Gibbs({"x": js.mcmc.Stretch(), ("y",): Gibbs({"y": RandomWalk()})})
    result = js.mcmc.sample(KEY, correlated, ORIGIN, kernel=kernel, num_draws=3000)
    assert result.num_groups < result.num_chains
    assert_correlated(result)


@pytest.mark.parametrize(
    ("updates", "init", "message"),
    [
        ({"x": HMC(), "y": HMC(), "z": HMC()}, ORIGIN, r"updates names \['z'\]"),
        ({"x": HMC()}, ORIGIN, r"No block updates \['y'\]"),
        ({"x": HMC, "y": HMC()}, ORIGIN, "The update of 'x' must be a kernel"),
        ({"x": HMC(), "y": Enumeration(2)}, ORIGIN, "In block 'y'.*Write 0 for 0.0"),
        ({"x": HMC(), "y": HMC()}, {"x": 0.0, "y": 0}, "In block 'y'.*HMC"),
        ({"x": HMC(), "y": lambda key, at: jnp.zeros(2)}, ORIGIN, "The draw of 'y'"),
        ({("x", "y"): js.mcmc.ParallelTempering()}, ORIGIN, "has to be outermost"),
        ([HMC()], ORIGIN, "updates must be a dict"),
    ],
)
def test_bad_updates(updates, init, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.mcmc.sample(KEY, correlated, init, kernel=Gibbs(updates))


def test_a_kernel_needs_a_target():
    with pytest.raises(TypeError, match="target may be None only"):
        js.mcmc.sample(KEY, None, ORIGIN, kernel=Gibbs({"x": HMC(), "y": given("x")}))


@pytest.mark.parametrize("values", [0, 10**9, [1, 1], [0.5, 1.5], [[0, 1]]])
def test_bad_values_to_enumerate(values):
    with pytest.raises((TypeError, ValueError), match="values"):
        Enumeration(values)
