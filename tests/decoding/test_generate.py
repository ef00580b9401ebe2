import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.decoding import oracle
from tests.helpers import KEY, assert_frequencies, compilations

pytestmark = pytest.mark.filterwarnings("error")

WIDTH, LENGTH, ROOM = 12, 20, 32
TABLE = jnp.asarray(np.random.default_rng(0).standard_normal((WIDTH, WIDTH)), "f")
PROMPTS = [[3], [1, 2, 3, 4, 5], [7, 0], [0, 0, 9]]
PADDED = np.array([[-1] * (5 - len(prompt)) + prompt for prompt in PROMPTS])
KEYS = jax.random.split(KEY, len(PROMPTS))
ENDS = [10, 11]
SETTINGS = {
    "temperature": np.array([1, 0, 0.7, 2]),
    "top_k": np.array([0, 0, 8, 0]),
    "repetition_penalty": np.array([3, 2, 1, 1.5]),
    "frequency_penalty": np.array([0, 0.3, 1, 0]),
}


def step(cache, token):
    """A recurrent model, which remembers all that it reads and never forgets a wrong token."""
    state = 0.5 * cache["state"] + TABLE[token]
    read = cache["read"].at[cache["count"]].set(token)
    return state, {"state": state, "read": read, "count": cache["count"] + 1}


def empty_cache(*batch):
    return {
        "state": jnp.zeros((*batch, WIDTH)),
        "read": jnp.full((*batch, ROOM), -9),
        "count": jnp.zeros(batch, int),
    }


def run(prompts=PROMPTS, model=step, **options):
    options = {"end_tokens": ENDS} | SETTINGS | options
    return js.decoding.generate(KEYS, model, empty_cache(4), prompts, LENGTH, **options)


def by_hand(row):
    cache, tokens, log_probs = empty_cache(), np.full(LENGTH, -1), np.zeros(LENGTH)
    for token in PROMPTS[row]:
        logits, cache = step(cache, token)
    for t in range(LENGTH):
        drawn = js.decoding.sample(
            jax.random.fold_in(KEYS[row], t),
            logits,
            prompt_tokens=PADDED[row],
            output_tokens=tokens,
            log_probs="raw",
            **{name: values[row] for name, values in SETTINGS.items()},
        )
        tokens[t], log_probs[t] = drawn.tokens, drawn.log_probs
        logits, cache = step(cache, tokens[t])
        if tokens[t] in ENDS:
            break
    return tokens, t + 1, tokens[t] in ENDS, log_probs, cache, logits


@pytest.mark.slow(optimised=False)
def test_each_row_equals_a_loop_written_by_hand():
    result = run()
    assert result.ok.all()
    assert len(set(result.lengths.tolist())) > 1
    outputs = (
        result.tokens,
        result.lengths,
        result.ended,
        result.log_probs,
        result.cache,
        result.logits,
    )
    expected = jax.tree.map(lambda *rows: np.stack(rows), *map(by_hand, range(4)))
    chex.assert_trees_all_close(outputs, expected, atol=1e-5)


def test_padding_may_be_on_either_side_or_masked():
    expected = run()
    with jax.debug_nans(True):
        chex.assert_trees_all_equal(run(PADDED, end_tokens=set(ENDS)), expected)
    chex.assert_trees_all_equal(run(np.abs(PADDED), prompt_mask=(PADDED >= 0) * 1), expected)
    padded_with_an_added_token = jnp.where(PADDED < 0, WIDTH, PADDED)
    chex.assert_trees_all_equal(run(padded_with_an_added_token, prompt_mask=PADDED >= 0), expected)


@pytest.mark.slow(optimised=False)
def test_a_run_continues_from_its_cache_and_logits():
    def greedy(cache, length, **options):
        penalties = {"repetition_penalty": 2, "frequency_penalty": 0.5}
        return js.decoding.generate(
            KEY, step, cache, PROMPTS, length, temperature=0, **penalties, **options
        )

    whole, first = greedy(empty_cache(4), 16), greedy(empty_cache(4), 8)
    second = greedy(first.cache, 8, logits=first.logits, output_tokens=first.tokens)
    np.testing.assert_array_equal(np.hstack([first.tokens, second.tokens]), whole.tokens)
    chex.assert_trees_all_close(second.cache, whole.cache)
    # The cache that was passed is still there.
    np.testing.assert_array_equal(first.cache["count"], [9, 13, 10, 11])


@pytest.mark.slow(optimised=False)
def test_a_failed_row_stops_and_the_model_never_sees_it():
    seen = []

    def breaking(cache, token):
        jax.debug.callback(lambda token: seen.append(int(token)), token)
        logits, cache = step(cache, token)
        breaks = (cache["read"][0] == 7) & (cache["count"] == 5)
        return jnp.where(breaks, np.nan, logits), cache

    result, healthy = run(model=breaking, end_tokens=()), run(end_tokens=())
    np.testing.assert_array_equal(result.ok, [True, True, False, True])
    np.testing.assert_array_equal(result.lengths, [LENGTH, LENGTH, 3, LENGTH])
    is_kept = np.arange(LENGTH) < result.lengths[:, None]
    np.testing.assert_array_equal(result.tokens, np.where(is_kept, healthy.tokens, -1))
    assert result.cache["count"][2] == 5
    assert result.problems[0].startswith("Row 2: The logits or the bias hold a NaN")
    assert min(seen) >= 0


