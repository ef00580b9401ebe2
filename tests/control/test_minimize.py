import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY


def test_it_follows_a_curved_valley_from_far_away():
    def rosenbrock(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    result = js.control.minimize(KEY, rosenbrock, np.full(8, 30.0))
    assert result.ok
    np.testing.assert_allclose(result.x, 1, atol=1e-3)
    with pytest.warns(js.SamplingWarning, match="not settled after 5"):
        js.control.minimize(KEY, rosenbrock, np.full(8, 30.0), max_iterations=5)


def test_pytrees_bounds_and_nan():
    def cost(p):
        return jnp.sum((p["a"] - np.array([5, -0.3, 7])) ** 2) + p["b"] - 0.01 * jnp.log(p["b"])

    lower, upper = {"a": [-1, -1, 0.5], "b": -np.inf}, {"a": [2, 2, 0.5], "b": 3}
    result = js.control.minimize(KEY, cost, {"a": [0, 0, 0], "b": 1}, lower=lower, upper=upper)
    np.testing.assert_allclose([*result.x["a"], result.x["b"]], [2, -0.3, 0.5, 0.01], atol=5e-3)
    assert "a[2]" in repr(result)


def test_costs_with_no_minimum_to_find_are_reported():
    def line(slope):
        slope = jnp.asarray(slope)
        return js.control.minimize(KEY, lambda x: slope * x, 0.0)

    with pytest.warns(js.SamplingWarning, match="falls without end"):
        line(1.0)
    with pytest.warns(js.SamplingWarning, match="same cost"):
        line(0.0)
    with pytest.raises(js.SamplingError, match="No draw had a finite cost"):
        line(np.nan)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init": np.zeros(1001)}, "at most 1,000"),
        ({"lower": [0, 0, 0]}, "match init"),
        ({"cost": jnp.sin}, "one number"),
        ({"num_elites": 1000}, "num_elites"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(ValueError, match=message):
        js.control.minimize(KEY, **{"cost": jnp.sum, "init": np.zeros(2)} | settings)


def test_the_answer_does_not_depend_on_wide_bounds_small_units_or_a_large_constant():
    def search(start, unit=1.0, constant=0.0, bound=np.inf):
        unit, constant = jnp.asarray(unit), jnp.asarray(constant)
        return js.control.minimize(
            KEY, lambda x: constant + (x / unit - 3) ** 2, start, lower=-bound, upper=bound
        )

    np.testing.assert_allclose(search(0.0, bound=1e9).x, 3, rtol=1e-5)
    np.testing.assert_allclose(search(1e-9, unit=1e-9).x, 3e-9, rtol=1e-5)
    with pytest.warns(js.SamplingWarning, match="large constant"):
        search(0.0, constant=1e8)
