"""pandas objects that also compute with JAX's arrays. In all else they are pandas' own."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("lt", "le", "gt", "ge"),
)


class _Series(pd.Series):
    @property
    def _constructor(self) -> type:
        return _Series

    @property
    def _constructor_expanddim(self) -> type:
        return _Frame


class _Frame(pd.DataFrame):
    @property
    def _constructor(self) -> type:
        return _Frame

    @property
    def _constructor_sliced(self) -> type:
        return _Series


class _Indices(np.ndarray):
    """A series of integers as an array, as nothing else can index one of JAX's."""

    labels: Any = None

    def __array_finalize__(self, parent: Any) -> None:
        if np.shape(parent) == self.shape:
            self.labels = getattr(parent, "labels", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context, False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self.labels is None:
            raise AttributeError(name)
        return getattr(self._series(), name)

    def __getitem__(self, key: Any) -> Any:
        is_label = self.labels is not None and np.isscalar(key)
        return self._series()[key] if is_label else np.asarray(self)[key]

    def __iter__(self) -> Any:
        return iter(np.asarray(self))

    # pandas divides by n - 1.
    std = functools.partialmethod(np.ndarray.std, ddof=1)
    var = functools.partialmethod(np.ndarray.var, ddof=1)

    def _series(self) -> _Series:
        return _Series(np.asarray(self), self.labels)


class _FrameOfIndices(_Frame):
    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return for_jax(part, has_indices=True)


def for_jax(table: Any, has_indices: bool) -> Any:
    """With `has_indices`, each series of integers, a frame's too, can index an array."""
    if table.ndim == 2:
        return (_FrameOfIndices if has_indices else _Frame)(table)
    if not (has_indices and (array := table.to_numpy()).dtype.kind in "iu"):
        return _Series(table)
    indices = array.view(_Indices)
    indices.labels = getattr(table, "index", None)
    return indices


def _deferring(name: str, own: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, jax.Array):
            return own(self, other)
        operands = (other, self.__jax_array__()) if is_reflected else (self.__jax_array__(), other)
        return getattr(operator, name)(*operands)

    return method


def _teach(kind: Any) -> None:
    kind.__jax_array__ = lambda self: jnp.asarray(self.to_numpy())
    # Passed to `jit` or `scan`, as inside most of jax.numpy, it becomes an array.
    jax.tree_util.register_pytree_node(kind, lambda x: ([x.to_numpy()], None), lambda _, x: x[0])
    for name in _OPERATORS:
        for method, is_reflected in ((f"__{name}__", False), (f"__r{name}__", True)):
            if hasattr(kind, method):
                setattr(kind, method, _deferring(name, getattr(kind, method), is_reflected))


_teach(_Series)
_teach(_Frame)
_teach(_FrameOfIndices)
