"""Small operations on pytrees and their leaves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.numerics.namespace import namespace_of


def tree_where[Tree](condition: ArrayLike, first: Tree, second: Tree) -> Tree:
    """`jnp.where` on each pair of leaves."""
    return jax.tree.map(
        lambda a, b: namespace_of(a, b, condition).where(condition, a, b), first, second
    )


def shapes_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def one_of(batch: PyTree) -> PyTree:
    """The shapes of one chain or particle, from leaves that end in their axis."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), batch)


def one_step(series: PyTree) -> PyTree:
    """The shapes of a single row."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), series)


def shapes_as_text(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)


def count_rows(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree)[0])


def cast_like(tree: PyTree, example: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), tree, example)


def num_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def dimension_of(position: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(position))


def any_of(masks: PyTree) -> Array:
    flags = [leaf.any() for leaf in jax.tree.leaves(masks)]
    return namespace_of(*flags).stack(flags).any()


def all_finite(tree: PyTree) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def read_row[Tree](rows: Tree, index: Array) -> Tree:
    """Each leaf's `[index]` inside a compiled loop, with no code for negative indices."""

    def read(leaf: Array) -> Array:
        if namespace_of(leaf, index) is np:
            return leaf[index]
        return lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(read, rows)


def take(values: Array, places: Any) -> Array:
    """`values[places]` for places known to be in range, with no code to check them."""
    return values.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def write_row(rows: Array, index: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(rows, row, index, 0, allow_negative_indices=False)
