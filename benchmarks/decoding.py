"""One decoding step, on made-up logits and on distilgpt2's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks import decoding_peers as peers
from benchmarks.harness import is_installed, print_header, print_row, race, require

PEERS = ("NumPy", "JAX", "JAX sort", "transformers")
TEXT = (
    "The ferry left the harbour an hour late, because nobody could find the captain. By noon the "
    "wind had turned, and most of the passengers went below to sleep. A girl who was travelling "
    "alone stayed on deck and counted the islands as they passed."
)


class Job(NamedTuple):
    temperature: float = 1.0
    k: int = 0
    p: float = 1.0


TOP_K, TOP_P, TEMPERATURE = "k = 50, then p = 0.9", "p = 0.9", "T = 0.8"
JOBS = {
    TOP_K: Job(k=50, p=0.9),
    TOP_P: Job(p=0.9),
    TEMPERATURE: Job(temperature=0.8),
    "Greedy": Job(temperature=0.0),
    "k = 1,000": Job(k=1000),
}


def run() -> None:
    _print_header()
    _compare("Normal, 32 x 128,256", normal_logits(32, 128_256), *JOBS)
    if all(map(is_installed, ("huggingface_hub", "safetensors", "tokenizers"))):
        _compare("distilgpt2, 32 x 50,257", _real(32), *JOBS)
    else:
        print_row("distilgpt2", "skipped: needs the text extra")


def sizes() -> None:
    _print_header()
    for shape in ((1, 128_256), (256, 128_256), (32, 262_144)):
        _compare(
            "Normal, {} x {:,}".format(*shape), normal_logits(*shape), TOP_K, TOP_P, TEMPERATURE
        )

    print()
    print_header("Logits", "Their size, MB", "Compile, s", "Working memory, MB", "With penalties")
    for shape in ((32, 128_256), (320, 128_256)):
        logits, history = normal_logits(*shape), np.zeros((shape[0], 1000), np.int32)
        plain = functools.partial(js.decoding.sample, top_p=0.9)
        penalised = functools.partial(plain, output_tokens=history, frequency_penalty=0.5)
        jax.clear_caches()
        timing = race({"": _ours(jnp.asarray(logits), JOBS[TOP_P])}, lambda _: None, 3)[""]
        programs = (jax.jit(f).lower(_key(0), logits).compile() for f in (plain, penalised))
        print_row(
            "{} x {:,}".format(*shape),
            f"{logits.nbytes / 1e6:.0f}",
            f"{timing.compile_seconds:.1f}",
            *(f"{program.memory_analysis().temp_size_in_bytes / 1e6:.0f}" for program in programs),
        )


def _print_header() -> None:
    print_header("Logits", "Job", "jaxsample, ms", "In bfloat16", "Time over one read", *PEERS)


def normal_logits(*shape: int) -> np.ndarray:
    return 3 * np.random.default_rng(0).standard_normal(shape, np.float32)


def _real(num_rows: int) -> np.ndarray:
    from examples import gpt2

    model, tokenizer = gpt2.load()
    return np.array(gpt2.read(model, jnp.array([tokenizer.encode(TEXT).ids[:num_rows]]))[0])


def _key(seed: int) -> jax.Array:
    return _keys()[seed % len(_keys())]


@functools.cache
def _keys() -> list[jax.Array]:
    """Made ahead, since making one takes as long as the shortest jobs."""
    return [jax.random.key(seed) for seed in range(2000)]


def _ours(logits: jax.Array, job: Job) -> Callable[[int], Any]:
    settings = {
        "temperature": job.temperature,
        "top_k": np.full(len(logits), job.k),
        "top_p": job.p,
    }
    return lambda seed: js.decoding.sample(_key(seed), logits, **settings).tokens


def _compare(title: str, host: np.ndarray, *job_names: str) -> None:
    logits = jnp.asarray(host)
    halved = logits.astype(jnp.bfloat16)
    for name in job_names:
        job = JOBS[name]
        contenders = {
            "ours": _ours(logits, job),
            "bfloat16": _ours(halved, job),
            "read": lambda _: peers.one_read(logits),
            "NumPy": lambda seed, job=job: peers.numpy_sample(seed, host, *job),
        } | peers_on_device(logits, job)
        checks = dict.fromkeys(contenders, checker(host, job))
        checks["bfloat16"] = checker(np.asarray(halved, np.float32), job)
        checks["read"] = lambda best: require((best == host.max(1)).all(), "wrong maxima")
        timings = race(contenders, checks, rounds=9 if len(host) < 100 else 3, burst_seconds=0.05)
        ours = timings["ours"].seconds
        print_row(
            title,
            name,
            *(f"{timings[own].seconds * 1e3:.2f}" for own in ("ours", "bfloat16")),
            f"{ours / timings['read'].seconds:.1f}x",
            *(
                f"{timings[peer].seconds * 1e3:.4g} ({timings[peer].seconds / ours:.1f}x)"
                if peer in timings
                else "skipped"
                if peer == "transformers"
                else ""
                for peer in PEERS
            ),
        )


def peers_on_device(logits: jax.Array, job: Job) -> dict[str, Callable[[int], Any]]:
    temperature, k, p = job
    found = {}
    if temperature == 0:
        found["JAX"] = lambda _: peers.jax_argmax(logits)
    elif k:
        found["JAX"] = keyed(peers.jax_top_k, logits, *job)
    elif p == 1:
        found["JAX"] = keyed(peers.jax_categorical, logits, temperature)
    if k or p < 1:
        found["JAX sort"] = keyed(peers.jax_sort, logits, temperature, jnp.full(len(logits), k), p)
    if (tensor := _as_tensor(np.array(logits))) is not None:
        found["transformers"] = functools.partial(_transformers, tensor, job)
    return found


def keyed(sampler: Callable[..., Any], *arguments: Any) -> Callable[[int], Any]:
    return lambda seed: sampler(_key(seed), *arguments)


def _as_tensor(host: np.ndarray) -> Any:
    """The logits on JAX's kind of device, or None if PyTorch cannot have them there."""
    if not (is_installed("transformers") and is_installed("torch")):
        return None
    import torch

    if jax.default_backend() == "cpu":
        return torch.from_numpy(host)
    return torch.from_numpy(host).cuda() if torch.cuda.is_available() else None


def _transformers(logits: Any, job: Job, seed: int) -> Any:
    return peers.transformers_sample(seed, logits, *job)


def checker(logits: np.ndarray, job: Job) -> Callable[[Any], None]:
    """Each token must be one that the filters keep, and their mean logit must be right."""
    ranked = np.sort(logits)[:, ::-1][:, : 1 if job.temperature == 0 else job.k or None]
    weights = np.exp((ranked - ranked[:, :1]).astype(float) / (job.temperature or 1))
    # The margin is for the peers, whose running sums are in float32.
    weights *= np.cumsum(weights, 1) - weights < (job.p + 1e-3) * weights.sum(1, keepdims=True)
    weights /= weights.sum(1, keepdims=True)
    least = np.min(ranked, 1, where=weights > 0, initial=np.inf)
    means = np.sum(weights * ranked, 1)
    error = np.sqrt(np.sum(weights * (ranked - means[:, None]) ** 2))

    def check(tokens: Any) -> None:
        tokens = np.asarray(tokens)
        chosen = logits[np.arange(len(logits)), tokens]
        require((tokens >= 0).all() and (chosen >= least).all(), "a filtered token was drawn")
        require(abs(np.sum(chosen - means)) <= 7 * error, "the tokens are too likely or unlikely")

    return check
