import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import jaxsample as js
from tests.helpers import KEY, assert_count, assert_frequencies

N = 100_000
SAMPLERS = {
    "categorical": js.direct.categorical,
    "gumbel_max": js.direct.gumbel_max,
    "alias_table": lambda key, logits, shape: js.direct.alias_table(logits).sample(key, shape),
}


@pytest.fixture(params=SAMPLERS)
def sample(request):
    return SAMPLERS[request.param]


@pytest.mark.parametrize(
    "logits",
    [
        [0.0],
        [-1e7] * 4,
        [-np.inf, 1, 2, -np.inf, 0],
        3 * np.random.default_rng(0).standard_normal(300),
    ],
    ids=len,
)
def test_frequencies(sample, logits):
    assert_frequencies(sample(KEY, logits, N), special.softmax(logits))


@pytest.mark.parametrize("name", ["categorical", "alias_table"])
def test_a_million_light_categories_beside_a_heavy_one(name):
    logits = np.full(10**6, np.log(0.01 / (10**6 - 1)), "f")
    logits[0] = np.log(0.99)
    draws = np.asarray(SAMPLERS[name](KEY, logits, 10**6))
    assert_count(np.sum(draws > 0), 10**6, 0.01)
    assert_frequencies(draws[draws > 0] // 10**4, np.full(100, 0.01))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.sampled_from([0, 1, 1, 2, 3, 8, 1e-6]) | st.floats(0.001, 10), min_size=16, max_size=16
    )
)
def test_an_alias_table_holds_exactly_its_weights(weights):
    weights = np.array(weights, float)
    weights[0] += not weights.any()
    with np.errstate(divide="ignore"):
        table = js.direct.alias_table(np.log(weights))
    own = np.asarray(table.thresholds) / 2**32
    implied = (own + np.bincount(table.aliases, 1 - own, 16)) / 16
    np.testing.assert_allclose(implied, weights / weights.sum(), rtol=5e-6, atol=1e-9)
    assert not implied[weights == 0].any()


@pytest.mark.parametrize("function", [js.direct.categorical, js.direct.gumbel_max])
def test_batches_broadcast_to_the_shape(function):
    logits = np.random.default_rng(0).standard_normal((2, 1, 3, 4))
    draws = function(KEY, logits, (100, 2, 200, 3))
    for i, j in np.ndindex(2, 3):
        assert_frequencies(draws[:, i, :, j], special.softmax(logits[i, 0, j]))
    assert function(KEY, logits).shape == (2, 1, 3)


@pytest.mark.parametrize("logits", [[-np.inf] * 2, [0, np.nan], [0, np.inf]])
def test_bad_logits_raise_or_give_minus_one(sample, logits):
    with pytest.raises(ValueError, match=r"no NaN or \+inf"):
        sample(KEY, logits, 3)
    assert (jax.jit(lambda logits: sample(KEY, logits, 3))(np.array(logits, "f")) == -1).all()


def test_without_replacement_draws_each_from_those_left():
    p = np.array([0.5, 0.0, 0.3, 0.15, 0.05])
    with np.errstate(divide="ignore"):
        draws = js.direct.without_replacement(KEY, np.tile(np.log(p), (N, 1)), 3)
    expected = np.zeros((5, 5, 5))
    for a, b, c in itertools.permutations(range(5), 3):
        expected[a, b, c] = p[a] * p[b] / (1 - p[a]) * p[c] / (1 - p[a] - p[b])
    assert_frequencies(np.asarray(draws) @ [25, 5, 1], expected.ravel())


def test_without_replacement_is_fair_among_logits_far_below_the_best():
    draws = np.asarray(
        js.direct.without_replacement(KEY, np.tile([-1e8, 0, 0, -1e8, -1e8], (N, 1)), 4)
    )
    assert_frequencies(draws[:, 0], np.array([0, 0.5, 0.5, 0, 0]))
    assert_frequencies(draws[:, 2], np.array([1, 0, 0, 1, 1]) / 3)


def test_too_few_to_draw_without_replacement():
    logits = np.array([0, -np.inf, 0], "f")
    with pytest.raises(ValueError, match="fewer logits"):
        js.direct.without_replacement(KEY, logits, 3)
    assert (jax.jit(lambda x: js.direct.without_replacement(KEY, x, 3))(logits) == -1).all()
