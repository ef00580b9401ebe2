"""An estimator whose blocks are shared out between devices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample._core.parallel.devices import Devices
from jaxsample._core.struct import Struct


class Spread(Struct):
    """In each turn, each device adds one block to a state of its own, on the leaves' last axis."""

    estimator: Any
    devices: Devices

    @property
    def num_blocks(self) -> int:
        return -(-self.estimator.num_blocks // self._num_working)

    @property
    def may_stop_early(self) -> bool:
        return self.estimator.may_stop_early

    def start(self) -> PyTree:
        return self.devices.once_per_device(lambda estimator: estimator.start(), self.estimator)

    def add(self, states: PyTree, block: Array) -> PyTree:
        def add_own(shared: tuple[Any, Array], state: PyTree) -> PyTree:
            (estimator, turn), index = shared, self.devices.index()
            own, state = turn * self._num_working + index, jax.tree.map(lambda x: x[..., 0], state)
            has_block = (index < self._num_working) & (own < estimator.num_blocks)
            return lax.cond(has_block, lambda: estimator.add(state, own), lambda: state)

        return self.devices.once_per_device(add_own, (self.estimator, jnp.asarray(block)), states)

    def is_done(self, states: PyTree) -> Array:
        return self.estimator.is_done(self._combined(states))

    def finish(self, states: PyTree) -> Any:
        return self.devices.replicate(self.estimator.finish(self._combined(states)))

    @property
    def _num_working(self) -> int:
        """Some designs may stop only after a power of two of blocks."""
        count = self.devices.count
        return 1 << count.bit_length() - 1 if self.may_stop_early else count

    def _combined(self, states: PyTree) -> PyTree:
        return self.devices.replicate(states.combined())
