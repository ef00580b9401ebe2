"""Pytrees of device arrays as named NumPy arrays, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import is_key


def by_path(title: str, tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {title + jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def without_keys(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def restored(title: str, like: PyTree, arrays: Mapping[str, np.ndarray]) -> PyTree:
    """The arrays that `by_path` named, on the devices where the leaves of `like` are."""

    def restore(name: str, leaf: Array) -> Array:
        plain, saved = without_keys(leaf), arrays.get(name)
        if saved is None or (saved.shape, saved.dtype) != (plain.shape, plain.dtype):
            raise ValueError(f"The checkpoint has no {name} of the shape that this kernel needs.")
        placed: Array
        if isinstance(plain, jax.Array) and plain.committed:
            placed = jax.make_array_from_callback(
                saved.shape, plain.sharding, lambda at: saved[at or ()]
            )
        else:
            placed = jax.device_put(saved)
        if is_key(leaf):
            return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(leaf))
        return placed

    leaves = [restore(name, leaf) for name, leaf in by_path(title, like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
