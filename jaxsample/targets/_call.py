"""A NumPyro model with its arguments, which may be NumPy arrays, pandas objects or dicts."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.numerics.float64 import widened
from jaxsample._core.ordered import OrderedItems, map_in_order
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.fingerprint import Opaque, as_hashable

Site = dict[str, Any]
# What the model is handed, each form being tried only if the one before fails: its arguments as
# they are; pandas objects that can meet JAX's arrays; those of integers as arrays that can index
# them; and NumPy's arrays as JAX's.
Form = Literal["given", "pandas", "indices", "jax"]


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
        leaves, structure = jax.tree.flatten(OrderedItems.wrap((model, args, kwargs)))
        leaves = [x.copy() if isinstance(x, np.ndarray) or is_pandas(x) else x for x in leaves]
        arrays = [leaf if _is_numeric(leaf) else None for leaf in leaves]
        others = tuple(None if _is_numeric(leaf) else as_hashable(leaf) for leaf in leaves)
        return cls(arrays, others, structure)

    @property
    def has_pandas(self) -> bool:
        return any(map(is_pandas, self._leaves()))

    def __call__(self) -> Any:
        from numpyro import handlers

        model, args, kwargs = OrderedItems.unwrap(self.structure.unflatten(self._leaves()))
        args, kwargs = map_in_order(self._converted, widened((args, kwargs)))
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
        if self.form != "given" and is_pandas(leaf):
            from jaxsample.targets._pandas import for_jax

            leaf = for_jax(leaf, has_indices=self.form != "pandas")
        return jnp.asarray(leaf) if self.form == "jax" and _is_numeric_numpy(leaf) else leaf


def is_pandas(value: Any) -> bool:
    return hasattr(type(value), "__pandas_priority__") and hasattr(value, "to_numpy")


def _is_numeric_numpy(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or _is_numeric_numpy(leaf)
