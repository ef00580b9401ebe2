"""Evenly spaced rows of a series of any length, in fixed memory."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample._core.struct import Struct, static
from jaxsample._core.trees import write_row


class Thinned(Struct):
    """Holds every `stride`th row, and the stride doubles whenever the slots are full.

    Row n goes to slot n % size. As the size is odd, new rows land just on those that the doubled
    stride no longer needs. So nothing moves, and what is held depends only on the count. One
    more slot keeps the first row.
    """

    rows: PyTree
    size: int = static()

    @classmethod
    def empty(cls, example: PyTree, fewest: int) -> Self:
        """With room for `fewest` rows to be held at all times, once there are that many."""
        size = 2 * fewest + 1
        return cls(jax.tree.map(lambda x: jnp.zeros((size + 1, *x.shape), x.dtype), example), size)

    def record(self, count: Array, values: PyTree) -> Self:
        """`values` are row `count`, from 1."""
        stride = 1 << (32 - lax.clz((count - 1) // self.size))

        def write(turn: Array, rows: PyTree) -> PyTree:
            slot = jnp.where(turn == 0, count % self.size, self.size)
            return jax.tree.map(lambda old, new: write_row(old, slot, new), rows, values)

        # A loop, usually of no turns: unlike a cond, it never copies the rows.
        num_turns = (count % stride == 0).astype(np.int32) + (count == 1)
        return self.replace(rows=lax.fori_loop(np.int32(0), num_turns, write, self.rows))

    def stride(self, count: int) -> int:
        return 1 << ((count - 1) // self.size).bit_length()

    def slots(self, count: int, with_first: bool = False) -> np.ndarray:
        """Where the rows that are held lie after `count`, in order."""
        stride = self.stride(count)
        slots = np.arange(stride, count + 1, stride) % self.size
        return np.array([self.size] * (with_first and stride > 1) + slots.tolist(), np.int32)
