"""Named scalar quantities, chosen from a pytree and brought to the host."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.parallel.devices import is_readable
from jaxsample._core.report.names import named_leaves

Names = str | Sequence[str] | None


def on_host(name: str, value: Any) -> np.ndarray:
    """Real numbers, in float64."""
    require_readable(name, value)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold real numbers; got {value!r:.60}.")
    return array.astype(float, copy=False)


def require_finite(name: str, values: np.ndarray) -> None:
    if count := values.size - np.count_nonzero(np.isfinite(values)):
        raise ValueError(
            f"{count:,} of the {values.size:,} values of {name} are NaN or infinite, and a picture "
            "would hide them. If they come from a result, read its .problems."
        )


def leaves_by_name(tree: PyTree) -> dict[str, Any]:
    """Leaves, named as in the library's tables. A list of numbers is one leaf."""

    def is_list(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    def as_leaf(node: Any) -> Any:
        return node if isinstance(node, jax.Array) else np.asarray(node)

    require_readable("draws", tree)
    return named_leaves(jax.tree.map(as_leaf, tree, is_leaf=is_list))


def choose(
    leaves: dict[str, Any], names: Names, num_axes: int, most: int, advice: str
) -> dict[str, np.ndarray]:
    """The quantities that `names` picks, each with the leaves' first `num_axes` axes.

    Only those are copied from the device. `advice` ends the error for more than `most`.
    """
    shapes = {name: leaf.shape[num_axes:] for name, leaf in leaves.items()}
    wanted = [names] if isinstance(names, str) else list(shapes if names is None else names)
    picks = [_find(name, shapes) for name in wanted]
    count = sum(math.prod(shapes[leaf][len(index) :]) for leaf, index in picks)
    if not 0 < count <= most:
        listing = _listing({leaf: shapes[leaf] for leaf, _ in picks})
        limit = f"at most {most}" if most > 1 else "one"
        raise ValueError(
            f"That is {count:,} quantities ({listing}); there is room for {limit}. {advice}"
        )
    chosen = {}
    for leaf, start in picks:
        for rest in np.ndindex(shapes[leaf][len(start) :]):
            index = (*start, *rest)
            name = f"{leaf}[{','.join(map(str, index))}]" if index else leaf
            chosen[name] = on_host(name, leaves[leaf][(..., *index)] if index else leaves[leaf])
    return chosen


def is_whole(values: np.ndarray) -> bool:
    """Whether the draws are counts. Floats from 2**23 up are whole in float32 whatever they are."""
    return bool((values == np.rint(values)).all() and abs(values).max() < 2**23)


def _find(name: str, shapes: dict[str, tuple[int, ...]]) -> tuple[str, tuple[int, ...]]:
    """The leaf, and the leading part of an index into one draw of it."""
    if name in shapes:
        return name, ()
    if match := re.fullmatch(r"(.+)\[(\d+(?:, ?\d+)*)\]", str(name)):
        leaf, index = match[1], tuple(map(int, match[2].split(",")))
        shape = shapes.get(leaf, ())
        if len(index) <= len(shape) and all(map(int.__lt__, index, shape)):
            return leaf, index
    raise ValueError(f"There is no quantity {name!r}. The names are {_listing(shapes)}.")


def _listing(shapes: dict[str, tuple[int, ...]]) -> str:
    def describe(name: str, shape: tuple[int, ...]) -> str:
        first, last = ",".join("0" * len(shape)), ",".join(str(size - 1) for size in shape)
        return f"{name}[{first}] to {name}[{last}]" if shape else name

    parts = [describe(*item) for item in shapes.items()]
    return ", ".join(parts[:12]) + ", ..." * (len(parts) > 12)


def require_readable(name: str, tree: PyTree) -> None:
    if not is_concrete(tree):
        raise TypeError(f"{name} cannot be drawn under jit or vmap. Return them, and draw outside.")
    if not is_readable(tree):
        raise ValueError(
            f"{name} are on several processes. Gather them with "
            "jax.experimental.multihost_utils.process_allgather(..., tiled=True)."
        )
