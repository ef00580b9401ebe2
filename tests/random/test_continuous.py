import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from jaxsample.random import _transforms
from tests.helpers import KEY, assert_count, assert_follows

pytestmark = pytest.mark.optimised

LAWS = {
    "uniform": stats.uniform,
    "normal": stats.norm,
    "exponential": stats.expon,
    "gumbel": stats.gumbel_r,
}


@pytest.mark.parametrize("name", LAWS)
def test_distribution(name):
    assert_follows(getattr(js.random, name)(KEY, (1000, 1000)), LAWS[name])


@pytest.mark.parametrize("implementation", ["threefry2x32", "philox4x32", "rbg"])
def test_any_kind_of_key(implementation):
    first, second = (
        js.random.normal(jax.random.key(seed, impl=implementation), 100_000) for seed in (0, 1)
    )
    assert_follows((first - second) / 2**0.5, stats.norm)


def test_neighbours_are_independent():
    draws = js.random.normal(KEY, 10**6)
    assert_follows((draws[::2] + draws[1::2]) / 2**0.5, stats.norm)


def test_a_hundred_million_uniforms_stay_inside():
    draws = js.random.uniform(KEY, 10**8)
    assert 0 < draws.min() < draws.max() < 1
    assert_count(jnp.sum(draws < 2.0**-23), 10**8, 2.0**-23)


@pytest.mark.parametrize("name", ["normal", "exponential", "gumbel"])
def test_every_word_maps_to_its_true_quantile_out_to_two_to_the_minus_32(name):
    odd = np.unique(np.geomspace(1, 2**31 - 1, 5000).astype(np.int32) | 1)
    transform = jax.jit(getattr(_transforms, f"bits_to_{name}"))
    ends = np.sort([transform((sign * odd).view(np.uint32)) for sign in (1, -1)], axis=0)
    tail = odd * 2.0**-32
    np.testing.assert_allclose(ends[0], LAWS[name].ppf(tail), rtol=2e-6, atol=3e-7)
    np.testing.assert_allclose(ends[1], LAWS[name].isf(tail), rtol=2e-6, atol=3e-7)


def test_extreme_words_give_uniforms_inside():
    lowest, highest = js.random.bits_to_uniform(jnp.array([0, 2**32 - 1], np.uint32))
    assert (lowest, highest) == (2.0**-33, 1 - 2.0**-24)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normal", "exponential", "gumbel"])
@pytest.mark.full_compiler
def test_far_tails_occur_at_their_rate(name):
    # Past the point at which noise from a 23-bit uniform ends.
    edge, sampler = LAWS[name].isf(2e-8), getattr(js.random, name)
    # A size that takes both words of each run of the cipher.
    beyond = jax.jit(lambda key: jnp.sum(sampler(key, 2**20) > edge))
    count = sum(int(beyond(key)) for key in jax.random.split(KEY, 1500))
    assert_count(count, 1500 * 2**20, 2e-8)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_the_true_law_rounded(dtype):
    draws = js.random.normal(KEY, 10**6, dtype)
    np.testing.assert_array_equal(draws, js.random.normal(KEY, 10**6).astype(dtype))
    assert len(np.unique(draws.astype(np.float32))) > 2000
    uniform = js.random.uniform(KEY, 10**6, dtype)
    assert uniform.dtype == dtype
    assert 0 < uniform.min() < uniform.max() < 1


@pytest.mark.parametrize("name", LAWS)
def test_float64_uses_its_digits(name):
    with jax.enable_x64():
        draws = np.asarray(getattr(js.random, name)(KEY, 100_000, np.float64))
    assert_follows(draws, LAWS[name])
    assert np.mean(draws == draws.astype(np.float32)) < 0.01


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, (3,)), TypeError, "PRNG key"),
        ((jax.random.split(KEY), (3,)), ValueError, "jax.vmap"),
        ((KEY, (-1,)), ValueError, "shape"),
        ((KEY, (2.5,)), TypeError, "shape"),
        ((KEY, (3,), int), TypeError, "dtype"),
        ((KEY, (2**20, 2**20)), ValueError, "in parts"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        js.random.normal(*arguments)
