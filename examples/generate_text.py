"""Continue prompts with distilgpt2, with the whole loop compiled in JAX.

    pip install ".[text]"
    python examples/generate_text.py "The lighthouse keeper" "In 1851, the first"

The first run downloads about 350 MB.
"""

import argparse
import time

import gpt2
import jax

import jaxsample as js

PROMPTS = ["The lighthouse keeper opened the door and", "Bread rises because"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue prompts with a GPT-2 model.")
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=gpt2.DEFAULT_MODEL, help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to add to each prompt")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--repetition-penalty", type=float, default=1.2)
    parser.add_argument("--seed", type=int, default=0)
    try:
        continue_prompts(parser.parse_args())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error


def continue_prompts(options: argparse.Namespace) -> None:
    model, tokenizer = gpt2.load(options.model)
    # GPT-2 starts a text from the token that ends one.
    prompts = [tokenizer.encode(text).ids or [model.end_token] for text in options.prompts]
    began = time.perf_counter()
    result = js.decoding.generate(
        jax.random.key(options.seed),
        model.step,
        model.empty_cache(len(prompts), max(map(len, prompts)) + max(options.tokens, 0)),
        prompts,
        options.tokens,
        end_tokens=model.end_token,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        repetition_penalty=options.repetition_penalty,
    )
    result.check()
    seconds = time.perf_counter() - began
    for prompt, tokens, length in zip(prompts, result.tokens, result.lengths, strict=True):
        print(tokenizer.decode(prompt + tokens[:length].tolist()), end="\n\n")
    count = int(result.lengths.sum())
    print(f"{count} tokens in {seconds:.1f} s, with compilation")
    print(f"Mean log probability under the model: {result.log_probs.sum() / count:.2f}")


if __name__ == "__main__":
    main()
