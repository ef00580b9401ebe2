"""Small multilayer perceptrons, and an epoch of Optax steps."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxsample as js

Layers = list[tuple[jax.Array, jax.Array]]


def new_layers(key: jax.Array, *sizes: int) -> Layers:
    shapes = list(itertools.pairwise(sizes))
    return [
        (js.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def forward(layers: Layers, x: jax.Array) -> jax.Array:
    for weights, bias in layers[:-1]:
        x = jax.nn.silu(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def descend(
    key: jax.Array,
    loss: Callable[[Any, jax.Array, jax.Array], jax.Array],
    optimiser: optax.GradientTransformation,
    state: tuple[Any, optax.OptState],
    batches: jax.Array,
) -> tuple[tuple[Any, optax.OptState], jax.Array]:
    """A step down `loss(parameters, key, batch)` for each batch; and the mean loss."""

    def step(state: tuple, row: tuple[jax.Array, jax.Array]) -> tuple[tuple, jax.Array]:
        parameters, moments = state
        value, slopes = jax.value_and_grad(loss)(parameters, *row)
        updates, moments = optimiser.update(slopes, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    state, values = jax.lax.scan(step, state, (js.random.split(key, len(batches)), batches))
    return state, values.mean()
