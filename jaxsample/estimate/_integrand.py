"""A user's function, with its outputs laid out as one vector."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxsample._core.arguments import working_dtype
from jaxsample._core.report.names import Label, named_leaves
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.dependence import may_vary
from jaxsample._core.tracing.functions import TracedFunction, trace_function


class Integrand(Struct):
    function: TracedFunction

    @property
    def size(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.function.output))

    @property
    def dtype(self) -> np.dtype:
        leaves = jax.tree.leaves(self.function.output)
        real = [leaf.dtype for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
        return working_dtype(jnp.result_type(*real or [float]))

    @property
    def is_discrete(self) -> np.ndarray:
        """For each output, whether it is an indicator or a count."""
        leaves = jax.tree.leaves(self.function.output)
        return np.concatenate([np.full(leaf.size, leaf.dtype.kind in "biu") for leaf in leaves])

    def may_vary(self, *samplers: TracedFunction) -> Array:
        """For each output, false if it is certainly the same at every draw."""
        masks = jax.tree.leaves(may_vary(*samplers, self.function))
        return jnp.concatenate([mask.ravel() for mask in masks])

    def __call__(self, points: PyTree, axis: int = 0) -> Float[Array, "output n"]:
        """The values at points that lie along `axis`."""
        values = jax.tree.leaves(jax.vmap(self.function, axis, -1)(points))
        return jnp.concatenate([v.reshape(-1, v.shape[-1]).astype(self.dtype) for v in values])

    def unflatten(self, values: Float[Array, "*batch output"]) -> PyTree:
        shapes, structure = jax.tree.flatten(self.function.output)
        parts = jnp.split(values, np.cumsum([leaf.size for leaf in shapes])[:-1], -1)
        pairs = zip(parts, shapes, strict=True)
        return jax.tree.unflatten(
            structure, [p.reshape(values.shape[:-1] + s.shape) for p, s in pairs]
        )

    def label(self, index: Array) -> Label:
        named = named_leaves({"f": self.function.output})
        return Label(index, tuple((name, leaf.shape) for name, leaf in named.items()))


def as_integrand(f: Callable[[Any], PyTree], point: PyTree) -> Integrand:
    integrand = Integrand(trace_function("f", f, point))
    leaves = jax.tree.leaves(integrand.function.output)
    if not integrand.size or any(jnp.issubdtype(v.dtype, jnp.complexfloating) for v in leaves):
        raise TypeError("f must return real numbers; return a complex one as its two parts.")
    return integrand
