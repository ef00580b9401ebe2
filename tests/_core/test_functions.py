import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxsample as js
from jaxsample._core.tracing.fingerprint import equations_of
from jaxsample._core.tracing.functions import trace_function
from tests.helpers import KEY, assert_mean

X = jnp.arange(3.0)
evaluate = jax.jit(lambda function, x: function(x))
gradient = jax.jit(lambda function, x: jax.grad(function)(x))


def traced(function):
    return trace_function("f", function, X)


def test_new_lambdas_with_new_arrays_share_a_program():
    first, second = (traced(lambda x, a=a: jax.nn.softplus(a * x).sum()) for a in (X, X + 1))
    assert first.program == second.program
    assert evaluate(second, X) == pytest.approx(np.logaddexp(0, (X + 1) * X).sum())


@pytest.mark.parametrize(
    "scaled",
    [
        lambda x, a: a * x.sum(),
        lambda x, a: (np.full(3, a) * x).sum(),
        lambda x, a: jax.jit(lambda y: (np.full(3, a) * y).sum())(x),
        lambda x, a: jax.lax.scan(lambda total, y: (total + a * y, None), 0.0, x)[0],
        lambda x, a: jax.lax.cond(x[0] == 0, lambda: a * x.sum(), lambda: 0.0),
    ],
    ids=["scalar", "array", "inner jit", "scan", "cond"],
)
def test_a_changed_value_is_never_stale(scaled):
    setting = {}

    def function(x):
        return scaled(x, setting["a"])

    for setting["a"] in (2.0, 5.0):
        assert evaluate(traced(function), X) == 3 * setting["a"]


@pytest.mark.parametrize("make", [float, jnp.float32])
def test_a_value_that_only_a_derivative_rule_reads_is_never_stale(make):
    def with_slope(slope):
        function = jax.custom_vjp(lambda x: x.sum())
        function.defvjp(lambda x: (x.sum(), None), lambda _, g: (g * slope * jnp.ones(3),))
        return function

    for slope in (2, 5):
        assert gradient(traced(with_slope(make(slope))), X)[0] == slope


@pytest.mark.parametrize("define", ["defjvp", "defjvps"])
def test_a_users_rule_for_one_of_jaxs_functions_is_never_stale(define):
    def with_slope(slope):
        function = jax.custom_jvp(jnp.floor)
        rules = {
            "defjvp": lambda xs, tangents: (jnp.floor(*xs), slope * tangents[0]),
            "defjvps": lambda tangent, *_: slope * tangent,
        }
        getattr(function, define)(rules[define])
        return lambda x: jnp.logaddexp(function(x).sum(), -100.0)

    for slope in (2.0, 5.0):
        assert gradient(traced(with_slope(slope)), X)[0] == pytest.approx(slope)


@pytest.mark.parametrize("make", [np.asarray, jnp.asarray])
def test_a_function_with_a_custom_vjp_may_close_over_data(make):
    def with_slope(slope):
        data = make(np.float32([1, 2, 4]))
        function = jax.custom_vjp(lambda x: (data * x).sum())
        function.defvjp(lambda x: (function(x), None), lambda _, g: (g * slope * data,))
        return function

    for slope in (2, 5):
        assert evaluate(traced(with_slope(slope)), X) == 10
        assert gradient(traced(with_slope(slope)), X)[2] == 4 * slope


def test_an_array_changed_in_place_is_copied_when_traced():
    data = np.ones(3, np.float32)
    before = traced(lambda x: (data * x).sum())
    data *= 2
    assert (evaluate(before, X), evaluate(traced(lambda x: (data * x).sum()), X)) == (3, 6)


def test_floats_in_a_partial_are_data():
    first, second = (traced(jax.tree_util.Partial(jnp.multiply, a)) for a in (2.0, 3.0))
    assert first.program == second.program
    assert evaluate(second, X)[1] == 3


@pytest.mark.parametrize("function", [np.linalg.norm, lambda x: 1.0 if x[0] > 0 else 0.0])
def test_untraceable_code_names_the_fix(function):
    with pytest.raises(TypeError, match=r"jax\.numpy.*pure_callback"):
        traced(function)


def test_the_users_own_jit_does_not_keep_an_old_value():
    setting = {}
    function = jax.jit(lambda x: setting["a"] * x.sum())
    for setting["a"] in (2.0, 5.0):
        assert evaluate(traced(function), X) == 3 * setting["a"]


def test_a_jitted_method_is_traced_with_its_instance():
    class Scaled:
        factor = 3.0

        @functools.partial(jax.jit, static_argnums=0)
        def __call__(self, x):
            return self.factor * x

    x = jnp.ones(())
    assert trace_function("f", Scaled().__call__, x)(x) == 3


def test_a_reference_is_read_as_it_is_now():
    reference = jax.new_ref(jnp.array(2.0))
    result = js.mcmc.sample(KEY, lambda x: -((x - reference[...]) ** 2), 0.0)
    assert_mean(result.draws, 2)


@pytest.mark.parametrize(("chosen", "expected"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_a_log_density_has_full_matrix_precision_unless_another_was_chosen(chosen, expected):
    def model(features):
        numpyro.factor("f", jnp.sum(features @ numpyro.sample("b", dist.Normal().expand([2]))))

    with jax.default_matmul_precision(chosen):
        target = js.from_numpyro(model, np.ones((3, 2)))
    gradient = jax.make_jaxpr(jax.grad(target))(target.centre)
    products = [each for each in equations_of(gradient.jaxpr) if "precision" in each.params]
    assert len(products) == 2
    assert {each.params["precision"][0].name for each in products} == {expected}


def test_masks_on_a_floats_bits_are_not_taken_for_data():
    def function(offset, x):
        x = x * np.array([0.0, 2e7])
        bits = jax.lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
        mask = 2**40 if x.dtype == np.float64 else 0
        return x + offset + ((bits & mask) + mask > 0)

    trace_function("f", lambda x: function(0, x), jnp.zeros(()))
    with pytest.raises(ValueError, match="too large for int32"):
        trace_function("f", lambda x: function(np.int64(2**32), x), jnp.zeros(()))
