"""A pytree of draws, seen as a list of named scalar quantities."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, Shaped

from jaxsample._core.arguments import as_arrays, is_concrete
from jaxsample._core.batches import map_batches
from jaxsample._core.numerics.namespace import is_on_host, namespace_of
from jaxsample._core.platform import on_cpu
from jaxsample._core.xla.tuned_jit import tuned_jit

Chains = Float[Array, "chain draw"]

# Draws analysed at a time, which bounds the memory that a diagnostic needs.
_BATCH_ELEMENTS = 2**18
# NumPy is about as fast as a CPU's compiled code, but for a millisecond a quantity, which counts
# for less in long ones. An accelerator repays its compilation only on many draws.
_MOST_ON_NUMPY, _MOST_LONG_ON_NUMPY, _LONG_DRAWS = 128, 512, 2**14
_WORTH_AN_ACCELERATOR = 2**23


def as_draws(draws: PyTree, minimum: int = 4) -> PyTree:
    """Check that every leaf is chain x draw x ..., with the same chains and draws."""
    draws = as_arrays("draws", draws)
    shapes = [leaf.shape for leaf in jax.tree.leaves(draws)]
    if len({shape[:2] for shape in shapes}) != 1 or len(shapes[0]) < 2 or not shapes[0][0]:
        raise ValueError(
            "draws must be shaped chain x draw x ..., with the same chains and draws in every "
            f"leaf; got shapes {shapes}. For a single chain, pass draws[None]."
        )
    if shapes[0][1] < minimum:
        raise ValueError(f"draws must hold {minimum} or more per chain; got {shapes[0][1]}.")
    return draws


def stack(draws: PyTree) -> Float[Array, "quantity chain draw"]:
    """All quantities in one real array, in the order of `names_of`."""
    leaves = jax.tree.leaves(draws)
    dtype = jnp.result_type(np.float32, *leaves)
    flat = [leaf.reshape(*leaf.shape[:2], math.prod(leaf.shape[2:])) for leaf in leaves]
    xp = np if is_on_host(leaves) else jnp
    return xp.concatenate([xp.moveaxis(leaf, 2, 0).astype(dtype) for leaf in flat])


def map_stacked(function: Callable[..., PyTree], *stacked: Array) -> PyTree:
    """Apply a function of one quantity to all, in batches of equal size."""
    most = max(_BATCH_ELEMENTS // max(math.prod(stacked[0].shape[1:]), 1), 1)
    return map_batches(jax.vmap(function), stacked, most)


def tabulate(function: Callable[..., PyTree], draws: PyTree, *arrays: Any, **sizes: Any) -> PyTree:
    """`function(chains, *arrays, **sizes)` for each quantity, stacked in the order of `names_of`.

    For few quantities it runs on NumPy, which ends sooner than compiling would.
    """
    leaves = jax.tree.leaves(draws)
    if not _suits_numpy(leaves):
        return _compiled_table(function, tuple(sizes.items()), draws, arrays)
    dtype = jnp.result_type(np.float32, *leaves)
    columns = (x[:, :, *at] for x in jax.device_get(leaves) for at in np.ndindex(x.shape[2:]))
    with np.errstate(all="ignore"):
        rows = [function(np.ascontiguousarray(x, dtype), *arrays, **sizes) for x in columns]

    def stacked(*values: Any) -> np.ndarray:
        return np.array(values, dtype if np.asarray(values[0]).dtype.kind == "f" else None)

    return jax.tree.map(stacked, *rows)


def for_each_quantity(function: Callable[..., Array], draws: PyTree, *arrays: Any) -> PyTree:
    """`function(chains, *arrays)` for each quantity, with the leaves' own axes last."""
    is_few = _suits_numpy(jax.tree.leaves(draws))
    return (_leaf_by_leaf if is_few else _compiled_leaf_by_leaf)(function, draws, arrays)


def _leaf_by_leaf(function: Callable[..., Array], draws: PyTree, arrays: tuple[Any, ...]) -> PyTree:
    def apply(leaf: Array) -> Array:
        rows = tabulate(function, leaf, *arrays)
        outputs = namespace_of(rows).moveaxis(rows, 0, -1)
        return jax.device_put(outputs.reshape(rows.shape[1:] + leaf.shape[2:]))

    return jax.tree.map(apply, draws)


_compiled_leaf_by_leaf = tuned_jit(static_argnums=0)(_leaf_by_leaf)


def _suits_numpy(leaves: list[Array]) -> bool:
    if not is_concrete(leaves) or not all(getattr(x, "is_fully_addressable", True) for x in leaves):
        return False
    size, count = math.prod(leaves[0].shape[:2]), sum(math.prod(x.shape[2:]) for x in leaves)
    most = _MOST_LONG_ON_NUMPY if size >= _LONG_DRAWS else _MOST_ON_NUMPY
    return size > 1 and 0 < count <= most and (on_cpu() or count * size < _WORTH_AN_ACCELERATOR)


@tuned_jit(static_argnums=(0, 1))
def _compiled_table(
    function: Callable[..., PyTree], sizes: tuple[Any, ...], draws: PyTree, arrays: tuple[Any, ...]
) -> PyTree:
    return map_stacked(lambda chains: function(chains, *arrays, **dict(sizes)), stack(draws))


def split_chains(chains: Shaped[Array, "chain draw"]) -> Shaped[Array, "half_chain half_draw"]:
    """Each chain's two halves as separate chains; an odd draw in the middle is left out."""
    half = chains.shape[1] // 2
    return namespace_of(chains).concatenate([chains[:, :half], chains[:, chains.shape[1] - half :]])


def is_constant(chains: Chains) -> Array:
    """False if any draw is NaN."""
    return (chains == chains[0, 0]).all()


def standardise(chains: Chains) -> tuple[Chains, Array, Array]:
    """Deviations from the mean in units of the largest, with that mean and unit.

    Shifting by a draw before any sum keeps a narrow quantity far from zero exact in float32.
    """
    xp = namespace_of(chains)
    shifted = chains - chains[0, 0]
    offset = shifted.mean()
    unit = xp.abs(shifted - offset).max()
    return (shifted - offset) / xp.where(unit > 0, unit, 1), chains[0, 0] + offset, unit
