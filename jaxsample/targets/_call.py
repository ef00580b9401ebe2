"""A NumPyro model with its arguments, which may be NumPy arrays, pandas objects or dicts."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxsample._core.fingerprint import Opaque, as_hashable
from jaxsample._core.float64 import widened
from jaxsample._core.struct import Struct, static
from jaxsample._core.trees import map_in_order

Site = dict[str, Any]
# What the model is handed: its arguments as they are, or with pandas objects as NumPy arrays, or
# with all data as JAX arrays. The earlier forms leave the model more of their own methods.
Form = Literal["given", "numpy", "jax"]


class Call(Struct):
    """Call it to run the model. The arrays among its arguments are leaves; the rest is static."""

    arrays: list[Any]
    others: tuple[Hashable, ...] = static()
    structure: Any = static()
    form: Form = static(default="given")
    observes_jax_arrays: bool = static(default=False)

    @classmethod
    def of(cls, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        """With copies of the data, which their owner may change."""
        leaves, structure = jax.tree.flatten(_Items.wrap((model, args, kwargs)))
        leaves = [x.copy() if isinstance(x, np.ndarray) or is_pandas(x) else x for x in leaves]
        arrays = [leaf if _is_numeric(leaf) else None for leaf in leaves]
        others = tuple(None if _is_numeric(leaf) else as_hashable(leaf) for leaf in leaves)
        return cls(arrays, others, structure)

    @property
    def has_pandas(self) -> bool:
        return any(map(is_pandas, self._leaves()))

    def __call__(self) -> Any:
        from numpyro import handlers

        model, args, kwargs = _Items.unwrap(self.structure.unflatten(self._leaves()))
        args, kwargs = widened(map_in_order(self._converted, (args, kwargs)))
        return handlers.substitute(model, substitute_fn=self._observed)(*args, **kwargs)

    def _observed(self, site: Site) -> Any:
        """NumPyro checks NumPy observations once, in NumPy, which fails if their bounds move."""
        if site["type"] != "sample":
            return None
        value = site["value"].to_numpy() if is_pandas(site["value"]) else site["value"]
        if not _is_numeric_numpy(value):
            return None
        return jnp.asarray(value) if self.observes_jax_arrays else value

    def _leaves(self) -> list[Any]:
        others = (other.value if isinstance(other, Opaque) else other for other in self.others)
        return [b if a is None else a for a, b in zip(self.arrays, others, strict=True)]

    def _converted(self, leaf: Any) -> Any:
        # JAX remembers an array's 32-bit copy by the array's identity, even once float64 is on.
        leaf = leaf.view() if isinstance(leaf, np.ndarray) else leaf
        return leaf if self.form == "given" else _as_array(leaf, self.form)


class _Items(Struct):
    """A dict that keeps its order, where JAX would sort its keys."""

    values: list[Any]
    keys: tuple[Hashable, ...] = static()

    @classmethod
    def wrap(cls, tree: PyTree) -> PyTree:
        def wrap(node: Any) -> Any:
            return cls(cls.wrap(list(node.values())), tuple(node)) if type(node) is dict else node

        return jax.tree.map(wrap, tree, is_leaf=lambda node: type(node) is dict)

    @classmethod
    def unwrap(cls, tree: PyTree) -> PyTree:
        def unwrap(node: Any) -> Any:
            if not isinstance(node, cls):
                return node
            return dict(zip(node.keys, cls.unwrap(node.values), strict=True))

        return jax.tree.map(unwrap, tree, is_leaf=lambda node: isinstance(node, cls))


class _Labelled(np.ndarray):
    """A pandas object as an array, which JAX can compute with. Columns and methods still work."""

    source: Any = None
    form: Form = "numpy"

    def __getitem__(self, key: Any) -> Any:
        names = key if isinstance(key, list) else [key]
        if self.source is not None and names and all(isinstance(name, str) for name in names):
            return _as_array(self.source[key], self.form)
        return np.asarray(self)[key]

    def __getattr__(self, name: str) -> Any:
        if self.source is None or name.startswith("_"):
            raise AttributeError(name)
        return _as_array(getattr(self.source, name), self.form)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


def is_pandas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "to_numpy")


def _as_array(value: Any, form: Form) -> Any:
    if is_pandas(value):
        array = value.to_numpy().view(_Labelled)
        array.source, array.form = value, form
        if array.ndim > 1:
            return array
        value = array
    return jnp.asarray(np.asarray(value)) if form == "jax" and _is_numeric_numpy(value) else value


def _is_numeric_numpy(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or _is_numeric_numpy(leaf)
