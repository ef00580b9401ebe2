import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxsample as js
from tests.decoding import oracle
from tests.helpers import KEY, assert_frequencies

LOGITS = np.array([[2.0, -1.0, 0.5, 1.0, -2.0], [1.0, 2.0, 3.0, -4.0, 5.0]], "f")


def assert_becomes(expected, **options):
    actual = js.decoding.filter_logits(LOGITS, **options)
    np.testing.assert_allclose(actual, special.log_softmax(expected, 1), atol=2e-6)


def test_bias_and_mask():
    assert_becomes(LOGITS + np.array([0, 3, 0, 0, -np.inf]), bias={1: 3, 4: -np.inf})
    traced = jax.jit(lambda bias: js.decoding.filter_logits(LOGITS, bias=bias))({1: 3.0})
    np.testing.assert_allclose(traced, js.decoding.filter_logits(LOGITS, bias={1: 3}), atol=1e-6)
    assert_becomes(LOGITS + np.eye(2, 5), bias=[{0: 1}, {1: 1}])
    assert_becomes(LOGITS + LOGITS[::-1], bias=LOGITS[::-1])
    assert_becomes(np.where(LOGITS < 2, LOGITS, -np.inf), allowed=LOGITS < 2)


def test_each_penalty_counts_its_own_tokens_and_never_padding():
    history = {
        "prompt_tokens": [[-1, 0, 1, 1], [3, 3, 3, -100]],
        "output_tokens": [[1, 2, 2, 2], [0]],
    }
    assert_becomes([[1, -2, 0.25, 1, -2], [0.5, 2, 3, -8, 5]], repetition_penalty=2, **history)
    assert_becomes([[2, -2, -0.5, 1, -2], [3, 2, 3, -4, 5]], presence_penalty=[1, -2], **history)
    assert_becomes([[2, -2, -2.5, 1, -2], [0, 2, 3, -4, 5]], frequency_penalty=1, **history)


def test_the_order_is_bias_penalties_temperature_filters():
    options = {
        "bias": np.array([-3, 0, 0, 0, 2], "f"),
        "allowed": np.array([True, True, True, False, True]),
        "repetition_penalty": 2,
        "frequency_penalty": 0.25,
        "presence_penalty": 0.5,
        "output_tokens": [0, 2, 2],
    }
    adjusted = [(2 - 3) * 2 - 0.75, -1, 0.5 / 2 - 1, -np.inf, 0]
    tokens = js.decoding.sample(KEY, LOGITS[[0] * 20_000], temperature=2, top_k=3, **options).tokens
    assert_frequencies(tokens, oracle.probabilities(adjusted, temperature=2, top_k=3))


def test_half_precision_logits_are_adjusted_in_float32():
    logits = jnp.full(2, 256, jnp.bfloat16)
    probabilities = np.exp(js.decoding.filter_logits(logits, bias=np.array([0, 0.25], "f")))
    np.testing.assert_allclose(probabilities, special.softmax([0, 0.25]), rtol=1e-6)


def test_bad_adjustments_on_the_device_fail_their_rows():
    logits = np.zeros((5, 3), "f")
    logits[1, 2] = np.nan
    result = js.decoding.sample(
        KEY,
        logits,
        allowed=jnp.array([[1, 0, 0], [1, 1, 0], [0, 0, 0], [1, 1, 1], [1, 1, 1]], bool),
        repetition_penalty=jnp.array([2, 2, 2, 0, 2]),
        output_tokens=jnp.array([[0], [0], [0], [0], [2**32 - 1]], np.uint32),
    )
    np.testing.assert_array_equal(result.tokens, [0, -1, -1, -1, -1])
    for message, cause in zip(result.problems, ("NaN", "mask", "penalty", "token id"), strict=True):
        assert cause in message
