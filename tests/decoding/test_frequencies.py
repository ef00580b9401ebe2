"""Chi-square tests of every path that a row can take."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.decoding import _rejection
from jaxsample.decoding._blocks import Blocks
from jaxsample.decoding._filters import Cutoff, Filters
from jaxsample.decoding._shortlist import shortlist
from tests.decoding import oracle
from tests.helpers import KEY, assert_frequencies

pytestmark = pytest.mark.optimised

WIDTH = 5_003
BATCH = 1_000
DRAWS = 20_000

rng = np.random.default_rng(0)
PEAKED = (3 * rng.standard_normal(WIDTH)).astype("f")
FLAT = PEAKED / 10
TIED = np.round(PEAKED / 6)
# The best tokens fill a few blocks, so that far more than k of them reach the shortlist's floor.
CLUSTERED = FLAT + 2 * (np.arange(WIDTH) > WIDTH - 300).astype("f")

CASES = {
    "temperature": (PEAKED, {"temperature": 1.3}),
    "shortlist": (FLAT, {"top_k": 64}),
    "shortlist, every filter": (
        PEAKED,
        {"temperature": 2, "top_k": 50, "top_p": 0.9, "min_p": 0.1},
    ),
    "shortlist with ties": (np.round(PEAKED), {"top_k": 20, "top_p": 0.95}),
    "too many blocks for the shortlist": (TIED, {"top_k": 50}),
    "too many tokens for the shortlist": (CLUSTERED, {"top_k": 40, "top_p": 0.8}),
    "large k": (FLAT, {"top_k": 65}),
    "large k, then p": (PEAKED, {"top_k": 3_000, "top_p": 0.9, "temperature": 3}),
    "top-p": (PEAKED, {"top_p": 0.9}),
    "top-p after many misses": (FLAT, {"top_p": 0.01}),
    "top-p inside a tie": (TIED, {"top_p": 0.05}),
    "min-p": (PEAKED, {"min_p": 0.01}),
    "top-p with min-p the tighter": (PEAKED, {"top_p": 0.95, "min_p": 0.05}),
    "top-p with min-p the looser": (PEAKED, {"top_p": 0.6, "min_p": 0.005}),
}


def draw_many(logits, count=DRAWS, **settings):
    batch = jnp.broadcast_to(jnp.asarray(logits), (BATCH, len(logits)))
    keys = jax.random.split(KEY, count // BATCH)
    return np.concatenate([js.decoding.sample(key, batch, **settings).tokens for key in keys])


@pytest.mark.parametrize("case", CASES)
def test_frequencies(case):
    logits, settings = CASES[case]
    assert_frequencies(draw_many(logits, **settings), oracle.probabilities(logits, **settings))


@pytest.mark.cpu_only
def test_the_cases_take_the_paths_that_they_are_named_for():
    fits = jax.jit(lambda logits, k: shortlist(Blocks.of(logits), k).fits)
    for name, (logits, settings) in CASES.items():
        if "shortlist" in name:
            assert fits(logits, settings["top_k"]) == name.startswith("shortlist"), name

    @functools.partial(jax.vmap, in_axes=(0, None))
    def is_decided_by_the_bound(key, row):
        filters = Filters.keeping_all(row.best).replace(top_p=jnp.float32(0.9))
        return _rejection.first_candidate(key, row, filters, Cutoff.keeping_all(row.best))[
            0
        ].is_kept

    decided = jax.jit(is_decided_by_the_bound)(
        jax.random.split(KEY, 2_000), Blocks.of(jnp.asarray(PEAKED))
    )
    # Of the 90% that are kept at once, some need the whole row to say so.
    assert 0.5 < decided.mean() < 0.89


@pytest.mark.parametrize("width", [10, 300])
def test_narrow_rows(width):
    logits = PEAKED[:width] / 3
    for settings in ({}, {"top_k": 4}, {"top_k": 100, "top_p": 0.7}, {"top_p": 0.8, "min_p": 0.1}):
        tokens = draw_many(logits, **settings)
        assert_frequencies(tokens, oracle.probabilities(logits, **settings))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ordinary_rows_fit_the_shortlist_at_its_largest_k(dtype):
    logits = jnp.asarray(3 * np.random.default_rng(1).standard_normal((100, 128_256), "f"), dtype)
    assert jax.jit(jax.vmap(lambda row: shortlist(Blocks.of(row), jnp.int32(64)).fits))(
        logits
    ).all()


def test_the_test_rejects_a_nucleus_that_is_one_token_too_large():
    nucleus = oracle.kept(PEAKED, top_p=0.9)
    # Enough that the extra token is expected about thirty times.
    tokens = draw_many(PEAKED, 5 * DRAWS, top_k=len(nucleus) + 1)
    with pytest.raises(AssertionError):
        assert_frequencies(tokens, oracle.renormalised(PEAKED, nucleus))


def test_the_test_rejects_a_temperature_that_is_slightly_off():
    with pytest.raises(AssertionError, match="chi-square"):
        assert_frequencies(draw_many(PEAKED, temperature=1.1), oracle.probabilities(PEAKED))
