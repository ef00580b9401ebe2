import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxsample as js
from tests.estimate.coverage import assert_covers, repeat
from tests.helpers import KEY

METHODS = ["plain", "antithetic", "stratified", "latin_hypercube", "sobol"]


def three_integrands(x):
    return jnp.stack([jnp.exp(x[0] * x[1]), jnp.sum(x**2) < 1, jnp.sin(x[0])])


@pytest.mark.parametrize("method", METHODS)
def test_intervals_cover(method):
    results = repeat(
        lambda key: js.estimate.integrate(key, three_integrands, [0, 0], [1, 2], 3000, method)
    )
    truths = [special.expi(2) - np.euler_gamma - np.log(2), np.pi / 4, 2 - 2 * np.cos(1)]
    assert_covers(results, truths)
    assert 0.9 * 3000 < results.num_samples[0] <= 3000


@pytest.mark.slow
@pytest.mark.parametrize("method", ["stratified", "latin_hypercube", "sobol"])
@pytest.mark.full_compiler
def test_intervals_cover_at_the_resolution_of_float32(method):
    def run(key):
        upper = jax.random.uniform(key, minval=1, maxval=np.pi)
        return upper, js.estimate.integrate(
            jax.random.key(upper.view("int32")), jnp.sin, 0.0, upper, 2**19, method
        )

    upper, results = (
        repeat(run) if method == "sobol" else jax.lax.map(run, jax.random.split(KEY, 100))
    )
    assert np.median(results.stderr) < 1e-6
    assert_covers(results, 1 - np.cos(np.asarray(upper, float)), most=1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow(optimised=False)
def test_sine_over_many_blocks(method):
    result = js.estimate.integrate(KEY, jnp.sin, 0, np.pi, 1_000_003, method)
    assert abs(result.value - 2) < 4 * result.stderr < (7e-3 if method in METHODS[:2] else 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "low", "high"), [("plain", -0.6, -0.4), ("sobol", -2, -1)])
def test_the_error_falls_at_the_methods_rate(method, low, high):
    def error(count):
        def run(key):
            return js.estimate.integrate(
                key, lambda x: jnp.exp(x.sum()), np.zeros(3), 1, count, method
            ).value

        values = jax.jit(lambda keys: jax.lax.map(run, keys))(jax.random.split(KEY, 200))
        return np.sqrt(np.mean((np.asarray(values, float) - (np.e - 1) ** 3) ** 2))

    assert low < np.log(error(2**16) / error(2**9)) / np.log(2**7) < high


@pytest.mark.slow
def test_a_hundred_million_values_near_a_half(capsys):
    result = js.estimate.integrate(
        KEY, lambda x: 0.5 + 1e-3 * (x - 0.5), 0, 1, 10**8, progress=True
    )
    assert abs(result.value - 0.5) < 4 * result.stderr < 4e-7
    assert result.num_samples == 10**8
    assert "Estimating" in capsys.readouterr().err


def test_spreads_at_any_offset_and_scale():
    def f(x):
        z = (x - 0.5) * 12**0.5
        return {"offset": 1e4 + 0.01 * z, "scales": jnp.array([1e-28, 1e28]) * (1 + z)}

    result = js.estimate.integrate(KEY, f, 0, 1, 200_000)
    np.testing.assert_allclose(
        result.stderr["scales"], np.array([1e-28, 1e28]) / 200_000**0.5, rtol=0.01
    )
    assert abs(result.value["offset"] - 1e4) <= result.stderr["offset"] < 2e-3
    assert "f.scales[1]" in repr(result)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_it_stops_at_the_tolerance(method):
    def run(**tolerance):
        return js.estimate.integrate(
            KEY, lambda x: jnp.sum(x**2) < 1, [0, 0], 1, 10**8, method, **tolerance
        )

    for result, limit in (
        (run(tolerance=1e-4), 1e-4),
        (run(relative_tolerance=2e-4), 2e-4 * np.pi / 4),
    ):
        assert limit / 3 < result.stderr <= limit
        assert abs(result.value - np.pi / 4) < 4 * result.stderr
        assert result.num_samples < 3e7


def test_a_tolerance_out_of_reach_is_doubtful():
    with pytest.warns(js.SamplingWarning, match="against a tolerance of 1e-05"):
        js.estimate.integrate(KEY, jnp.sin, 0, 1, 1000, tolerance=1e-5)


