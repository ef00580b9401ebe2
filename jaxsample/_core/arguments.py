"""Checks on arguments that many public functions share."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.narrowing import NeedsFloat64

Shape = tuple[int, ...]


def is_concrete(tree: PyTree) -> bool:
    """Whether the values can be read now, rather than being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_key(value: Any) -> bool:
    """Whether an array, or its shape and dtype, is of typed PRNG keys."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_keys(key: Any) -> Array:
    """Typed PRNG keys of any shape, from typed or legacy keys."""
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not (isinstance(key, jax.Array) and is_key(key)):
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


def as_count(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """A size, which has to be known before tracing."""
    if isinstance(value, bool) or not is_concrete(value) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a Python integer (static under jit); got {value!r}.")
    count = operator.index(value)
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {count}.")
    if maximum is not None and count > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}; got {count:,}.")
    return count


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False (static under jit); got {value!r}.")
    return bool(value)


def as_choice(name: str, value: Any, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def require(condition: Any, message: str, **details: Any) -> None:
    """Raise `ValueError` unless `condition` holds everywhere, or is traced and cannot be read."""
    if is_concrete(condition) and not np.all(np.asarray(condition)):
        raise ValueError(message.format(**details))


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(as_count("Each size in shape", size, minimum=0) for size in sizes)


def shape_for(name: str, shape: int | Sequence[int] | None, *shapes: Shape) -> Shape:
    """The shape of draws whose parameters have `shapes`; by default, what they broadcast to."""
    try:
        own = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{name}, of shapes {shapes}, cannot be broadcast together.") from None
    if shape is None:
        return own
    shape = as_shape(shape)
    pairs = zip(own[::-1], shape[::-1], strict=False)
    if len(own) > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"{name}, of shape {own}, cannot be broadcast to shape {shape}.")
    return shape


def as_wide_dtype(dtype: Any) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.floating) or np.dtype(dtype).itemsize < 4:
        raise TypeError(f"dtype must be float32 or float64; got {np.dtype(dtype)}.")
    return working_dtype(dtype)


def as_real(name: str, value: Any) -> Any:
    """Numbers, as one array of floats in their working dtype.

    Those on the host stay there as a NumPy array, so that they can be checked even under `jit`.
    """
    if not isinstance(value, jax.Array):
        value = np.asarray(value) if is_concrete(value) else jnp.asarray(value)
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    if not is_float and value.dtype.kind not in "biu":
        raise TypeError(f"{name} must hold real numbers; got {value.dtype}.")
    return value.astype(working_dtype(value.dtype if is_float else float))


def is_finite(value: Any) -> Any:
    """For NumPy or JAX arrays, each in its own kind."""
    return abs(value) < np.inf


def is_positive(value: Any) -> Any:
    return (value > 0) & (value < np.inf)


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype to compute in: half precision is raised to float32, and others stay."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    is_half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_half else dtype


def as_setting(name: str, value: Any, *, positive: bool = False, most: float = np.inf) -> Any:
    """One finite number from 0 to `most`. A traced one cannot be checked."""
    number = as_real(name, value)
    least = "above 0" if positive else "0 or more"
    require(
        not number.ndim and (number > 0 if positive else number >= 0) & (number <= most),
        f"{name} must be one number, {least}{f' and at most {most:g}' * (most < np.inf)}; "
        "got {value}.",
        value=value,
    )
    require(is_finite(number), f"{name} must be finite.")
    return number


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """A user's pytree of numbers, as strongly typed arrays in their working dtype."""

    def convert(leaf: Any) -> Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise TypeError(f"{name} must hold numbers or arrays; found {type(leaf).__name__}.")
        if is_key(leaf):
            raise TypeError(f"{name} must hold numbers. Pass keys through jax.random.key_data.")
        dtype = working_dtype(jnp.result_type(leaf))
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"{name} must be real; split complex numbers into their two parts.")
        if dtype.kind in "iu" and not isinstance(leaf, jax.Array):
            limits = np.iinfo(dtype)
            if not np.all((limits.min <= leaf) & (leaf <= limits.max)):
                raise NeedsFloat64(f"{name} holds integers too large for {dtype}.")
        return jnp.asarray(leaf if isinstance(leaf, jax.Array) else np.array(leaf, dtype), dtype)

    return jax.tree.map(convert, tree)
