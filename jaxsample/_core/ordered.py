"""Users' dicts in their own order, which matters to code that reads `.values()`."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
from jaxtyping import PyTree

from jaxsample._core.struct import Struct, static


class OrderedItems(Struct):
    """A dict that keeps its order, where JAX would sort its keys."""

    values: list[Any]
    keys: tuple[Hashable, ...] = static()

    @classmethod
    def wrap(cls, tree: PyTree) -> PyTree:
        def wrap(node: Any) -> Any:
            return cls(cls.wrap(list(node.values())), tuple(node)) if _is_dict(node) else node

        return jax.tree.map(wrap, tree, is_leaf=_is_dict)

    @classmethod
    def unwrap(cls, tree: PyTree) -> PyTree:
        def unwrap(node: Any) -> Any:
            if not isinstance(node, cls):
                return node
            return dict(zip(node.keys, cls.unwrap(node.values), strict=True))

        return jax.tree.map(unwrap, tree, is_leaf=lambda node: isinstance(node, cls))


def key_order(tree: PyTree) -> Any:
    """The order of its dicts as a static value, for `in_key_order`."""
    return jax.tree.structure(OrderedItems.wrap(tree))


def in_key_order(order: Any, tree: PyTree) -> PyTree:
    return in_order_of(OrderedItems.unwrap(order.unflatten([0] * order.num_leaves)), tree)


def in_order_of(example: PyTree, tree: PyTree) -> PyTree:
    """`tree` with its dicts in the order of `example`'s. JAX sorts their keys."""

    def reorder(like: Any, node: Any) -> Any:
        return {key: in_order_of(like[key], node[key]) for key in like} if _is_dict(like) else node

    # What holds no dict need not match.
    if not any(map(_is_dict, jax.tree.leaves(example, is_leaf=_is_dict))):
        return tree
    return jax.tree.map(reorder, example, tree, is_leaf=_is_dict)


def map_in_order(
    function: Callable[[Any], Any], tree: PyTree, is_leaf: Callable[[Any], bool] = lambda _: False
) -> PyTree:
    """`jax.tree.map` that leaves dicts in their own order."""

    def apply(node: Any) -> Any:
        if not _is_dict(node):
            return function(node)
        return {key: map_in_order(function, value, is_leaf) for key, value in node.items()}

    return jax.tree.map(apply, tree, is_leaf=lambda node: _is_dict(node) or is_leaf(node))


def _is_dict(node: Any) -> bool:
    return type(node) is dict
