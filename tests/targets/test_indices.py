"""The search for stray indices, against NumPy's own check of the same indices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from jax import lax

from jaxsample._core.tracing.functions import trace_function
from jaxsample.targets._indices import stray_indices
from tests.programs import SEEDS, examples, pick, uniform


def with_a_rule(function):
    function = jax.custom_jvp(function)
    function.defjvp(lambda x, slopes: (function(*x), slopes[0].sum()))
    return function


def carried(function):
    """The places reach the function only in the second turn."""

    def call(x, places):
        def turn(carry, _):
            return places, function(x, carry)

        return lax.scan(turn, jnp.zeros_like(places), length=2)[1].sum()

    return call


def row_by_row(function):
    def call(x, places):
        def turn(total, row):
            return total + function(x, row[None]), None

        return lax.scan(turn, 0.0, places, reverse=True)[0]

    return call


def mapped(function):
    return lambda x, places: jax.vmap(function, (None, 0))(x, places[:, None]).sum()


WRAPPERS = (jax.jit, jax.checkpoint, with_a_rule, carried, row_by_row, mapped)
READERS = (
    lambda x, places: x[places],
    lambda x, places: x.T[:, places],
    lambda x, places: x[places, -1],
    lambda x, places: x[places[:, None], np.arange(2)],
    lambda x, places: jnp.stack([x[place] for place in places]),
)


@examples(24)
@given(SEEDS)
def test_an_index_is_reported_if_numpy_refuses_it_and_it_is_not_hidden(seed):
    rng = np.random.default_rng(seed)
    length, read = int(rng.integers(1, 6)), pick(rng, *READERS)
    x, is_hidden = 2 + uniform(rng, (length, 2)), rng.random() < 0.25
    wrappers = [pick(rng, *WRAPPERS) for _ in range(rng.integers(4))]

    def total(x, places):
        is_shown = ((-length <= places) & (places < length)).all() | (not is_hidden)
        return jnp.where(is_shown, read(x, places).sum(), 0)

    function = functools.reduce(lambda function, wrap: wrap(function), wrappers, total)
    search = jax.jit(stray_indices)
    for place in (-length - 2, -length - 1, -length, length - 1, length, length + 1):
        places = rng.permutation(np.int32([place, *rng.integers(-length, length, 2)]))
        try:
            read(x, places)
            expected = []
        except IndexError:
            expected = [f"Index {place} is out of range for an axis of length {length}"]
        data = jnp.asarray(places)
        traced = trace_function("f", lambda x, data=data: function(x, data), x)
        found = [text.split(".")[0] for each in search(traced, x) for text in each.describe()]
        assert found == ([] if is_hidden else expected), (places, wrappers, READERS.index(read))
