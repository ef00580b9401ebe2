import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from jaxsample.direct._truncated import _quantile
from tests.helpers import KEY, assert_follows, assert_mean

N = 100_000
INF = np.inf
solve = jax.jit(jax.vmap(jax.value_and_grad(_quantile, (1, 2)), (0, None, None, None, None)))
RANGES = [
    (-INF, INF),
    (-1, 2),
    (0, INF),
    (-INF, -2.9),
    (2.9, 3.5),
    (3.1, INF),
    (6, 6.5),
    (40, INF),
    (-41, -40),
    (-1e-6, 2e-6),
    (0, 0.019),
    (0, 0.021),
    (2.5, 2.53),
    (-50.01, -50),
]


@pytest.mark.parametrize(("lower", "upper"), RANGES)
def test_draws_follow_scipys(lower, upper):
    draws = js.direct.truncated_normal(KEY, lower, upper, N)
    assert np.float32(lower) <= draws.min() <= draws.max() <= np.float32(upper)
    assert_follows(draws, stats.truncnorm(lower, upper))


@pytest.mark.parametrize(("lower", "upper"), RANGES)
def test_quantiles_and_their_gradients_are_right_into_both_tails(lower, upper):
    lower, upper = np.float32([lower, upper]).astype(float)
    tails = np.array([2.0**-32, 1e-6, 0.01, 0.25, 0.5])
    exact = stats.truncnorm(lower, upper)
    u, x = (
        np.r_[tails, 1 - tails],
        np.r_[exact.ppf(tails), -stats.truncnorm(-upper, -lower).ppf(tails)],
    )
    signed = jnp.asarray(np.r_[-2 * tails, 2 * tails], "f")
    found, (by_lower, by_upper) = solve(signed, *jnp.array([lower, upper, 0, 1]))
    np.testing.assert_allclose(
        found,
        x,
        rtol=1e-6,
        atol=2e-5 * exact.std() if upper - lower > 0.1 else 2e-5 * (upper - lower),
    )
    np.testing.assert_allclose(
        by_lower, (1 - u) * np.exp((x**2 - lower**2) / 2), rtol=1e-3, atol=1e-6
    )
    np.testing.assert_allclose(by_upper, u * np.exp((x**2 - upper**2) / 2), rtol=1e-3, atol=1e-6)


def test_known_means_and_a_gradient_far_out():
    def draw(lower):
        return js.direct.truncated_normal(KEY, lower, INF, (100, 1000))

    assert_mean(draw(6.0), 6.158483)
    assert_mean(draw(40.0), 40.024969)
    np.testing.assert_allclose(jax.grad(lambda lower: draw(lower).mean())(40.0), 0.9994, atol=5e-5)


@pytest.mark.parametrize(
    "parameters", [(1.0, 4.0, 0.5, 2.0), (-INF, -9.0, 1.0, 2.0), (0.0, INF, 3.0, 0.5)]
)
@pytest.mark.slow
def test_gradients_in_all_four_parameters(parameters):
    def exact(lower, upper, loc, scale):
        return stats.truncnorm.mean((lower - loc) / scale, (upper - loc) / scale, loc, scale)

    def draws(p):
        return js.direct.truncated_normal(KEY, p[0], p[1], (100, 1000), loc=p[2], scale=p[3])

    steps = 1e-4 * np.eye(4)
    expected = np.array([exact(*parameters + h) - exact(*parameters - h) for h in steps]) / 2e-4
    finite = np.isfinite(parameters)
    assert_mean(jax.jacfwd(draws)(jnp.array(parameters))[..., finite], expected[finite])
    assert np.isfinite(jax.grad(lambda p: draws(p).mean())(jnp.array(parameters))).all()


def test_a_bound_far_from_the_mean_keeps_the_draws_precision():
    assert_follows(js.direct.truncated_normal(KEY, 0, INF, N, loc=-1e6), stats.expon(scale=1e-6))


def test_reversed_bounds():
    with pytest.raises(ValueError, match="lower must be less than upper"):
        js.direct.truncated_normal(KEY, 2, 1)
    draws = jax.jit(js.direct.truncated_normal)(KEY, jnp.array([0, 2, np.nan]), 1)
    np.testing.assert_array_equal(np.isnan(draws), [False, True, True])


@pytest.mark.parametrize(
    "draw",
    [lambda x: js.direct.truncated_normal(KEY, x, 2.0), lambda x: js.direct.cauchy(KEY, x)],
)
def test_python_numbers_take_the_dtype_of_the_arrays(draw):
    with jax.enable_x64():
        assert draw(np.ones(3, "f")).dtype == np.float32
        assert jax.eval_shape(draw, np.ones(3, "f")).dtype == np.float32
        assert jax.eval_shape(draw, 1.0).dtype == np.float64
