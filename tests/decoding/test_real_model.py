"""Against transformers, on distilgpt2. These download the model."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY

pytestmark = pytest.mark.slow

NAME = "distilbert/distilgpt2"
TEXT = (
    "The harbour froze early that year, and the boats stayed at their moorings until March. "
    "Nobody in the town could remember a colder winter, or a quieter one, and the town said so."
)


@pytest.fixture(scope="module")
def reference():
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    with torch.no_grad():
        return model, ids[0], model(ids).logits[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 50},
        {"top_k": 3_000},
        {"top_p": 0.9},
        {"min_p": 0.05},
        {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 500, "top_p": 0.8, "min_p": 0.01},
        {"repetition_penalty": 1.3, "top_p": 0.95},
    ],
    ids=str,
)
def test_kept_sets_equal_those_of_the_warpers(reference, settings):
    import transformers

    _, ids, logits = reference
    warpers = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    # In float64, so that the oracle's own rounding does not move the boundary.
    scores, history = logits.double(), ids.expand(len(logits), -1)
    for name in filter(settings.__contains__, warpers):
        scores = warpers[name](settings[name])(history, scores)
    expected = scores.log_softmax(1).numpy()
    actual = np.asarray(
        js.decoding.filter_logits(logits.numpy(), prompt_tokens=ids.numpy(), **settings)
    )

    compared = 0
    for row, ours, theirs in zip(logits.numpy(), actual, expected, strict=True):
        last = np.where(theirs > -np.inf, theirs, np.inf).argmin()
        if np.sum(row == row[last]) == 1:
            compared += 1
            differs = (ours > -np.inf) != (theirs > -np.inf)
            # Only a token within rounding of the p boundary may go either way.
            assert differs.sum() <= ("top_p" in settings)
            assert np.exp(np.maximum(ours, theirs)[differs]).sum() < 2e-5
            np.testing.assert_allclose(ours[~differs], theirs[~differs], atol=1e-4)
    assert compared > len(logits) // 2


def test_the_examples_model_and_its_greedy_text_equal_transformers(reference):
    from examples import gpt2

    theirs, ids, logits = reference
    model, _ = gpt2.load(NAME)
    np.testing.assert_allclose(
        gpt2.read(model, jnp.asarray(ids.numpy())[None])[0], logits, atol=2e-3
    )

    prompts = [ids[:3], ids[:11]]
    result = js.decoding.generate(
        KEY,
        model.step,
        model.empty_cache(2, 31),
        [prompt.tolist() for prompt in prompts],
        20,
        temperature=0,
        repetition_penalty=1.3,
        end_tokens=model.end_token,
    )
    for prompt, tokens, length in zip(prompts, result.tokens, result.lengths, strict=True):
        text = theirs.generate(
            prompt[None], max_new_tokens=20, do_sample=False, repetition_penalty=1.3
        )
        np.testing.assert_array_equal(tokens[:length], text[0, len(prompt) :])
