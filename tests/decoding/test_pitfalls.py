"""Small inputs on which the obvious sampler is wrong without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_count, assert_frequencies

ROWS = 500
WIDE = 262_144


def draws(logits, count, **settings):
    """Many keys for one row, which shares the work on its logits."""
    sample = jax.vmap(lambda key, row: js.decoding.sample(key, row, **settings).tokens, (0, None))
    return np.asarray(jax.jit(sample)(jax.random.split(KEY, count), logits))


@pytest.mark.parametrize("width", [10, 4_099])
@pytest.mark.parametrize(
    ("logits", "settings", "expected"),
    [
        ([0, 0, 0, 0], {"top_p": 0.5}, {0, 1}),
        (np.log([0.1, 0.2, 0.3, 0.4]), {"top_k": 2, "top_p": 0.5}, {3}),
        ([3, 2, 1], {"temperature": 0.5, "top_p": 0.8}, {0}),
        ([5, 5, 1], {"top_k": 1}, {0}),
        ([5, 5, 1], {"temperature": 0}, {0}),
        ([-1, -2, -18], {"min_p": 0.1}, {0, 1}),
        ([1, 3, 2], {"top_p": 0}, {1}),
        ([1, 3, 2], {"top_p": 1e-30}, {1}),
        ([-0.0, 0.0, -0.0], {"top_k": 2}, {0, 1}),
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.8}, {0, 1}),
        (np.log([0.4, 0.2, 0.2, 0.2]), {"top_p": 0.8}, {0, 1, 2}),
        (np.log([0.2, 0.4, 0.1]), {"min_p": 0.5}, {0, 1}),
        # Top-p takes its share of the mass before min-p has removed any.
        (np.log([0.5, 0.2] + [0.05] * 6), {"top_p": 0.6, "min_p": 0.3}, {0, 1}),
        ([-1e7] * 4, {}, {0, 1, 2, 3}),
        ([1, 2, 2], {"temperature": 1e-37, "top_p": 0.9}, {1, 2}),
        ([1, 2, 3], {"temperature": 3e38, "top_p": 0.6}, {1, 2}),
        ([3e38, -3e38, 3e38], {"top_p": 0.9}, {0, 2}),
        ([1, np.inf, 3], {"top_p": 0.9}, {1}),
        ([1, 2], {"top_k": 10**12}, {0, 1}),
    ],
)
def test_kept_sets(logits, settings, expected, width):
    rows = np.full((ROWS, width), -np.inf, "f")
    rows[:, : len(logits)] = logits
    log_probs = js.decoding.filter_logits(rows[0], **settings)
    assert set(np.flatnonzero(log_probs > -np.inf)) == expected
    assert_frequencies(
        js.decoding.sample(KEY, rows, **settings).tokens, np.exp(np.array(log_probs, float))
    )


def test_equal_bfloat16_logits_are_equally_likely():
    assert_frequencies(draws(jnp.zeros(4096, jnp.bfloat16), 50_000), np.full(4096, 1 / 4096))


@pytest.mark.slow
def test_a_long_light_tail_keeps_its_mass():
    logits = np.full(WIDE, np.log(0.01 / (WIDE - 1)), "f")
    logits[0] = np.log(0.99)
    tokens = draws(logits, 100_000)
    assert_count(np.sum(tokens != 0), len(tokens), 0.01)
    # The tail is even, both along the row and within a block.
    for cells in (tokens[tokens != 0] // (WIDE // 32), tokens[tokens != 0] % 32):
        assert_frequencies(cells, np.full(32, 1 / 32))


def test_p_of_one_keeps_every_token():
    logits = 30 * np.random.default_rng(0).standard_normal(WIDE, "f")
    assert np.isfinite(js.decoding.filter_logits(logits, top_p=1.0)).all()
