"""Running on arrays that the caller has spread over devices."""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree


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
