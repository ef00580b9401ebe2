"""One body for NumPy's arrays and for JAX's. On NumPy's there is nothing to compile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jaxsample._core.platform import is_eager

_ON_HOST = np.ndarray | np.generic
_NUMBERS = _ON_HOST | int | float


def namespace_of(array: Any, *others: Any) -> Any:
    """`numpy` for its arrays and scalars, unless one of the others is JAX's; else `jax.numpy`."""
    is_on_host = isinstance(array, _ON_HOST) and all(isinstance(x, _NUMBERS) for x in others)
    return np if is_on_host else jnp


def is_on_host(tree: PyTree) -> bool:
    """Whether it is NumPy's, and no transformation is under way that would take it for JAX's."""
    leaves = jax.tree.leaves(tree)
    return is_eager() and bool(leaves) and namespace_of(*leaves) is np


def on_host(tree: PyTree) -> PyTree:
    """Arrays as NumPy's, but for keys. The shapes that `precompile` gives become zeros."""

    def fetch(leaf: Any) -> Any:
        if not isinstance(getattr(leaf, "dtype", None), np.dtype):
            return leaf
        is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
        return np.zeros(leaf.shape, leaf.dtype) if is_shape else np.asarray(leaf)

    return jax.tree.map(fetch, tree)


def on_device(tree: PyTree, *inputs: Any) -> PyTree:
    """NumPy's arrays as JAX's, with nothing compiled. If an input is pinned, they go there too."""
    pinned = (x.sharding for x in inputs if is_eager() and getattr(x, "committed", False))
    where = next((each for each in pinned if len(each.device_set) == 1), None)
    return jax.tree.map(lambda x: jax.device_put(x, where) if isinstance(x, _ON_HOST) else x, tree)


def cond[R](condition: Any, if_true: Callable[[], R], if_false: Callable[[], R]) -> R:
    if isinstance(condition, _ON_HOST):
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def while_loop[R](goes_on: Callable[[R], Any], turn: Callable[[R], R], start: R) -> R:
    if not is_on_host(start):
        return lax.while_loop(goes_on, turn, start)
    while goes_on(start):
        start = turn(start)
    return start


def repeat[R](num_turns: int, turn: Callable[[Any, R], R], start: R) -> R:
    """`turn(index, value)`, over and over."""
    if not is_on_host(start):
        return lax.fori_loop(0, num_turns, turn, start)
    return functools.reduce(lambda value, index: turn(index, value), range(num_turns), start)


def set_at(array: Any, places: Any, values: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array.at[places].set(values)
    array = array.copy()
    array[places] = values
    return array


def map_rows(function: Callable[..., PyTree], *arrays: Any) -> PyTree:
    """`jax.vmap(function)(*arrays)`, for a few rows."""
    if namespace_of(*arrays) is jnp:
        return jax.vmap(function)(*arrays)
    return jax.tree.map(lambda *rows: np.array(rows), *map(function, *arrays))
