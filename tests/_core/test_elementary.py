import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxsample._core.numerics import elementary
from jaxsample._core.tracing.functions import trace_function
from jaxsample._core.xla import vectorised
from jaxsample._core.xla.fast_functions import with_fast_functions, with_fast_logaddexp


def test_sines_are_close_bounded_and_keep_nan():
    angles = np.float32([*np.linspace(-7, 7, 10**5), *np.linspace(-1e4, 1e4, 10**5)])
    for ours, exact in ((vectorised.sin, np.sin), (vectorised.cos, np.cos)):
        values = jax.jit(ours)(np.append(angles, np.float32([1e12, np.nan, np.inf])))
        np.testing.assert_allclose(values[:-3], exact(np.float64(angles)), rtol=0, atol=2e-7)
        assert np.abs(values[:-2]).max() <= 1
        large = np.geomspace(1e4, 1e8, 10**5, dtype="f")
        np.testing.assert_allclose(jax.jit(ours)(large), exact(np.float64(large)), atol=1e-6)
        assert np.isnan(values[-2:]).all()
    np.testing.assert_allclose(
        elementary.sinc(angles), np.sinc(np.float64(angles) / np.pi), atol=3e-7
    )


def test_erf_inv_is_close_from_its_centre_to_its_edges():
    small = np.geomspace(1e-7, 1, 10**4)
    x = np.float32([*small, *(small - 1), 1e-30, 0, -1, 1.5, np.nan])
    exact = special.erfinv(np.float64(x))
    np.testing.assert_allclose(jax.jit(vectorised.erf_inv)(x), exact, rtol=2e-6)
    slope = jax.grad(vectorised.erf_inv)(0.9)
    np.testing.assert_allclose(slope, jax.grad(jax.lax.erf_inv)(0.9), rtol=1e-5)


@pytest.mark.cpu_only
def test_they_are_swapped_inside_loops_and_keep_their_derivatives():
    def function(x):
        return jnp.cos(x) + jax.lax.fori_loop(0, 2, lambda _, y: jax.jit(jnp.sin)(y), x)

    swapped = with_fast_functions(trace_function("f", function, jnp.zeros(())))
    program = jax.jit(swapped.__call__).lower(0.0).as_text()
    assert "stablehlo.sine" not in program
    assert "stablehlo.cosine" not in program
    at = jnp.array([0, 0.7, np.pi / 2])
    ours, exact = (jax.jit(jax.vmap(jax.hessian(f.__call__)))(at) for f in (swapped, function))
    np.testing.assert_allclose(ours, exact, atol=1e-6)


def test_logaddexp_and_its_slopes_are_exact_to_rounding():
    b = np.float32([*np.linspace(-80, 80, 10**4), 0])
    exact = np.logaddexp(0, np.float64(b))
    value, (first, second) = jax.vmap(jax.value_and_grad(vectorised.logaddexp, (0, 1)))(0 * b, b)
    np.testing.assert_allclose(value, exact, rtol=1e-6)
    np.testing.assert_allclose(first, special.expit(-np.float64(b)), rtol=1e-6)
    np.testing.assert_allclose(second, special.expit(np.float64(b)), rtol=1e-6)
    curvature = jax.vmap(jax.hessian(vectorised.logaddexp, 1))(0 * b, b)
    np.testing.assert_allclose(curvature, first * np.float64(second), rtol=1e-6)
    edges = np.meshgrid(*[np.float32([-np.inf, 1e30, np.inf, np.nan])] * 2)
    np.testing.assert_array_equal(jax.jit(vectorised.logaddexp)(*edges), jnp.logaddexp(*edges))


@pytest.mark.cpu_only
def test_only_jaxs_own_logaddexp_is_swapped():
    @jax.custom_jvp
    def logaddexp(a, b):
        return a + jnp.log1p(b)

    logaddexp.defjvps(lambda slope, *_: slope, None)
    for function, is_jaxs in ((jax.nn.log_sigmoid, True), (lambda x: logaddexp(x, x), False)):
        swapped = with_fast_logaddexp(trace_function("f", function, jnp.zeros(())))
        np.testing.assert_allclose(swapped(0.5), function(0.5), rtol=1e-6)
        is_kept = "log1p" in str(swapped.program.jaxpr)
        assert is_kept != is_jaxs
