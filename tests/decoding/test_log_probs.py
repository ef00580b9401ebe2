import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxsample as js
from tests.decoding import oracle
from tests.helpers import KEY

ROWS, WIDTH, N = 6, 4_099, 5
LOGITS = np.round(3 * np.random.default_rng(0).standard_normal((ROWS, WIDTH)), 1).astype("f")
LOGITS[5, :-3] = -np.inf
BIAS = np.where(np.arange(WIDTH) % 2, 4, 0).astype("f")
SETTINGS = {
    "temperature": [0, 0.5, 1, 2, 1, 1],
    "top_k": [0, 3, 0, 500, 0, 0],
    "top_p": [1, 1, 0.9, 0.9, 1, 1],
    "min_p": [0, 0, 0, 0, 0.1, 0],
}


@pytest.mark.parametrize("kind", ["raw", "filtered"])
@pytest.mark.slow(optimised=False)
def test_log_probs_and_the_top_n(kind):
    result = js.decoding.sample(KEY, LOGITS, log_probs=kind, top_n=N, bias=BIAS, **SETTINGS)
    for row, token in enumerate(result.tokens):
        settings = {name: values[row] for name, values in SETTINGS.items()}
        logits, settings = (LOGITS[row], {}) if kind == "raw" else (LOGITS[row] + BIAS, settings)
        expected, best = (
            oracle.probabilities(logits, **settings),
            oracle.kept(logits, **settings)[:N],
        )
        np.testing.assert_allclose(np.exp(result.log_probs[row]), expected[token], rtol=1e-5)
        np.testing.assert_array_equal(result.top_tokens[row], [*best, *[-1] * (N - len(best))])
        top = np.pad(expected[best], (0, N - len(best)))
        np.testing.assert_allclose(np.exp(result.top_log_probs[row]), top, rtol=1e-5)
    plain = js.decoding.sample(KEY, LOGITS, bias=BIAS, **SETTINGS)
    np.testing.assert_array_equal(result.tokens, plain.tokens)
    assert plain.log_probs is None


def test_gradients_hold_the_kept_set_fixed():
    logits = jnp.array([[1, -np.inf, 2, 0, -3], [1, 2, 3, 4, 5], [1, np.nan, 0, 0, 0]])

    def total(logits, temperature):
        result = js.decoding.sample(
            KEY, logits, temperature=temperature, top_k=3, log_probs="filtered"
        )
        return jnp.sum(result.log_probs, where=result.ok), result.tokens

    gradient = jax.jit(jax.grad(total, (0, 1), has_aux=True))
    (by_logits, by_temperature), tokens = gradient(logits, jnp.array([2.0, 0.0, 1.0]))
    score = np.eye(5)[tokens[0]] - oracle.probabilities(logits[0], temperature=2, top_k=3)
    # The greedy row and the failed one add nothing, and above all no NaN.
    np.testing.assert_allclose(by_logits, [score / 2, np.zeros(5), np.zeros(5)], atol=1e-6)
    np.testing.assert_allclose(by_temperature, [-score @ [1, 0, 2, 0, 0] / 4, 0, 0], atol=1e-6)


@pytest.mark.slow(optimised=False)
def test_the_gradient_of_filter_logits_on_long_rows():
    token = int(LOGITS[0].argmax())
    gradient = jax.jit(jax.grad(lambda x: js.decoding.filter_logits(x, top_p=0.9)[token]))
    expected = (np.arange(WIDTH) == token) - oracle.probabilities(LOGITS[0], top_p=0.9)
    np.testing.assert_allclose(gradient(LOGITS[0]), expected, atol=1e-6)


def test_raw_log_probs_of_half_precision_logits_are_float32():
    logits = jnp.asarray(LOGITS[:5, :100], jnp.bfloat16)
    result = js.decoding.sample(KEY, logits, log_probs="raw")
    expected = special.log_softmax(np.asarray(logits, float), 1)[np.arange(5), result.tokens]
    np.testing.assert_allclose(result.log_probs, expected, atol=2e-6)
