"""Positions as one matrix, dimension x chain."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Shaped

from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.struct import Struct, static

Matrix = Float[Array, "dimension chain"]


class Layout(NamedTuple):
    """How a position's leaves lie along the rows."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]

    @classmethod
    def of(cls, positions: PyTree) -> "Layout":
        leaves, structure = jax.tree.flatten(positions)
        return cls(structure, tuple((leaf.shape[:-1], leaf.dtype) for leaf in leaves))

    def unflatten(self, matrix: Shaped[Array, "dimension chain"]) -> PyTree:
        leaves, start = [], 0
        for shape, dtype in self.leaves:
            stop = start + math.prod(shape)
            leaves.append(matrix[start:stop].reshape(*shape, matrix.shape[-1]).astype(dtype))
            start = stop
        return self.structure.unflatten(leaves)


class FlatState(Struct):
    flat: Matrix
    log_density: Float[Array, " chain"]
    layout: Layout = static()

    @property
    def position(self) -> PyTree:
        return self.layout.unflatten(self.flat)


def flatten(positions: PyTree) -> Shaped[Array, "dimension chain"]:
    leaves = jax.tree.leaves(positions)
    return namespace_of(*leaves).concatenate([leaf.reshape(-1, leaf.shape[-1]) for leaf in leaves])


def require_real(kernel: str, position: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(position):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(
                f"{kernel} moves real values, but init{jax.tree_util.keystr(path)} is "
                f"{leaf.dtype}. Write 0.0 for 0, or sample integers with "
                "js.mcmc.Enumeration or js.mcmc.MetropolisHastings, alone or in js.mcmc.Gibbs."
            )
