"""Estimates that rounding, or an output that never varied, would leave wrong and ok."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import binom
from scipy import special, stats

import jaxsample as js
from tests.estimate.coverage import near_one, repeat
from tests.helpers import KEY, standard_normal

NORMAL, WIDE, FAR = dist.Normal(0.0, 1.0), dist.Normal(0.0, 1.5), dist.Normal(1.7e9, 30)
WENT_LEFT = np.arange(4000)[:, None] % 2
OLD, NEW = np.full((4000, 1), np.log(0.5)), np.log(np.where(WENT_LEFT, 0.6, 0.4))
slow = pytest.mark.slow(optimised=False)


def expectation(f, distribution, key=KEY):
    return js.estimate.expectation(key, f, distribution, 10_000)


def importance(f, target, proposal, key=KEY):
    return js.estimate.importance(key, f, target, proposal, 10_000)


def stratified(f, distribution, key=KEY):
    return js.estimate.stratified(key, f, [distribution] * 2, [0.3, 0.7], 10_000)


def far_square(x):
    return (x - 1.7e9) ** 2


def rarely_large(z):
    return jnp.where(z > 4.5, 1e6, 1.0)


def case(name, estimate, *arguments, truth, cause, marks=slow):
    return pytest.param(functools.partial(estimate, *arguments), truth, cause, id=name, marks=marks)


@pytest.mark.parametrize(
    ("estimate", "truth", "cause"),
    [
        case("far", expectation, far_square, FAR, truth=900, cause="far from zero", marks=()),
        case("far strata", stratified, far_square, FAR, truth=900, cause="far from zero"),
        case(
            "near 1",
            importance,
            jnp.abs,
            near_one(0.3),
            near_one(0.15),
            truth=1 / 1.3,
            cause="bound",
        ),
        case(
            "underflow to 0",
            expectation,
            lambda x: x**0.01,
            lambda key: jax.random.uniform(key) ** 100,
            truth=0.5,
            cause="bound",
        ),
        case(
            "Dirichlet",
            expectation,
            lambda x: jnp.log(x[0]),
            dist.Dirichlet(jnp.full(3, 0.02)),
            truth=special.digamma(0.02) - special.digamma(0.06),
            cause="bound",
        ),
        case(
            "too rare",
            importance,
            lambda z: z > 15,
            NORMAL,
            dist.Normal(15.0, 1.0),
            truth=stats.norm.sf(15),
            cause="never varied",
        ),
        case(
            "cancelling",
            importance,
            lambda p: 8e7 * (p - 0.5) ** 2,
            lambda p: binom.logpmf(1e7, 2e7, p),
            dist.Normal(0.5, 2e-4),
            truth=1,
            cause="target's log density",
        ),
        case(
            "constant",
            importance,
            jnp.square,
            lambda x: standard_normal(x) - 1e8,
            WIDE,
            truth=1,
            cause="log density is about",
        ),
        case(
            "box",
            js.estimate.integrate,
            KEY,
            far_square,
            1.7e9,
            1.7e9 + 90,
            1000,
            truth=90**3 / 3,
            cause="narrow for its distance",
        ),
        case(
            "pole",
            js.estimate.integrate,
            KEY,
            lambda x: (x - 4000) ** -0.25,
            4000,
            4001,
            2**16,
            "sobol",
            truth=4 / 3,
            cause="pole",
        ),
        case(
            "logs",
            js.estimate.off_policy,
            WENT_LEFT,
            NEW - 3e6,
            OLD - 3e6,
            truth=0.6,
            cause="logged",
        ),
    ],
)
def test_float32_is_not_the_users_problem(estimate, truth, cause):
    result = estimate()
    assert abs(result.value - truth) < 4 * result.stderr < 0.2 * abs(truth)
    assert cause in result.float64_reason
    assert result.float64_reason in repr(result)
    assert not jax.enable_x64.value


def test_under_jit_the_cure_is_named():
    (problem,) = jax.jit(lambda: expectation(far_square, FAR))().problems
    assert "far from zero" in problem
    assert "jax_enable_x64" in problem


@slow
@pytest.mark.parametrize(
    "estimate",
    [
        lambda: importance(lambda x: x, dist.Beta(1, 0.1), dist.Beta(1, 0.05)),
        lambda: expectation(lambda x: jnp.log1p(-x), dist.Beta(1, 0.1)),
    ],
    ids=["importance", "expectation"],
)
def test_mass_that_float64_loses_too_is_reported(estimate):
    with pytest.warns(js.SamplingWarning, match="nearer to a bound"):
        estimate()


@pytest.mark.parametrize(
    "estimate",
    [
        pytest.param(lambda: expectation(rarely_large, NORMAL), id="expectation"),
        pytest.param(
            lambda: importance(rarely_large, NORMAL, dist.Normal(0.1, 1.0)), id="plain", marks=slow
        ),
        pytest.param(
            lambda: importance(rarely_large, standard_normal, NORMAL),
            id="self-normalised",
            marks=slow,
        ),
        pytest.param(lambda: stratified(rarely_large, NORMAL), id="stratified", marks=slow),
        pytest.param(
            lambda: js.estimate.integrate(KEY, rarely_large, 0, 4.50001, 1000),
            id="integrate",
            marks=slow,
        ),
        pytest.param(
            lambda: js.estimate.off_policy(0 * OLD + 1, NEW, OLD, method="weighted"),
            id="off_policy",
            marks=slow,
        ),
    ],
)
def test_a_float_that_never_varied_is_reported(estimate):
    assert "the same at every draw" in jax.jit(estimate)().problems[0]


def test_constants_and_true_atoms_stay_in_float32_and_are_ok():
    def sample(key):
        z = jax.random.normal(key)
        return {"censored": jnp.minimum(z, 1), "label": jnp.where(z > 0, 0.1, 0.2), "fixed": 1e6}

    def f(x):
        steps = [x["censored"] == 1, x["label"] == 0.1, x["fixed"] == 1e6]
        return jnp.stack([*steps, 2.0, 0 * x["label"]])

    result = expectation(f, sample)
    assert result.float64_reason is None
    assert (
        abs(result.value - np.array([stats.norm.sf(1), 0.5, 1, 2, 0])) <= 4 * result.stderr
    ).all()


def powers(x):
    return jnp.stack([x, x**2, x > 0.9, 1.0])


HEALTHY = {
    "far from zero": functools.partial(expectation, lambda x: powers(x - 100), dist.Normal(100, 1)),
    "against a bound": functools.partial(expectation, powers, near_one(0.1)),
    "perfect proposal": functools.partial(importance, jnp.exp, NORMAL, dist.Normal(1.0, 1.0)),
    "ten dimensions": functools.partial(
        importance,
        lambda x: powers(x[0]),
        standard_normal,
        dist.Normal(jnp.zeros(10), 1.2).to_event(1),
    ),
    "strata": functools.partial(stratified, powers, NORMAL),
    "box": lambda key: js.estimate.integrate(key, powers, -1, 2, 4096, "sobol"),
}


@slow
@pytest.mark.parametrize("name", HEALTHY)
def test_false_alarms_are_at_most_2_in_200(name):
    runs = repeat(HEALTHY[name], 200)
    assert np.sum(~runs.ok) <= 2, runs.problems
