"""Moves that the user wrote are tested against the target."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpyro.distributions import constraints

import jaxsample as js
from jaxsample.mcmc import Gibbs, MetropolisHastings
from jaxsample.mcmc._checks.balance import trial_flows
from tests.helpers import KEY

pytestmark = pytest.mark.filterwarnings("ignore::jaxsample.SamplingWarning")
CENTRES = np.array([-1.0, 0.0, 2.0], "f")


def labelled(at):
    """It is finite for any `k`, as the index is clamped."""
    return -((at["x"] - jnp.asarray(CENTRES)[at["k"]]) ** 2) / 2


def by_draws(key, shift=0.0, sd=1.0, power=1.0):
    """All of these share their compiled programs."""

    def draw_x(shift, sd, key, at):
        return jnp.asarray(CENTRES)[at["k"]] + shift + sd * jax.random.normal(key)

    def draw_k(power, key, at):
        return jax.random.categorical(key, -power * (at["x"] - CENTRES) ** 2 / 2)

    shift, sd, power = jnp.array([shift, sd, power])
    kernel = Gibbs({"x": Partial(draw_x, shift, sd), "k": Partial(draw_k, power)})
    return js.mcmc.sample(key, labelled, {"k": 0, "x": 0.0}, kernel=kernel, num_draws=1000)


@pytest.mark.parametrize(
    ("error", "name"), [({"shift": 0.3}, "."), ({"sd": 1.6}, "."), ({"power": 0.5}, "k")]
)
def test_a_wrong_conditional_is_reported(error, name):
    with pytest.raises(js.SamplingError, match=f"draws of {name} do not follow the target"):
        by_draws(KEY, **error).check()


@pytest.mark.slow
def test_right_conditionals_raise_at_most_two_alarms_in_two_hundred_runs():
    assert sum(not by_draws(key).ok for key in jax.random.split(KEY, 200)) <= 2


def test_a_proposal_that_is_not_symmetric_needs_its_density():
    def run(power):
        kernel = MetropolisHastings(
            lambda key, x: x * jnp.exp(jax.random.normal(key)),
            Partial(lambda power, to, from_: -power * jnp.log(to), jnp.array(power)),
        )
        starts = np.linspace(1, 5, 64)
        return js.mcmc.sample(
            KEY, lambda x: 3 * jnp.log(x) - x, starts=starts, kernel=kernel, num_draws=4000
        )

    assert run(1.0).ok
    with pytest.raises(js.SamplingError, match="log_proposal"):
        run(0.0).check()


def test_the_jacobian_of_constraints_is_not_taken_for_a_target():
    kernel = Gibbs({"s": lambda key, at: jax.random.exponential(key)})
    settings = {"kernel": kernel, "constraints": {"s": constraints.positive}, "num_draws": 1000}
    assert js.mcmc.sample(KEY, None, {"s": 1.0}, **settings).ok


def _symmetric(rng, size):
    noise = rng.standard_normal((size, 2, 2))
    return (noise + noise.swapaxes(1, 2)) / 2


@pytest.mark.parametrize(
    ("draw", "target"),
    [
        (lambda rng, n: rng.exponential(size=n), lambda x: -x),
        (lambda rng, n: rng.standard_cauchy(n), lambda x: -jnp.log1p(x**2)),
        (lambda rng, n: rng.dirichlet([3] * 3, n), lambda p: 2 * jnp.log(p).sum()),
        (lambda rng, n: np.sort(rng.exponential(size=(n, 3))), lambda x: -x.sum()),
        (lambda rng, n: rng.random((n, 4)).argsort(), lambda order: 1.0 * order.sum()),
        (lambda rng, n: rng.choice([0, 1, 5], n, p=[1 / 9, 2 / 9, 6 / 9]), jnp.log1p),
        (_symmetric, lambda x: -((x + x.T) ** 2).sum() / 8),
    ],
    ids=["bound", "heavy tails", "simplex", "ordered", "permutation", "gaps", "symmetric"],
)
def test_limits_that_the_target_does_not_state_are_no_alarm(draw, target):
    @jax.jit
    def imbalance(positions):
        state = js.mcmc.State(positions, js.mcmc.log_densities(target, positions))
        return trial_flows(KEY, target, state, True).imbalance("")

    assert not imbalance(np.moveaxis(draw(np.random.default_rng(0), 100_000), 0, -1)).occurred
