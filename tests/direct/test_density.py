import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from tests.helpers import KEY, assert_count, assert_follows, compilations

INF = np.inf
LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2


def two_normals(x, gap, scale):
    return jnp.logaddexp(-(x**2) / 2, -(((x - gap) / scale) ** 2) / 2 - jnp.log(scale))


def two_normals_cdf(gap, scale):
    return lambda x: (stats.norm.cdf(x) + stats.norm.cdf(x, gap, scale)) / 2


def log_density(x, case):
    """One function for all the cases, so that they share a compiled program."""
    return jnp.stack([function(x) for function, *_ in CASES.values()])[case]


# The log density, its range, its CDF and its log integral.
CASES = {
    "normal": (lambda x: -(x**2) / 2, -INF, INF, stats.norm.cdf, LOG_ROOT_TWO_PI),
    "tiny": (
        lambda x: -((x * 1e12) ** 2) / 2,
        -INF,
        INF,
        stats.norm(0, 1e-12).cdf,
        LOG_ROOT_TWO_PI - np.log(1e12),
    ),
    "far": (
        lambda x: -(((x - 1e6) / 1e4) ** 2) / 2,
        -INF,
        INF,
        stats.norm(1e6, 1e4).cdf,
        LOG_ROOT_TWO_PI + np.log(1e4),
    ),
    "cauchy": (lambda x: -jnp.log1p(x**2), -INF, INF, stats.cauchy.cdf, np.log(np.pi)),
    "gamma, NaN outside": (lambda x: 2 * jnp.log(x) - x, -INF, INF, stats.gamma(3).cdf, np.log(2)),
    "pole at zero": (lambda x: -0.7 * jnp.log(x) - x, 0, INF, stats.gamma(0.3).cdf, 1.0957980),
    "exponential": (lambda x: 50 - 2 * x, 0, INF, stats.expon(scale=0.5).cdf, 50 - np.log(2)),
    "steps": (
        lambda x: jnp.where((x > 0.3) & (x < 0.7), -INF, jnp.log(1.0 + (x > 0.5))),
        0,
        1,
        lambda x: np.interp(x, [0, 0.3, 0.7, 1], [0, 1 / 3, 1 / 3, 1]),
        np.log(0.9),
    ),
    "two modes": (
        lambda x: two_normals(x, 20, 1),
        -10,
        30,
        two_normals_cdf(20, 1),
        LOG_ROOT_TWO_PI + np.log(2),
    ),
    "a narrow far mode": (
        lambda x: two_normals(x, 3000, 0.1),
        -INF,
        INF,
        two_normals_cdf(3000, 0.1),
        LOG_ROOT_TWO_PI + np.log(2),
    ),
    "ripples": (
        lambda x: jnp.log1p(jnp.sin(200 * np.pi * x)),
        0,
        1,
        lambda x: x + (1 - np.cos(200 * np.pi * x)) / (200 * np.pi),
        0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_error_in_probability_is_as_stated(name):
    _, lower, upper, cdf, log_normalizer = CASES[name]
    case = jnp.asarray(list(CASES).index(name))
    sampler = js.direct.from_density(lambda x: log_density(x, case), lower, upper)
    assert sampler.error < 1e-5
    np.testing.assert_allclose(sampler.log_normalizer, log_normalizer, atol=2e-5)

    u = np.r_[np.linspace(0, 1, 20_001), 10.0 ** -np.arange(5, 10)].astype("f")
    x = np.asarray(sampler.quantile(u))
    assert (np.diff(x[:20_001]) >= 0).all()
    # The stated error leaves out the rounding of x.
    below, above = (cdf(np.nextafter(x, np.float32(end)).astype(float)) for end in (-INF, INF))
    assert np.maximum(below - u, u - above).max() < 2 * sampler.error + 3e-7

    draws = sampler.sample(KEY, 200_000)
    assert_follows(cdf(np.asarray(draws, float)), stats.uniform())
    assert np.isfinite(jax.vmap(log_density, (0, None))(draws, case)).all()


@pytest.mark.slow(optimised=False)
def test_tails_keep_their_relative_precision():
    sampler = js.direct.from_density(lambda x: -(x**2) / 2)
    np.testing.assert_allclose(
        sampler.quantile([1e-12, 1e-6]), stats.norm.ppf([1e-12, 1e-6]), rtol=1e-4
    )
    assert_count((sampler.sample(KEY, 10**7) > 4).sum(), 10**7, stats.norm.sf(4))
    assert "ok: error" in repr(sampler)


def test_a_spike_on_a_broad_density_is_found_near_a_hint():
    def spiked(x):
        return jnp.logaddexp(
            -((x / 100) ** 2) / 2 - np.log(100), -(((x - 77.7) / 1e-3) ** 2) / 2 - np.log(1e-3)
        )

    draws = js.direct.from_density(spiked, near=77.7, tolerance=1e-3).sample(KEY, 10_000)
    assert_count((abs(draws - 77.7) < 0.01).sum(), 10_000, 0.5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 0 * x, "no finite integral"),
        (lambda x: -jnp.log1p(abs(x)), "no finite integral"),
        (lambda x: jnp.log(-(x**2) - 1), "zero or NaN at every point"),
        (lambda x: jnp.where(abs(x) < 1, INF, -(x**2)), r"\+inf over a stretch"),
    ],
)
@pytest.mark.slow(optimised=False)
def test_a_function_that_is_no_density_is_refused(function, message):
    with pytest.raises(js.SamplingError, match=message):
        js.direct.from_density(function, num_cells=4096)