def test_the_loop_ends_when_every_row_has():
    turns = []

    def counting(cache, token):
        jax.debug.callback(lambda token: turns.append(token), token)
        return jnp.where(jnp.arange(WIDTH) == token + 1, 0, -np.inf), cache

    result = js.decoding.generate(KEY, counting, None, [[0], [2]], 10_000, end_tokens=[[5], [4]])
    np.testing.assert_array_equal(
        result.tokens[:, :6], [[1, 2, 3, 4, 5, -1], [3, 4, -1, -1, -1, -1]]
    )
    assert len(turns) == 2 * 6
    assert "ended" in str(result)


def test_under_jit_bad_prompts_fail_their_rows():
    prompts = jnp.asarray(PADDED).at[0].set(-1).at[1, 2].set(WIDTH)
    result = jax.jit(run)(prompts)
    np.testing.assert_array_equal(result.ok, [False, False, True, True])
    np.testing.assert_array_equal(result.tokens[2:], run().tokens[2:])
    np.testing.assert_array_equal(result.cache["count"][:2], 0)
    assert "token id" in result.problems[0]
    assert "empty" in result.problems[1]


def test_pairs_of_tokens_follow_the_model_whose_weights_may_change():
    model = types.SimpleNamespace()

    def bigram(cache, token):
        return model.table[token], cache

    def check(table, **settings):
        model.table = table
        result = js.decoding.generate(KEY, bigram, None, np.zeros((50_000, 1), int), 2, **settings)
        p = np.stack([oracle.probabilities(row, **settings) for row in np.asarray(table)])
        assert_frequencies(np.asarray(result.tokens) @ [WIDTH, 1], (p[0][:, None] * p).ravel())

    check(TABLE)
    changed = TABLE.T
    with compilations() as compiled:
        check(changed, top_p=0.8)
    assert compiled == []


@pytest.mark.slow(optimised=False)
def test_one_prompt_needs_no_batch():
    settings = {name: values[2] for name, values in SETTINGS.items()}
    result = js.decoding.generate(
        KEYS[2], step, empty_cache(), PROMPTS[2], LENGTH, end_tokens=ENDS, **settings
    )
    np.testing.assert_array_equal(result.tokens, run().tokens[2])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompts": [[1], [], [2], [3]]}, ValueError, "prompt is empty"),
        ({"prompts": [[1], [12], [2], [3]]}, ValueError, "prompts holds the id 12"),
        ({"prompts": [[1.0]] * 4}, TypeError, "integer token ids"),
        ({"prompts": [[1]] * 3}, ValueError, r"cache\['count'\] has shape \(4,\)"),
        ({"prompt_mask": np.ones(4)}, ValueError, "prompt_mask must have"),
        ({"prompt_mask": np.zeros((4, 5))}, TypeError, "prompt_mask must be boolean"),
        ({"end_tokens": [[6, 2]]}, ValueError, "end_tokens is a list for each row, but has 1"),
        ({"end_tokens": 12}, ValueError, "end_tokens holds the id 12"),
        ({"logits": np.zeros((4, 5))}, ValueError, r"logits must have shape \(4, 12\)"),
        ({"model": lambda cache, token: TABLE[token]}, TypeError, r"return \(logits, cache\)"),
        ({"model": lambda cache, token: (TABLE, cache)}, TypeError, r"shape \(V,\)"),
        ({"model": lambda cache, token: (TABLE[0], {})}, TypeError, "cache of the structure"),
        ({"model": lambda cache, token: (cache["read"], cache)}, TypeError, "floating-point"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        run(**options)


@pytest.mark.slow(optimised=False)
def test_long_bfloat16_rows_on_two_axes_match_sample_even_with_x64():
    rng = np.random.default_rng(0)
    table = jnp.asarray(2 * rng.standard_normal((300, 300)), jnp.bfloat16)
    keys, tokens = jax.random.split(KEY, (2, 2)), rng.integers(300, size=(2, 2))
    options = {
        "top_k": [[0, 5], [100, 0]],
        "top_p": 0.8,
        "bias": {3: 2.0},
        "allowed": rng.random((2, 2, 300)) < 0.5,
        "log_probs": "filtered",
    }
    with jax.enable_x64():
        result = js.decoding.generate(
            keys, lambda cache, token: (table[token], cache), (), tokens[..., None], 5, **options
        )
        for t in range(5):
            step_keys = jax.vmap(jax.vmap(lambda key, t=t: jax.random.fold_in(key, t)))(keys)
            drawn = js.decoding.sample(step_keys, table[tokens], **options)
            tokens = drawn.tokens
            np.testing.assert_array_equal(result.tokens[..., t], tokens)
            np.testing.assert_allclose(result.log_probs[..., t], drawn.log_probs, atol=1e-6)
    assert result.logits.dtype == jnp.bfloat16


def test_an_empty_batch():
    result = js.decoding.generate(KEY, step, empty_cache(0), np.zeros((0, 3), int), 4)
    assert result.tokens.shape == (0, 4)
