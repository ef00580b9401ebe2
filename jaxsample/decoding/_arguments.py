"""Checks on logits, keys, and values that are given row by row.

Values on the host are checked here and raise. Values on the device are never waited for: the
compiled program tests them with the same `Rule`, and fails their row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.arguments import Shape, as_keys, is_concrete

# Counts of tokens are held in float32.
MOST_TOKENS = 2**24


class Rule(NamedTuple):
    """A setting's range, as a test for NumPy or JAX arrays and in words."""

    holds: Callable[[Any], Any]
    wording: str
    is_integer: bool = False


def as_array(name: str, value: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and not is_concrete(value):
        return jnp.asarray(value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array, with rows of one length.") from error


def as_logits(name: str, logits: Any) -> Any:
    logits = as_array(name, logits)
    require_logits(name, logits)
    return logits


def require_logits(name: str, logits: Any) -> None:
    if not jnp.issubdtype(logits.dtype, jnp.floating) or logits.dtype.itemsize < 2:
        raise TypeError(
            f"{name} must be floating-point scores of 16 bits or more, one for each token; got "
            f"{logits.dtype}. If they are scores, convert them with .astype('float32')."
        )
    if not logits.ndim or not 1 <= logits.shape[-1] <= MOST_TOKENS:
        raise ValueError(
            f"{name} must have shape (..., V), with V from 1 to {MOST_TOKENS:,} tokens; got "
            f"{logits.shape}."
        )


def as_row_keys(key: Any, batch: Shape) -> Array:
    key = as_keys(key)
    if key.shape not in ((), batch):
        raise ValueError(
            f"key must be one key, or one for each row, of shape {batch}; got shape {key.shape}."
        )
    return key


def as_row_setting(name: str, value: Any, rule: Rule, batch: Shape, dtype: np.dtype) -> Any:
    """One value or one per row. Host values all come out alike, and so share one program."""
    if type(value) is int or (type(value) is float and not rule.is_integer):
        # Plain numbers skip NumPy's checks, which would add a tenth to a call on one row.
        given: Any = value
    else:
        given = _as_numbers(name, value, rule.is_integer)
        require_rows(name, given.shape, batch, may_repeat=not isinstance(value, Sequence))
        if isinstance(given, jax.Array):
            return given
        given = given.astype(float)
    # What would overflow the working dtype is as bad as an infinity.
    holds = rule.holds(given) & (abs(given) <= float(np.finfo(dtype).max))
    if holds is not True and not np.all(holds):
        bad = np.asarray(value)[np.logical_not(holds)].flat[0]
        raise ValueError(f"{name} must be {rule.wording}; got {bad}.")
    if rule.is_integer:
        return np.full(batch, np.minimum(given, float(MOST_TOKENS)), np.int32)
    return np.full(batch, given, dtype)


def _as_numbers(name: str, value: Any, is_integer: bool) -> Any:
    array = as_array(name, value)
    if array.dtype.kind in "iu" or (not is_integer and jnp.issubdtype(array.dtype, jnp.floating)):
        return array
    kind = "an integer" if is_integer else "a number"
    found = f"an array of {array.dtype}" if array.ndim else repr(value)
    raise TypeError(f"{name} must be {kind}, or one for each row; got {found}.")


def as_token_ids(name: str, ids: Any, width: int) -> Any:
    """Ids along the last axis, in which a negative one is padding."""
    if isinstance(ids, list | tuple) and ids and not np.isscalar(ids[0]):
        ids = _padded(name, ids)
    ids = as_array(name, ids)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer token ids; got {ids.dtype}.")
    if not ids.ndim:
        raise ValueError(f"{name} must have its token ids along a last axis; got one number.")
    if isinstance(ids, jax.Array):
        return ids
    if ids.size and ids.max() >= width:
        raise ValueError(
            f"{name} holds the id {ids.max()}, but the logits end at {width - 1}. Pad with -1."
        )
    return np.maximum(ids.astype(np.int64), -1).astype(np.int32)


def _padded(name: str, rows: Sequence[Any]) -> Any:
    """Rows of unequal length, filled up with -1."""
    arrays = [as_array(name, row) for row in rows]
    if {row.ndim for row in arrays} != {1}:
        return rows
    if not all(row.dtype.kind in "iu" for row in arrays if row.size):
        raise TypeError(f"{name} must hold integer token ids.")
    library, length = np if is_concrete(arrays) else jnp, max(map(len, arrays))
    return library.stack(
        [
            library.append(library.asarray(row, int), np.full(length - len(row), -1))
            for row in arrays
        ]
    )


def require_rows(name: str, shape: Shape, batch: Shape, may_repeat: bool = False) -> None:
    """Fewer axes than the batch has are refused: they would line up with the wrong ones.

    So is a single row, unless it `may_repeat`, as that of an array of numbers does. In a list, or
    of token ids, it more likely means that rows are missing or that a sequence was meant.
    """
    if shape in ((), batch):
        return
    if not may_repeat and math.prod(shape) == 1 and math.prod(batch) > 1:
        raise ValueError(
            f"{name} is a list for each row, but has 1 row, and there are {math.prod(batch):,}. "
            "Give one for each, or to use the same in all rows, leave out the outer list."
        )
    if len(shape) != len(batch) or any(n not in (1, m) for n, m in zip(shape, batch, strict=True)):
        raise ValueError(
            f"{name} must be given once for all rows, or for each of the {batch} rows; it is "
            f"given for {shape}."
        )


def to_rows(values: Any, batch: Shape, trailing: Shape = ()) -> Array:
    """Broadcast to the batch, and flatten the batch to one axis."""
    return jnp.broadcast_to(values, batch + trailing).reshape(math.prod(batch), *trailing)


def from_rows(tree: PyTree, batch: Shape) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), tree)


def to_int32(values: Any) -> Array:
    """Narrow ids or counts, so that one that is too large stays too large."""
    values = jnp.asarray(values)
    if values.dtype.itemsize >= 4 and values.dtype != np.int32:
        values = jnp.clip(values, -1 if values.dtype.kind == "i" else 0, MOST_TOKENS)
    return values.astype(np.int32)


def split_into_rows(key: Array, batch: Shape) -> Array:
    """One key for each row of the flattened batch."""
    return key.reshape(-1) if key.shape == batch else random.split(key, math.prod(batch))
