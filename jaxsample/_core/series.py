"""Users' data with one row for each time step."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxsample._core.arguments import as_arrays, is_concrete, working_dtype
from jaxsample._core.numerics.float64 import can_turn_to_float64
from jaxsample._core.numerics.narrowing import NeedsFloat64

# Rounding matters once it passes this, both in size and as a share of a typical step.
_MOST_ROUNDING = 0.01


def as_data(name: str, tree: PyTree) -> PyTree:
    """Dictionaries and tuples of arrays. A list of numbers or a data frame is one array."""
    return as_arrays(name, _arrays_of(name, tree))


def as_series(name: str, tree: PyTree, num_steps: int | None = None) -> tuple[PyTree, int]:
    """`as_data` for leaves whose first axis is time; and how many steps there are."""
    tree = _arrays_of(name, tree)
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
            _require_steps_survive(name, leaf, working_dtype(leaf.dtype))
    series = as_arrays(name, tree)
    lengths = {leaf.shape[0] if leaf.ndim else 0 for leaf in jax.tree.leaves(series)}
    if num_steps is not None and lengths - {num_steps}:
        raise ValueError(
            f"{name} must have one row for each of the {num_steps} steps; got shapes "
            f"{jax.tree.map(np.shape, series)}."
        )
    if num_steps is None and (len(lengths) != 1 or 0 in lengths):
        raise ValueError(
            f"{name} must hold arrays with the same number of steps, one or more, along their "
            f"first axis; got shapes {jax.tree.map(np.shape, series)}."
        )
    return series, lengths.pop() if num_steps is None else num_steps


def require_exact_as_floats(**named: PyTree) -> None:
    """Ask for float64, if it can be had, for integers that a model would round to floats."""
    if not can_turn_to_float64():
        return
    for name, tree in named.items():
        for leaf in jax.tree.leaves(_arrays_of(name, tree)):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu":
                _require_steps_survive(name, leaf.astype(float), np.dtype(np.float32))


def _arrays_of(name: str, tree: PyTree) -> PyTree:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ma.MaskedArray):
            return np.ma.filled(leaf.astype(float), np.nan)
        if isinstance(leaf, jax.Array) or not (
            isinstance(leaf, list) or hasattr(leaf, "__array__")
        ):
            return leaf
        array = np.asarray(leaf) if is_concrete(leaf) else jax.numpy.asarray(leaf)
        if array.dtype.kind in "OSUMm":
            raise TypeError(
                f"{name} must hold numbers, with NaN for a gap; got dtype {array.dtype}."
            )
        return array

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, list))


def _require_steps_survive(name: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Unix time stamps and UTM coordinates stop changing when they are rounded to float32."""
    if dtype.itemsize >= values.dtype.itemsize or not values.ndim or len(values) < 2:
        return
    columns = values.reshape(len(values), -1)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.fmax.reduce(abs(columns - columns.astype(dtype)), initial=0)
        for place in np.flatnonzero(errors > _MOST_ROUNDING):
            steps = abs(np.diff(columns[:, place]))
            if (steps > 0).any() and errors[place] > _MOST_ROUNDING * np.median(steps[steps > 0]):
                raise NeedsFloat64(
                    f"{name} holds values near {np.nanmax(abs(columns[:, place])):.3g}, which "
                    f"float32 rounds by {errors[place]:.3g}, against steps of about "
                    f"{np.median(steps[steps > 0]):.3g}."
                )
