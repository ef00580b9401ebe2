"""Token samplers as they are usually written."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def numpy_sample(seed: int, logits: np.ndarray, temperature: float, k: int, p: float) -> np.ndarray:
    rng, rows = np.random.default_rng(seed), np.arange(len(logits))
    if temperature == 0:
        return logits.argmax(1)
    if k:
        ids = np.argpartition(logits, -k, axis=1)[:, -k:]
        ids = np.take_along_axis(ids, np.argsort(-np.take_along_axis(logits, ids, 1)), 1)
        values = np.take_along_axis(logits, ids, 1)
    else:
        # Sorting the values is several times faster than `argsort`.
        values = np.sort(logits)[:, ::-1] if p < 1 else logits
    weights = values - (values[:, :1] if k or p < 1 else values.max(1, keepdims=True))
    if temperature != 1:
        weights /= temperature
    sums = np.cumsum(np.exp(weights, out=weights), 1, out=weights)
    places = np.empty(len(logits), int)
    for row, (running, u) in enumerate(zip(sums, rng.random(len(logits), "f"), strict=True)):
        kept_mass = running[running.searchsorted(np.float32(p) * running[-1])]
        places[row] = running.searchsorted(u * kept_mass)
    if k:
        return ids[rows, places]
    return (logits == values[rows, places, None]).argmax(1) if p < 1 else places


@jax.jit
def jax_sort(key: Array, logits: Array, temperature: float, k: Array, p: float) -> Array:
    """The one that allows a k for each row. Sorting values alone is the faster form."""
    ranked = -lax.sort(-logits, 1, is_stable=False)
    in_top_k = (jnp.arange(logits.shape[1]) < k[:, None]) | (k[:, None] == 0)
    chosen = _from_ranked(key, jnp.where(in_top_k, ranked / temperature, -jnp.inf), ranked, p)
    return jnp.argmax(logits == chosen[:, None], 1)


@functools.partial(jax.jit, static_argnums=3)
def jax_top_k(key: Array, logits: Array, temperature: float, k: int, p: float) -> Array:
    values, ids = lax.top_k(logits, k)
    return _from_ranked(key, values / temperature, ids, p)


@jax.jit
def jax_categorical(key: Array, logits: Array, temperature: float) -> Array:
    return jax.random.categorical(key, logits / temperature)


jax_argmax = jax.jit(functools.partial(jnp.argmax, axis=1))
one_read = jax.jit(functools.partial(jnp.max, axis=1))


def transformers_sample(seed: int, logits, temperature: float, k: int, p: float):
    import torch
    import transformers

    if temperature == 0:
        return logits.argmax(1)
    if temperature != 1:
        logits = transformers.TemperatureLogitsWarper(temperature)(None, logits)
    if k:
        logits = transformers.TopKLogitsWarper(k)(None, logits)
    if p < 1:
        logits = transformers.TopPLogitsWarper(p)(None, logits)
    generator = torch.Generator(logits.device).manual_seed(seed)
    return torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def _from_ranked(key: Array, values: Array, labels: Array, p: float) -> Array:
    sums = jnp.cumsum(jnp.exp(values - values[:, :1]), 1)
    kept_mass = jnp.min(sums, 1, where=sums >= p * sums[:, -1:], initial=jnp.inf)
    places = jnp.sum(sums < (jax.random.uniform(key, kept_mass.shape) * kept_mass)[:, None], 1)
    return jnp.take_along_axis(labels, places[:, None], 1)[:, 0]
