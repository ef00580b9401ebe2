"""Rows keep to themselves: their keys, their settings and their faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY, compilations

ROWS, WIDTH = 24, 4_099
LOGITS = (2 * np.random.default_rng(0).standard_normal((ROWS, WIDTH))).astype("f")
KEYS = jax.random.split(KEY, ROWS)
MIXED = {
    "temperature": np.resize([0, 1, 0.8, 1.5, 1, 1], ROWS),
    "top_k": np.resize([0, 40, 3_000, 0, 0, 200], ROWS),
    "top_p": np.resize([1, 0.9, 1, 0.9, 0.2, 0.7], ROWS),
}


def tokens_of(rows, keys=KEYS):
    settings = {name: values[rows] for name, values in MIXED.items()}
    return js.decoding.sample(keys[rows], LOGITS[rows], **settings).tokens


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
@pytest.mark.slow(optimised=False)
def test_a_row_with_its_own_key_ignores_its_place(generator):
    keys = jax.random.split(jax.random.key(0, impl=generator), ROWS)
    shuffled = np.random.default_rng(1).permutation(ROWS)
    np.testing.assert_array_equal(
        tokens_of(shuffled, keys), tokens_of(np.arange(ROWS), keys)[shuffled]
    )


def test_a_row_with_its_own_key_ignores_its_neighbours():
    together = tokens_of(np.arange(ROWS))
    for row in range(ROWS):
        assert tokens_of(row) == together[row]
        assert (tokens_of(np.full(ROWS, row)) == together[row]).all()


@pytest.mark.slow(optimised=False)
def test_keys_settings_and_batches_may_take_any_form():
    expected = tokens_of(np.arange(ROWS))
    folded = {name: jnp.asarray(values.reshape(4, 6)[:1]) for name, values in MIXED.items()}
    mapped = jax.vmap(lambda key, row, settings: js.decoding.sample(key, row, **settings))
    for result in (
        js.decoding.sample(KEY, LOGITS, **MIXED),
        js.decoding.sample(jax.random.key_data(KEYS), LOGITS, **MIXED),
        js.decoding.sample(KEYS.reshape(4, 6), LOGITS.reshape(4, 6, -1), **folded),
        jax.jit(mapped)(KEYS, LOGITS, MIXED),
    ):
        np.testing.assert_array_equal(result.tokens.ravel(), expected)


def test_a_call_outlives_the_deletion_of_the_arrays_that_it_left():
    before = {id(array): array for array in jax.live_arrays()}
    tokens = js.decoding.sample(KEYS, LOGITS, temperature=0.123).tokens.tolist()
    for array in jax.live_arrays():
        if id(array) not in before and array.shape == (ROWS,) and array.dtype == np.float32:
            array.delete()
    assert js.decoding.sample(KEYS, LOGITS, temperature=0.123).tokens.tolist() == tokens


def test_new_settings_compile_nothing():
    js.decoding.sample(KEYS, LOGITS)
    with compilations() as compiled:
        js.decoding.sample(KEYS, LOGITS, temperature=0, top_k=3_000, top_p=np.float32(0.5))
        js.decoding.sample(KEYS, LOGITS, min_p=[0.1] * ROWS, **MIXED)
    assert compiled == []


@pytest.mark.slow(optimised=False)
def test_mapping_over_keys_alone_changes_no_token():
    keys = jax.random.split(KEY, 50)
    mapped = jax.vmap(lambda key: js.decoding.sample(key, LOGITS, **MIXED).tokens)(keys)
    one_by_one = [js.decoding.sample(key, LOGITS, **MIXED).tokens for key in keys]
    np.testing.assert_array_equal(mapped, one_by_one)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_broken_row_fails_alone(dtype):
    logits = np.array(LOGITS, jnp.dtype(dtype))
    expected = js.decoding.sample(KEYS, logits, **MIXED)
    for row, place in enumerate([0, 17, 2_000, WIDTH - 1, 5, 4_095]):
        logits[row, place] = np.nan if row % 2 else -np.nan
    logits[6:12] = -np.inf
    logits[12, [3, 4]] = logits[13, [3, 4_000]] = np.inf
    result = js.decoding.sample(KEYS, logits, **MIXED)
    np.testing.assert_array_equal(result.ok, np.arange(ROWS) >= 14)
    np.testing.assert_array_equal(result.tokens, np.where(result.ok, expected.tokens, -1))
    nan, empty, infinite = result.problems
    assert nan.startswith("Rows 0, 1, 2, 3, 4 and 1 more: The logits or the bias hold a NaN")
    assert "-inf" in empty
    assert infinite.startswith("Rows 12, 13: Several logits are +inf")
    assert nan in str(result)
    with pytest.raises(js.SamplingError, match="NaN"):
        result.check()


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("temperature", 1.0, [-1, np.nan, np.inf]),
        ("top_k", 5, [-1, -2, -(2**31)]),
        ("top_p", 0.5, [-0.1, 1.1, np.nan]),
        ("min_p", 0.5, [-0.1, 1.1, np.nan]),
    ],
)
def test_a_bad_setting_on_the_device_fails_its_row(name, good, bad):
    settings = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    settings = {name: jnp.array([value] * 4) for name, value in settings.items()}
    settings[name] = jnp.array([good, *bad])
    result = js.decoding.sample(KEY, LOGITS[:4, :9], log_probs="raw", **settings)
    np.testing.assert_array_equal(result.ok, [True, False, False, False])
    np.testing.assert_array_equal(result.tokens == -1, ~result.ok)
    np.testing.assert_array_equal(np.isnan(result.log_probs), ~result.ok)
    assert "out of range" in result.problems[0]
    filtered = js.decoding.filter_logits(LOGITS[:4, :9], **settings)
    np.testing.assert_array_equal(np.isnan(filtered).all(1), ~result.ok)


def test_an_empty_batch():
    result = js.decoding.sample(KEY, np.zeros((0, 200), "f"), top_n=2)
    assert result.tokens.shape == (0,)
    assert result.top_tokens.shape == (0, 2)
