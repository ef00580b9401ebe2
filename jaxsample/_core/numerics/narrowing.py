"""Data that 32 bits cannot hold. JAX narrows NumPy's 64-bit arrays without a word."""

import numbers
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
        elif leaf.dtype.kind == "f" and _loses_spread(
            leaf, rounding_errors(leaf), np.finfo(float).tiny
        ):
            size = np.nanmax(abs(leaf))
            raise NeedsFloat64(
                f"{name} holds values near {size:.3g}, too close together for float32, which "
                f"moves in steps of {np.spacing(np.float32(size)):g} there."
            )


def may_have_lost_digits(narrowed: Any) -> bool:
    """From a 32-bit array alone: whether `require_fit` might refuse its original."""
    size = _size_if_narrow(narrowed)
    if size > _LARGEST_EXACT_INTEGER:
        # Integers that have wrapped lie anywhere in the range.
        return True
    is_large = size > _MOST_ERROR * _LARGEST_EXACT_INTEGER and narrowed.dtype.kind == "f"
    return is_large and _loses_spread(
        np.asarray(narrowed), abs(np.spacing(np.asarray(narrowed))), 0
    )


def may_be_wrapped(number: Any) -> bool:
    is_array = isinstance(number, np.ndarray) and not number.ndim and number.dtype.kind in "fiu"
    is_real = is_array or isinstance(number, numbers.Real)
    return is_real and _LARGEST_EXACT_INTEGER < abs(float(number)) <= 2**31


def has_wrapped(number: float, narrowed: list[float]) -> bool:
    """Whether it is an integer past 32 bits, and what it wraps to is among the `narrowed`."""
    if not 2**31 <= abs(number) < 2**63 or number % 1:
        return False
    return bool(np.isclose((number + 2**31) % 2**32 - 2**31, narrowed, rtol=1e-6, atol=0).any())


def _size_if_narrow(array: Any) -> float:
    """The largest finite number in a 32-bit NumPy array; 0 for anything else."""
    if not isinstance(array, np.ndarray) or array.dtype.itemsize != 4 or not array.size:
        return 0
    size = max(float(np.fmax.reduce(array, None)), -float(np.fmin.reduce(array, None)))
    return size if size < np.inf else 0


def is_stale_copy(array: Any) -> bool:
    """With float64 on: whether JAX gave its 32-bit copy of large 64-bit data, in place of them.

    It does while any program holds that copy, such as one of the user's own `jit`. JAX refers
    weakly to each array that it was given, and so not to a copy of its own making.
    """
    is_copy = getattr(array, "base", None) is not None and not weakref.getweakrefcount(array.base)
    return is_copy and may_have_lost_digits(array)


def _loses_spread(values: np.ndarray, errors: np.ndarray, least_spread: float) -> bool:
    """Along any axis, so that one column of a table counts. A few values may be close by chance."""
    shortest = min(_FEWEST_VALUES, max(values.shape, default=0))
    for axis in (axis for axis, size in enumerate(values.shape) if size >= shortest):
        with np.errstate(invalid="ignore"):
            spreads = np.fmax.reduce(values, axis) - np.fmin.reduce(values, axis)
        allowed = np.maximum(_MOST_ERROR, _MOST_SHARE * spreads)
        if np.any((np.fmax.reduce(errors, axis) > allowed) & (spreads >= least_spread)):
            return True
    return False


def rounding_errors(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return abs(values - values.astype(np.float32))
