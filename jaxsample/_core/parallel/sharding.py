"""Running on arrays that the caller has spread over devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

Axes = tuple[str, ...]


def no_abstract_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def is_on_mesh(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not jax.typeof(leaf).sharding.mesh.empty


def first_columns(matrix: Array, count: int) -> Array:
    """Over devices, a gather takes one exchange, where a slice would take several."""
    is_spread = is_on_mesh(matrix) and count < matrix.shape[1]
    return matrix[:, np.arange(count)] if is_spread else matrix[:, :count]


def varying(tree: PyTree, *others: PyTree) -> PyTree:
    """Inside `shard_map`, mark each leaf as differing between devices wherever any leaf does.

    Both branches of a `cond`, and a loop's start and turns, have to agree on that.
    """

    def axes_of(leaf: Array) -> frozenset:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves((tree, others))))
    if not axes:
        return tree
    return jax.tree.map(
        lambda leaf: jax.lax.pcast(leaf, tuple(axes - axes_of(leaf)), to="varying"), tree
    )


def row_axes(rows: Any) -> Axes:
    """The mesh axes over which the first axis is split.

    Under `jit`, `Auto` axes do not say, so all of them count if the rows divide evenly.
    """
    if not isinstance(rows, jax.Array) or rows.ndim < 2:
        return ()
    is_traced = isinstance(rows, jax.core.Tracer)
    sharding = jax.typeof(rows).sharding if is_traced else rows.sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.manual_axes:
        return ()
    mesh, (first, *_) = sharding.mesh, (*sharding.spec, None)
    if is_traced and not mesh.empty and not mesh.explicit_axes:
        first = None if len(rows) % mesh.size else mesh.axis_names
    return (first,) if isinstance(first, str) else tuple(first or ())


def over_rows(
    function: Callable[..., PyTree], axes: Axes, arguments: tuple[PyTree, ...], is_split: PyTree
) -> PyTree:
    """`function(*arguments)` on each device's own rows of the leaves that `is_split` marks."""
    if not axes:
        return function(*arguments)
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
    rows = PartitionSpec(axes)
    return jax.shard_map(
        function,
        mesh=next(mesh for mesh in meshes if not mesh.empty),
        in_specs=jax.tree.map(lambda flag: rows if flag else PartitionSpec(), is_split),
        out_specs=rows,
        check_vma=False,
    )(*arguments)


def sharded_like_rows(
    function: Callable[..., PyTree], arguments: tuple[PyTree, ...], rows: Array, num_axes: int
) -> PyTree:
    """`function(*arguments)`, whose outputs are sharded like the first axes of `rows`.

    On a mesh with explicit axes, the compiler is left to shard the steps in between.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    spec = PartitionSpec(*jax.typeof(rows).sharding.spec[:num_axes])
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=spec)(
            *arguments
        )
