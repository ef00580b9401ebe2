"""Many draws from a user's distribution, at the speed of our own noise.

A user's `sample(key)` calls `jax.random`, whose generator is slow on a CPU. So it gets keys of a
generator that has the same bits, with the rounds written out.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl
from jaxtyping import Array, PyTree

from jaxsample._core.distributions import Distribution, as_distribution, example_key
from jaxsample._core.tracing.functions import TracedFunction, as_pytree_function, trace_function
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.switch import MAY_REWRITE
from jaxsample.random._bits import fused_bits
from jaxsample.random._threefry import FUSED_TAG, IMPLEMENTATION, encrypt, words


def as_fast_distribution(name: str, value: Any) -> Distribution:
    """`as_distribution`, for use with `draw_batch`."""
    return as_distribution(name, value, trace_sampler)


def trace_sampler(name: str, sample: Callable[..., PyTree], *examples: PyTree) -> TracedFunction:
    """Trace `sample(key, *examples)` for default keys, which it sees as fast ones if it can."""

    def with_fast_key(sample: Callable[..., PyTree], key: Array, *rest: PyTree) -> PyTree:
        return sample(jax.random.wrap_key_data(jax.random.key_data(key), impl=_fused()), *rest)

    fast = jax.tree_util.Partial(with_fast_key, as_pytree_function(name, sample))
    if MAY_REWRITE:
        # `jax.random.poisson` insists on JAX's own generator. Any other error comes up again.
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):
            return trace_function(name, fast, example_key(), *examples)
    return trace_function(name, sample, example_key(), *examples)


def draw_batch(
    sample: Callable[..., PyTree], key: Array, size: int, *batches: PyTree, axis: int = 0
) -> PyTree:
    """`size` independent draws along `axis`, each `sample(key, *its part of each batch)`."""
    return materialize(
        jax.vmap(sample, (0, *[axis] * len(batches)), axis)(neighbouring_keys(key, size), *batches)
    )


def neighbouring_keys(key: Array, size: int) -> Array:
    """A cipher's neighbouring keys are as unrelated as any, and cost nothing to make."""
    high, low = materialize(encrypt(key, jnp.zeros((), np.uint32)))
    data = jnp.stack(jnp.broadcast_arrays(high, low + lax.iota(np.uint32, size)), -1)
    return jax.random.wrap_key_data(data, impl=IMPLEMENTATION)


@functools.cache
def _fused() -> Any:
    def as_key(data: Array) -> Array:
        return jax.random.wrap_key_data(data, impl=IMPLEMENTATION)

    def random_bits(data: Array, width: int, shape: tuple[int, ...]) -> Array:
        bits = fused_bits(as_key(data), tuple(shape), np.dtype(f"uint{width}"))
        # Stored, as the user's code may slice them, and XLA would redo the rounds for each slice.
        return materialize(bits.astype(f"uint{width}"))

    return define_prng_impl(
        key_shape=(2,),
        seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl=IMPLEMENTATION)),
        split=lambda data, shape: jnp.stack(materialize(words(as_key(data), tuple(shape))), -1),
        random_bits=random_bits,
        fold_in=lambda data, index: jnp.stack(
            materialize(encrypt(as_key(data), jnp.uint32(index)))
        ),
        name="jaxsample_threefry",
        tag=FUSED_TAG,
    )
