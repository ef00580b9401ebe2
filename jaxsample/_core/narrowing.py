"""Data that 32 bits cannot hold. JAX narrows NumPy's 64-bit arrays without a word."""

import weakref
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

USE_FLOAT64 = "or turn on float64 with jax.config.update('jax_enable_x64', True)."

# Rounding matters once it passes both this size and this share of the values' spread.
_MOST_ERROR, _MOST_SHARE = 1e-3, 0.01
_FEWEST_VALUES = 4
_LARGEST_EXACT_INTEGER = 2**24


class NeedsFloat64(ValueError):  # noqa: N818
    """Outside `jit`, samplers catch it, and start again in float64."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause} Subtract an offset, such as the first time stamp, {USE_FLOAT64}"


def require_fit(name: str, data: PyTree) -> None:
    """Refuse NumPy arrays that would wrap or lose their spread in 32 bits."""
    for leaf in jax.tree.leaves(data):
        if not isinstance(leaf, np.ndarray) or leaf.dtype.itemsize < 8 or not leaf.size:
            continue
        if leaf.dtype.kind in "iu":
            limits = np.iinfo(f"{leaf.dtype.kind}4")
            if leaf.min() < limits.min or leaf.max() > limits.max:
                raise NeedsFloat64(f"{name} holds integers too large for {limits.dtype}.")
        elif leaf.dtype.kind == "f" and leaf.ndim and _loses_spread(leaf):
            size = np.nanmax(abs(leaf))
            raise NeedsFloat64(
                f"{name} holds values near {size:.3g}, too close together for float32, which "
                f"moves in steps of {np.spacing(np.float32(size)):g} there."
            )


def may_have_lost_digits(narrowed: Any) -> bool:
    """From a 32-bit array alone: whether `require_fit` might refuse its original."""
    if not isinstance(narrowed, np.ndarray) or narrowed.dtype.itemsize != 4 or not narrowed.size:
        return False
    size = max(float(np.fmax.reduce(narrowed, None)), -float(np.fmin.reduce(narrowed, None)))
    if narrowed.dtype.kind == "f":
        return _MOST_ERROR * _LARGEST_EXACT_INTEGER < size < np.inf
    # Integers that have wrapped lie anywhere in the range.
    return size > _LARGEST_EXACT_INTEGER


def is_stale_copy(array: Any) -> bool:
    """With float64 on: whether JAX gave its 32-bit copy of large 64-bit data, in place of them.

    It does while any program holds that copy, such as one of the user's own `jit`. JAX refers
    weakly to each array that it was given, and so not to a copy of its own making.
    """
    is_copy = getattr(array, "base", None) is not None and not weakref.getweakrefcount(array.base)
    return is_copy and may_have_lost_digits(array)


def _loses_spread(values: np.ndarray) -> bool:
    """Along any axis, so that one column of a table counts. A few values may be close by chance."""
    shortest = min(_FEWEST_VALUES, max(values.shape))
    with np.errstate(invalid="ignore", over="ignore"):
        errors = abs(values - values.astype(np.float32))
        for axis in (axis for axis, size in enumerate(values.shape) if size >= shortest):
            spreads = np.fmax.reduce(values, axis) - np.fmin.reduce(values, axis)
            allowed = np.maximum(_MOST_ERROR, _MOST_SHARE * spreads)
            if np.any((np.fmax.reduce(errors, axis) > allowed) & (spreads > 0)):
                return True
    return False
