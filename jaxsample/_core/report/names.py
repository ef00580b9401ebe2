"""Names of leaves and of their elements, for tables and messages."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.struct import Struct, static

Leaves = tuple[tuple[str, tuple[int, ...]], ...]


class Label(Struct):
    """A traced index of a quantity, which a message formats as the quantity's name."""

    index: Array
    leaves: Leaves = static()

    def __format__(self, spec: str) -> str:
        return format(names_of(self.leaves)[int(self.index)], spec)


class Name(Struct):
    """Text for a message, which passes through `jit`."""

    text: str = static()

    def __format__(self, spec: str) -> str:
        return self.text


def leaves_of(draws: PyTree) -> Leaves:
    """Each leaf's name, and the shape of one of its draws."""
    return tuple((name, leaf.shape[2:]) for name, leaf in named_leaves(draws).items())


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """Leaves by their path, such as `layer.weights`. Those with no name of their own are `x`."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        parts = [jax.tree_util.keystr((step,), simple=True) for step in path]
        if not path or isinstance(path[0], jax.tree_util.SequenceKey):
            parts.insert(0, "x")
        named[".".join(parts)] = leaf
    return named


def map_named(function: Callable[[Any], Any], names: Collection[str], tree: PyTree) -> PyTree:
    """`function` on the leaves that have those names, and the others as they are."""
    if not names:
        return tree
    leaves = (
        function(leaf) if name in names else leaf for name, leaf in named_leaves(tree).items()
    )
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def names_of(leaves: Leaves) -> list[str]:
    return [
        f"{name}[{','.join(map(str, index))}]" if index else name
        for name, shape in leaves
        for index in np.ndindex(shape)
    ]
