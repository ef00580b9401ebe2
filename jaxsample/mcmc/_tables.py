"""Summaries of draws, which may be on the host and larger than the device."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.namespace import namespace_of, on_host
from jaxsample._core.parallel.sharding import is_on_mesh
from jaxsample._core.platform import largest_intermediate, on_cpu
from jaxsample._core.report.names import leaves_of, named_leaves, names_of
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.diagnostics import Summary, summary
from jaxsample.diagnostics._shared import stack
from jaxsample.targets._shared import wrapped


def summary_of(
    draws: PyTree, superchains: np.ndarray | None, num_groups: int, most: int | None = None
) -> Summary:
    """Of all quantities, or of the first `most`."""
    names, leaves = tuple(names_of(leaves_of(draws))[:most]), jax.tree.leaves(draws)
    if most is not None and on_cpu() and not any(map(is_on_mesh, leaves)):
        # A view, from which a few quantities are picked with nothing compiled.
        leaves = on_host(leaves)
    if not all(isinstance(leaf, np.ndarray) for leaf in leaves):
        is_whole = len(names) == sum(math.prod(leaf.shape[2:]) for leaf in leaves)
        chosen = draws if is_whole else _first_quantities(draws, len(names))
        return summary(chosen, superchains, num_groups).replace(names=names)

    places = [(leaf, at) for leaf in leaves for at in np.ndindex(leaf.shape[2:])][:most]
    dtype, size = jax.numpy.result_type(np.float32, *leaves), math.prod(leaves[0].shape[:2])
    num_batches = math.ceil(len(places) / max(largest_intermediate() // size, 1))
    # The last batch starts again at the first quantity, so that one program serves all.
    batches = np.resize(np.arange(len(places)), (num_batches, -(-len(places) // num_batches)))
    tables = [
        summary(
            np.stack([places[i][0][:, :, *places[i][1]] for i in batch], -1, dtype=dtype),
            superchains,
            num_groups,
        )
        for batch in batches
    ]
    joined = jax.tree.map(lambda *columns: np.concatenate(columns)[: len(names)], *tables)
    return joined.replace(names=names)


def unwrapped(draws: PyTree, angles: tuple[str, ...], like: PyTree = None) -> PyTree:
    """With the named angles within half a turn of their mean direction, or of that in `like`."""

    def unwrap(name: str, leaf: Any, model: Any) -> Any:
        if name not in angles:
            return leaf
        xp = namespace_of(model)
        sine, cosine = (part(model).mean((0, 1), keepdims=True) for part in (xp.sin, xp.cos))
        return wrapped(leaf, xp.arctan2(sine, cosine))

    if not angles:
        return draws
    models = jax.tree.leaves(draws if like is None else like)
    leaves = map(unwrap, named_leaves(draws), jax.tree.leaves(draws), models)
    return jax.tree.unflatten(jax.tree.structure(draws), leaves)


@tuned_jit(static_argnums=1)
def _first_quantities(draws: PyTree, count: int) -> Array:
    """Compiled, so that the other quantities are never copied."""
    return stack(draws)[:count].transpose(1, 2, 0)
