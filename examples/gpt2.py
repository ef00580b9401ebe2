"""GPT-2 (Radford et al., 2019) as a `step` for `js.decoding.generate`.

Needs the `text` extra. `load` downloads a model from the Hugging Face hub, or reads a folder.
"""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from jax import Array
from safetensors.flax import load_file
from tokenizers import Tokenizer

import jaxsample as js

DEFAULT_MODEL = "distilbert/distilgpt2"
_FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Cache(NamedTuple):
    """One row's keys and values, each [head, place, feature], for every layer."""

    layers: list[tuple[Array, Array]]
    length: Array


class GPT2(js.Struct):
    weights: dict[str, Array]
    num_layers: int = js.static()
    num_heads: int = js.static()
    context: int = js.static()
    end_token: int = js.static()

    def empty_cache(self, num_rows: int, room: int) -> Cache:
        if room > self.context:
            raise ValueError(f"The model reads at most {self.context} tokens; {room} are needed.")
        features = self.weights["wte.weight"].shape[1] // self.num_heads
        zeros = jnp.zeros((num_rows, self.num_heads, room, features))
        return Cache([(zeros, zeros)] * self.num_layers, jnp.zeros(num_rows, jnp.int32))

    def step(self, cache: Cache, token: Array) -> tuple[Array, Cache]:
        """Read one token of one row, and score the next."""
        embeddings = self.weights["wte.weight"]
        x = embeddings[token] + self.weights["wpe.weight"][cache.length]
        layers = []
        for index, layer in enumerate(cache.layers):
            name = f"h.{index}"
            attended, layer = self._attend(name, self._norm(f"{name}.ln_1", x), layer, cache.length)
            x += attended
            hidden = self._dense(f"{name}.mlp.c_fc", self._norm(f"{name}.ln_2", x))
            x += self._dense(f"{name}.mlp.c_proj", jax.nn.gelu(hidden))
            layers.append(layer)
        logits = jnp.einsum("f,vf->v", self._norm("ln_f", x), embeddings)
        # Past the cache's end the logits would be wrong. A NaN makes `generate` stop the row.
        has_room = cache.length < layers[0][0].shape[1]
        return jnp.where(has_room, logits, jnp.nan), Cache(layers, cache.length + 1)

    def _attend(
        self, name: str, x: Array, layer: tuple[Array, Array], place: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        query, key, value = self._dense(f"{name}.attn.c_attn", x).reshape(3, self.num_heads, -1)
        keys, values = layer[0].at[:, place].set(key), layer[1].at[:, place].set(value)
        scores = jnp.einsum("hf,hpf->hp", query, keys) / query.shape[1] ** 0.5
        attention = jax.nn.softmax(scores, where=jnp.arange(keys.shape[1]) <= place)
        mixed = jnp.einsum("hp,hpf->hf", attention, values)
        return self._dense(f"{name}.attn.c_proj", mixed.ravel()), (keys, values)

    def _dense(self, name: str, x: Array) -> Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: Array) -> Array:
        x = (x - x.mean()) * jax.lax.rsqrt(x.var() + 1e-5)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def load(name: str = DEFAULT_MODEL) -> tuple[GPT2, Tokenizer]:
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=_FILES))
    config_file, weights_file, tokenizer_file = (folder / file for file in _FILES)
    config = json.loads(config_file.read_bytes())
    if config.get("model_type") != "gpt2":
        raise ValueError(
            f"{name} is a {config.get('model_type')} model; only gpt2 is written here."
        )
    weights = {
        key.removeprefix("transformer."): value.astype(jnp.float32)
        for key, value in load_file(weights_file).items()
    }
    sizes = (config[key] for key in ("n_layer", "n_head", "n_positions", "eos_token_id"))
    return GPT2(weights, *sizes), Tokenizer.from_file(str(tokenizer_file))


def read(model: GPT2, tokens: Array) -> Array:
    """The logits after each token of each row, [row, place, vocabulary]."""

    def step(cache: Cache, token: Array) -> tuple[Cache, Array]:
        return model.step(cache, token)[::-1]

    cache = model.empty_cache(*tokens.shape)
    return jax.vmap(lambda cache, row: jax.lax.scan(step, cache, row)[1])(cache, tokens)
