import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsample._core.tracing.functions import trace_function
from jaxsample._core.xla.parts import call_on_parts

X, Y = np.float32([1, 2, 3, 5]), np.float32([7, 11])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x[2] * y[0], x[-1], 4.0),
        lambda x, y: x[1:][::2][1] + x[::-1][0],
        lambda x, y: [a * b for a, b in zip(x[2:], y, strict=True)],
        lambda x, y: (x[:2] + y, x[3:], x[1:1], jnp.linalg.norm(x) * X),
        lambda x, y: x[jnp.argmax(y)] + (2 * x)[0] + x.reshape(2, 2)[1, 0],
    ],
)
def test_it_equals_the_call_on_whole_vectors(function):
    traced = trace_function("function", function, X, Y)
    parts = tuple(map(jnp.asarray, X))
    chex.assert_trees_all_equal(call_on_parts(traced, parts, jnp.asarray(Y)), traced(X, Y))


def test_elements_are_read_without_a_stack():
    traced = trace_function("function", lambda x: x[0] * sum(x[1:]), X)
    text = jax.jit(lambda *parts: call_on_parts(traced, parts)).lower(*X).as_text()
    assert "multiply" in text
    assert "concatenate" not in text