@pytest.mark.slow(optimised=False)
def test_what_float32_cannot_resolve_turns_to_float64_or_is_doubtful():
    def arcsine():
        return js.direct.from_density(lambda x: -0.5 * jnp.log(x * (1 - x)), 0, 1)

    assert "largest at x = 0.99999" in jax.jit(arcsine)().problems[0]
    np.testing.assert_allclose(1 - arcsine().quantile(1 - 1e-4), (np.pi * 5e-5) ** 2, rtol=0.01)
    sampler = js.direct.from_density(lambda x: -(x**2) / 2 - 1e8)
    assert "log density is about" in repr(sampler)
    for sample in (sampler.sample, jax.jit(sampler.sample, static_argnums=1)):
        assert_follows(sample(KEY, 10_000), stats.norm)


def test_under_vmap_each_sampler_has_its_own_verdict():
    def draw(upper):
        sampler = js.direct.from_density(lambda x: x, 0.0, upper, num_cells=4096)
        return sampler.ok, sampler.sample(KEY, 10_000)

    ok, draws = jax.vmap(draw)(jnp.array([2.0, -1.0]))
    np.testing.assert_array_equal(ok, [True, False])
    assert_follows(2 - draws[0], stats.truncexpon(2))
    assert np.isnan(draws[1]).all()
    with pytest.raises(ValueError, match="lower must be less than upper"):
        draw(-1.0)
    with pytest.raises(ValueError, match="upper - lower overflows"):
        js.direct.from_density(lambda x: -(x**2), -3e38, 3e38)


def test_a_plain_call_compiles_only_the_density_and_agrees_with_the_compiled_one():
    def build():
        return js.direct.from_density(lambda x: two_normals(x, 17.0, 0.3), num_cells=2**13)

    with compilations() as names:
        on_numpy = build()
    assert "jit(_evaluate)" in names
    assert not {"jit(_build)", "jit(build_table)"} & set(names)
    compiled, u = jax.jit(build)(), np.linspace(0.01, 0.49, 25)
    chex.assert_trees_all_equal_shapes_and_dtypes(on_numpy, compiled)
    np.testing.assert_allclose(on_numpy.log_normalizer, compiled.log_normalizer, atol=1e-5)
    np.testing.assert_allclose(on_numpy.quantile(u), compiled.quantile(u), atol=1e-3)
    draws = compiled.sample(KEY, 10**5)
    assert_count(np.sum(draws > 17), 10**5, 0.25)


def test_a_table_stays_on_the_device_of_its_data():
    device = jax.devices()[-1]
    centre = jax.device_put(1.0, device)
    sampler = js.direct.from_density(lambda x: -((x - centre) ** 2), num_cells=2**13)
    assert sampler.sample(KEY, 3).devices() == {device}
