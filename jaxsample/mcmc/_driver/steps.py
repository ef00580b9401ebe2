"""Loops over a kernel's steps. Step t gets the noise of `fold_in(key, t)`, drawn in blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.batches import is_light
from jaxsample._core.platform import noise_block_size, on_cpu
from jaxsample._core.trees import dimension_of, read_row, tree_where, write_row
from jaxsample._core.xla.fusion import materialize
from jaxsample.mcmc._driver.transition import Transition

# With a block of one, XLA fuses the generator into the step, which is slower.
_FEWEST_BLOCK_STEPS, _MOST_BLOCK_STEPS = 2, 16

# From a step's number, its noise and the carry, to the next carry and the step's record.
type Move[Carry] = Callable[[Array, PyTree, Carry], tuple[Carry, PyTree]]


class Steps(NamedTuple):
    """Steps `start` to `stop` of a transition. Only the shapes of `state` are read."""

    key: Array
    transition: Transition
    state: Any
    start: Array
    stop: Array

    def run[Carry](self, take_step: Callable[[Array, PyTree, Carry], Carry], carry: Carry) -> Carry:
        """`take_step(step, noise, carry)` for each."""
        size = self._block_size

        def run_block(index: Array, carry: Carry) -> Carry:
            first = self.start + index * size
            noise = self._noise(first + np.arange(size, dtype=np.int32))

            def run_step(i: Array, carry: Carry) -> Carry:
                return take_step(first + i, read_row(noise, i), carry)

            return lax.fori_loop(0, jnp.minimum(size, self.stop - first), run_step, carry)

        num_blocks = lax.div(self.stop - self.start + size - 1, np.int32(size))
        return lax.fori_loop(0, num_blocks, run_block, carry)

    def keep[Carry, Store](
        self,
        move: Move[Carry],
        carry: Carry,
        write: Callable[[Store, Array, PyTree], Store],
        store: Store,
        offset: Array,
        thin: Array,
    ) -> tuple[Carry, Store]:
        """`write(store, slot, record)` for one step in `thin`. Slot 0 begins at step `offset`."""

        def take_step(step: Array, noise: PyTree, both: tuple[Carry, Store]) -> tuple[Carry, Store]:
            carry, record = move(step, noise, both[0])
            slot, is_kept = lax.div(step - offset, thin), lax.rem(step - offset + 1, thin) == 0
            return carry, lax.cond(is_kept, lambda: write(both[1], slot, record), lambda: both[1])

        return self.run(take_step, (carry, store))

    def keep_rows[Carry](
        self, move: Move[Carry], carry: Carry, rows: PyTree, offset: Array, thin: Array
    ) -> tuple[Carry, PyTree]:
        """`keep` into arrays with a row for each slot, for which an accelerator need not wait."""
        if on_cpu():
            return self.keep(move, carry, _write_rows, rows, offset, thin)
        # Jitted, so that it is traced once for all its uses here.
        move = jax.jit(move)
        noise = jax.eval_shape(self.transition.noise, self.key, self.state)
        if is_light(jax.make_jaxpr(move)(self.start, noise, carry).jaxpr):
            return self._keep_unrolled(move, carry, rows, offset, thin)

        def take_step(step: Array, noise: PyTree, both: tuple[Carry, PyTree]) -> Any:
            carry, record = move(step, noise, both[0])
            # Each step writes to its slot, and the last one stays.
            return carry, _write_rows(both[1], lax.div(step - offset, thin), record)

        return self.run(take_step, (carry, rows))

    def _keep_unrolled[Carry](
        self, move: Move[Carry], carry: Carry, rows: PyTree, offset: Array, thin: Array
    ) -> tuple[Carry, PyTree]:
        """Whole blocks with no loop inside. Steps that are not due are taken and thrown away.

        A step's place in its block is fixed, so it rounds alike however a run is cut into chunks.
        """
        size = np.int32(self._block_size)

        def take_step(carry: Carry, row: tuple[Array, Array, PyTree]) -> tuple[Carry, PyTree]:
            moved, record = move(*row[1:], carry)
            # Kept apart, the steps share their compiled kernels.
            return materialize((tree_where(row[0], moved, carry), record))

        def run_block(index: Array, both: tuple[Carry, PyTree]) -> tuple[Carry, PyTree]:
            steps = index * size + np.arange(size, dtype=np.int32)
            is_due = (steps >= self.start) & (steps < self.stop)
            carry, records = lax.scan(
                take_step, both[0], (is_due, steps, self._noise(steps)), unroll=True
            )
            is_kept = is_due & ((steps - offset + 1) % thin == 0)

            def write(rows: Array, records: Array) -> Array:
                slots = jnp.where(is_kept, (steps - offset) // thin, len(rows) + np.arange(size))
                return rows.at[slots].set(records, mode="drop", unique_indices=True)

            return carry, jax.tree.map(write, both[1], records)

        blocks = lax.div(self.start, size), lax.div(self.stop + size - 1, size)
        return lax.fori_loop(*blocks, run_block, (carry, rows))

    @property
    def _block_size(self) -> int:
        size = dimension_of(self.state.position)
        fitting = noise_block_size() // (size // self.transition.devices.count)
        return min(max(fitting, _FEWEST_BLOCK_STEPS), _MOST_BLOCK_STEPS)

    def _noise(self, steps: Array) -> PyTree:
        noise = self.transition.noise
        return jax.vmap(lambda t: noise(random.fold_in(self.key, t), self.state))(steps)


def _write_rows(rows: PyTree, slot: Array, record: PyTree) -> PyTree:
    return jax.tree.map(lambda rows, row: write_row(rows, slot, row), rows, record)
