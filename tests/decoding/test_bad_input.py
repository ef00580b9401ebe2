import jax
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY

LOGITS = np.zeros((2, 5), "f")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be finite and at least 0"),
        ({"temperature": [1, np.nan]}, ValueError, "temperature .* got nan"),
        ({"temperature": 1e39}, ValueError, "temperature must be finite"),
        ({"temperature": "hot"}, TypeError, "temperature must be a number"),
        ({"temperature": np.ones(3)}, ValueError, r"each of the \(2,\) rows"),
        ({"temperature": np.ones((2, 1))}, ValueError, r"given for \(2, 1\)"),
        ({"temperature": [0.5]}, ValueError, "has 1 row, and there are 2"),
        ({"bias": [{1: 1.0}]}, ValueError, "bias is a list for each row"),
        ({"allowed": [[True] * 5]}, ValueError, "allowed is a list for each row"),
        ({"output_tokens": np.array([[1, 2]])}, ValueError, "has 1 row"),
        ({"top_k": -1}, ValueError, "0 keeps every token"),
        ({"top_k": 0.9}, TypeError, "top_k must be an integer"),
        ({"top_k": None}, TypeError, "top_k must be an integer"),
        ({"top_p": 90}, ValueError, "top_p must be from 0 to 1"),
        ({"min_p": -0.1}, ValueError, "min_p must be from 0 to 1"),
        ({"logits": np.zeros((2, 5), int)}, TypeError, "floating-point"),
        ({"logits": np.zeros((2, 0))}, ValueError, "V from 1"),
        ({"logits": 1.0}, ValueError, "V from 1"),
        ({"logits": np.broadcast_to(0.0, 2**24 + 1)}, ValueError, "16,777,216"),
        ({"key": 0}, TypeError, "PRNG key"),
        ({"key": jax.random.split(KEY, 3)}, ValueError, "one for each row"),
        ({"log_probs": True}, ValueError, "'raw', 'filtered' or None"),
        ({"top_n": 6}, ValueError, "at most the number of tokens"),
        ({"topk": 3}, TypeError, "Unknown keyword 'topk'"),
        ({"bias": np.zeros(4)}, ValueError, "each of the 5 tokens"),
        ({"bias": {5: 1.0}}, ValueError, "holds the id 5"),
        ({"bias": {-1: 1.0}}, ValueError, "negative token id"),
        ({"bias": np.ones(5, bool)}, TypeError, "A mask goes in allowed"),
        ({"allowed": [0, 1, 2, 3, 4]}, TypeError, "boolean mask"),
        ({"repetition_penalty": 1.2}, ValueError, "needs prompt_tokens or output_tokens"),
        ({"repetition_penalty": 0, "prompt_tokens": [1]}, ValueError, "above 0"),
        ({"presence_penalty": 1, "prompt_tokens": [1]}, ValueError, "needs output_tokens"),
        ({"logits": [[1.0, 2.0], [3.0]]}, ValueError, "rows of one length"),
        ({"output_tokens": [[1], [5]]}, ValueError, "holds the id 5"),
    ],
)
def test_sample_names_the_cause(options, error, message):
    with pytest.raises(error, match=message):
        js.decoding.sample(**{"key": KEY, "logits": LOGITS} | options)


def test_an_array_of_numbers_broadcasts_over_rows():
    bias = np.eye(5)[3:4]
    drawn = js.decoding.sample(KEY, LOGITS, temperature=np.zeros(1), bias=bias)
    assert drawn.tokens.tolist() == [3, 3]


def test_verify_names_the_shape_that_it_needs():
    drafts, logits = np.zeros((2, 3), int), np.zeros((2, 3, 5), "f")
    with pytest.raises(ValueError, match=r"target_logits must have shape \(2, 4, 5\)"):
        js.decoding.verify(KEY, drafts, logits, logits)
    with pytest.raises(ValueError, match=r"draft_logits must have shape \(2, 2, 5\)"):
        js.decoding.verify(KEY, drafts[:, :2], logits, logits)
