import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_count, assert_frequencies

ROWS = 100_000
DRAFT, TARGET = np.array([0.7, 0.25, 0.05]), np.array([0.2, 0.4, 0.4])


def tiled(probabilities, places, rows=ROWS):
    return jnp.broadcast_to(jnp.log(probabilities), (rows, places, len(probabilities)))


@pytest.mark.parametrize("width", [3, 200])
@pytest.mark.slow(optimised=False)
def test_the_first_token_follows_the_target_even_with_the_drafts_own_key(width):
    q, p = (np.pad(probabilities, (width - 3, 0)) for probabilities in (DRAFT, TARGET))
    drafts = js.decoding.sample(KEY, tiled(q, 1)).tokens
    result = js.decoding.verify(KEY, drafts, tiled(q, 1), tiled(p, 2))
    assert_frequencies(result.tokens[:, 0], p)
    assert_count(result.num_accepted.sum(), ROWS, np.minimum(p, q).sum())
    assert_frequencies(result.tokens[result.num_accepted == 1, 1], p)


@pytest.mark.parametrize("is_greedy", [False, True])
def test_three_tokens_of_a_markov_chain_have_the_targets_joint_distribution(is_greedy):
    rng = np.random.default_rng(0)
    q, p = rng.dirichlet(np.ones(3), (2, 3))
    q[0], p[1] = [0, 0.5, 0.5], [0.3, 0, 0.7]

    def follow(chain, tokens):
        return np.minimum((rng.random((ROWS, 1)) > chain[tokens].cumsum(1)).sum(1), 2)

    path = [np.zeros(ROWS, int)]
    for _ in range(2):
        path.append(q[path[-1]].argmax(1) if is_greedy else follow(q, path[-1]))
    path = np.stack(path, 1)
    # Rows have none, one or two drafts.
    drafts = np.where(np.arange(2) < rng.integers(3, size=(ROWS, 1)), path[:, 1:], -1)
    draft_logits = None if is_greedy else jnp.log(q)[path[:, :2]] + 7
    result = js.decoding.verify(KEY, drafts, draft_logits, jnp.log(p)[path] - 3)

    tokens = np.array(result.tokens)
    np.testing.assert_array_equal((tokens >= 0).sum(1), result.num_accepted + 1)
    for place in (1, 2):
        tokens[:, place] = np.where(
            tokens[:, place] < 0, follow(p, tokens[:, place - 1]), tokens[:, place]
        )
    assert_frequencies(tokens @ [9, 3, 1], np.einsum("a,ab,bc->abc", p[0], p, p).ravel())


@pytest.mark.slow(optimised=False)
def test_a_model_accepts_all_its_own_drafts_and_a_greedy_one_only_its_best():
    logits = jnp.asarray(np.random.default_rng(0).standard_normal((50, 4, 300)), jnp.bfloat16)
    filtered = js.decoding.filter_logits(logits, top_p=0.7)
    drafts = js.decoding.sample(KEY, logits[:, :3], top_p=0.7).tokens
    assert (js.decoding.verify(KEY, drafts, filtered[:, :3], filtered).num_accepted == 3).all()

    best = np.asarray(logits, float).argmax(2)
    drafts = (best[:, :3] + np.array([0, 1, 0])) % 300
    result = js.decoding.verify(
        KEY, drafts, logits[:, :3], js.decoding.filter_logits(logits, top_k=1)
    )
    np.testing.assert_array_equal(result.tokens, np.where([1, 1, 0, 0], best, -1))


def test_faults_count_only_at_places_that_are_reached():
    q, p = np.zeros((6, 2, 3), "f"), np.zeros((6, 3, 3), "f")
    drafts = jnp.array([[0, -1], [0, 0], [0, 0], [0, 0], [0, 3], [0, 0]])
    q[0, 1] = p[0, 2] = q[1, 1, 2] = p[2, 2, 1] = np.nan
    q[3, 0, 0], p[5, 1, :2] = -np.inf, np.inf
    result = js.decoding.verify(KEY, drafts, q, p)
    np.testing.assert_array_equal(result.num_accepted, [1, -1, -1, -1, -1, -1])
    assert (result.tokens[1:] == -1).all()
    for message, cause in zip(result.problems, ("NaN", "+inf", "token id", "draft"), strict=True):
        assert cause in message


def test_with_no_drafts_it_is_a_plain_draw():
    result = js.decoding.verify(KEY, np.zeros((ROWS, 0), int), tiled(DRAFT, 0), tiled(TARGET, 1))
    assert_frequencies(result.tokens, TARGET)