def test_gradients_in_a_parameter_and_a_bound():
    def integral(rate, upper):
        return js.estimate.integrate(
            KEY, lambda x: jnp.exp(rate * x), 0.0, upper, 200_000, "sobol"
        ).value

    np.testing.assert_allclose(
        jax.grad(integral, (0, 1))(1.0, 2.0), [np.e**2 + 1, np.e**2], rtol=1e-4
    )


@pytest.mark.parametrize("method", ["plain", "antithetic"])
def test_constant_linear_and_peaked_functions_are_no_false_alarm(method):
    def f(x):
        lines = np.array([1, 0, 1, 0]) + np.array([0, 1, 3, 0]) * x
        return lines + np.array([0, 0, 0, 1]) * jnp.exp(-((x / 0.01) ** 2))

    result = js.estimate.integrate(KEY, f, -1, 1, 100_000, method)
    assert (abs(result.value - np.array([2, 0, 2, 0.01 * np.pi**0.5])) <= 4 * result.stderr).all()


@pytest.mark.slow(optimised=False)
def test_error_bars_that_do_not_hold_are_doubtful():
    results = repeat(lambda key: js.estimate.integrate(key, lambda x: x**-0.75, 0, 1, 10_000))
    assert np.mean(~results.ok) > 0.9
    with pytest.warns(js.SamplingWarning, match=r"f\[1\] was zero at every draw"):
        js.estimate.integrate(KEY, lambda x: x < jnp.array([0.5, 1e-9]), 0, 1, 1000)


def test_a_single_hit_is_doubtful():
    results = repeat(lambda key: js.estimate.integrate(key, lambda x: x < 1e-3, 0, 1, 1000))
    assert not results.ok[results.value < 2.5e-3].any()


@pytest.mark.slow(optimised=False)
def test_invalid_results_raise_or_give_nan():
    with pytest.raises(js.SamplingError, match="NaN or infinite"):
        js.estimate.integrate(KEY, lambda x: jnp.sqrt(x - 1e-4), 0, 1, 10**6)
    with pytest.raises(js.SamplingError, match="volume is outside the range"):
        js.estimate.integrate(KEY, jnp.sum, np.zeros(100), 1e-4, 100)
    results = jax.vmap(lambda upper: js.estimate.integrate(KEY, jnp.exp, 0, upper, 100))(
        jnp.array([1, -1.0])
    )
    np.testing.assert_array_equal(results.ok, [True, False])
    np.testing.assert_array_equal(np.isnan(results.value), [False, True])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lower": [0, 2]}, ValueError, "lower must not be above upper"),
        ({"upper": np.inf}, ValueError, "must be finite"),
        ({"method": "best"}, ValueError, "method must be one of"),
        ({"method": "sobol", "num_samples": 10}, ValueError, "at least 64"),
        ({"num_samples": 1e6}, TypeError, "Python integer"),
        ({"num_samples": 2**41}, ValueError, "at most"),
        ({"tolerance": 0}, ValueError, "tolerance must be one positive number"),
        ({"f": lambda x: x * 1j}, TypeError, "real numbers"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        js.estimate.integrate(
            KEY, **{"f": jnp.sin, "lower": 0, "upper": 1, "num_samples": 100} | options
        )


@pytest.mark.cpu_only
def test_memory_does_not_grow_with_the_samples_or_a_functions_data():
    def memory(count, data):
        program = jax.jit(
            lambda d: js.estimate.integrate(KEY, lambda x: jnp.sin(x * d).sum(), 0, 1, count)
        )
        return program.lower(data).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**10, np.ones(1, "f")) < 5e6
    assert memory(10**6, np.ones(10_000, "f")) < 5e7


@pytest.mark.parametrize(("method", "edge"), [("sobol", 0.5002), ("stratified", 0.333)])
@pytest.mark.slow
def test_replicates_that_agree_beside_a_step_still_cover(method, edge):
    results = repeat(lambda key: js.estimate.integrate(key, lambda x: x < edge, 0, 1, 9600, method))
    assert_covers(results, edge, most=1)


def test_an_event_that_never_failed_is_doubtful():
    with pytest.warns(js.SamplingWarning, match="the same at every draw"):
        js.estimate.integrate(KEY, lambda x: x > 1e-9, 0, 1, 1000)


def test_no_point_is_rounded_onto_a_bound():
    result = js.estimate.integrate(KEY, lambda x: jnp.log(x - 100), 100, 101, 10**6)
    assert abs(result.value + 1) < 4 * result.stderr
