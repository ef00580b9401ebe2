"""Checks on arguments that many public functions share."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree


def is_concrete(tree: PyTree) -> bool:
    """Whether the values can be read now, rather than being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_keys(key: Any) -> Array:
    """Typed PRNG keys of any shape, from typed or legacy keys."""
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise TypeError(
            f"key must be a JAX PRNG key, such as jax.random.key(0); got {type(key).__name__}."
        )
    return key


def as_key(key: Any) -> Array:
    """One typed PRNG key, from a typed or a legacy key."""
    key = as_keys(key)
    if key.shape:
        raise ValueError(
            f"key must be a single key; got keys of shape {key.shape}. Map over them with jax.vmap."
        )
    return key


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """A size, which has to be known before tracing."""
    if isinstance(value, bool) or not is_concrete(value) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a Python integer (static under jit); got {value!r}.")
    count = operator.index(value)
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {count}.")
    return count


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(as_count("Each size in shape", size, minimum=0) for size in sizes)


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype to compute in: half precision is raised to float32, and others stay."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    is_half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_half else dtype


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """A user's pytree of numbers, as strongly typed arrays in their working dtype."""

    def convert(leaf: Any) -> Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise TypeError(f"{name} must hold numbers or arrays; found {type(leaf).__name__}.")
        dtype = working_dtype(jnp.result_type(leaf))
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"{name} must be real; split complex numbers into their two parts.")
        return jnp.asarray(leaf if isinstance(leaf, jax.Array) else np.array(leaf, dtype), dtype)

    return jax.tree.map(convert, tree)
