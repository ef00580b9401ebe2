"""`filter_logits` and `sample` against a float64 sort, on awkward rows and mixed settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsample as js
from tests.decoding import oracle

ROWS = 6
ROUNDING = 3e-6


def make_row(rng, width, kind):
    row = 3 * rng.standard_normal(width)
    if kind == "ties":
        row = np.round(row / rng.choice([0.1, 1, 5]))
    elif kind == "equal":
        row = rng.choice([0.0, -0.0], width)
    elif kind == "sorted":
        row = np.sort(row)[:: rng.choice([1, -1])]
    elif kind == "zipf":
        row = row / 6 - 1.2 * np.log(np.arange(1, width + 1)) - 50
    elif kind == "heavy":
        row = np.clip(rng.standard_cauchy(width), -6e4, 6e4)
    return row


@st.composite
def rows(draw, width):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    kind = draw(st.sampled_from(["normal", "ties", "equal", "sorted", "zipf", "heavy"]))
    row = make_row(rng, width, kind)
    is_masked = rng.random(width) < draw(st.sampled_from([0, 0, 0.5, 0.99, 1]))
    is_masked[rng.integers(width)] = False
    row[is_masked] = draw(st.sampled_from([-np.inf, -np.inf, -6e4]))
    return row, {
        "temperature": draw(st.sampled_from([1.0, 1.0, 0.7, 0.0, 0.01, 30.0])),
        "top_k": draw(st.just(0) | st.integers(1, 66) | st.integers(1, width + 1)),
        "top_p": draw(st.sampled_from([1.0, 0.9, 0.5]) | st.floats(0, 1, width=32)),
        "min_p": draw(st.sampled_from([0.0, 0.0, 0.05, 0.001, 1.0])),
    }


def assert_keeps(log_probs, logits, setting):
    """The kept set is a prefix of the order, and ends within rounding of where it should."""
    p, min_p = setting["top_p"], setting["min_p"]
    slack = ROUNDING * (p < 1)
    # Only its length is used, so it can start from a quicker sort.
    ranked = np.sort(logits.astype(float))[::-1]
    fewest = oracle.kept(ranked, **setting | {"top_p": p - slack, "min_p": min_p * (1 + 1e-5)})
    most = oracle.kept(logits, **setting | {"top_p": p + slack, "min_p": min_p * (1 - 1e-5)})
    ids = np.flatnonzero(log_probs > -np.inf)
    assert len(fewest) <= len(ids) <= len(most)
    np.testing.assert_array_equal(ids, np.sort(most[: len(ids)]))
    expected = oracle.renormalised(logits, ids, setting["temperature"])
    np.testing.assert_allclose(np.exp(log_probs), expected, rtol=2e-4, atol=1e-12)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (1, "float32"),
        (128, "bfloat16"),
        (131, "float32"),
        (5_003, "float32"),
        pytest.param(70_001, "bfloat16", marks=pytest.mark.slow),
        pytest.param(5_003, "float64", marks=pytest.mark.slow),
        pytest.param(151_937, "float16", marks=pytest.mark.slow),
        pytest.param(262_144, "float32", marks=pytest.mark.slow),
    ],
)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(data=st.data())
@pytest.mark.slow(optimised=False)
def test_kept_sets_equal_those_of_a_sort(width, dtype, data):
    values, row_settings = zip(*(data.draw(rows(width)) for _ in range(ROWS)), strict=True)
    batched = {name: [setting[name] for setting in row_settings] for name in row_settings[0]}
    key = jax.random.key(data.draw(st.integers(0, 2**31 - 1)))
    with jax.enable_x64(dtype == "float64"):
        logits = jnp.asarray(np.stack(values), dtype)
        log_probs = np.asarray(js.decoding.filter_logits(logits, **batched))
        tokens = np.asarray(js.decoding.sample(key, logits, **batched).tokens)
    for row, setting in enumerate(row_settings):
        assert_keeps(log_probs[row], np.asarray(logits)[row], setting)
        assert tokens[row] >= 0
        assert log_probs[row, tokens[row]] > -np.inf


@pytest.mark.slow
def test_a_vocabulary_of_millions():
    logits = np.round(3 * np.random.default_rng(0).standard_normal(3_000_001), 2).astype("f")
    for top_k, top_p in ((40, 0.9), (100_000, 1.0), (0, 0.5)):
        setting = {"temperature": 1.0, "top_k": top_k, "top_p": top_p, "min_p": 0.0}
        assert_keeps(np.asarray(js.decoding.filter_logits(logits, **setting)), logits, setting)
