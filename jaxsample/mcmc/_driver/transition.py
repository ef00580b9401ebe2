"""A kernel with its target, on the devices that share the chains.

Each device moves its own chains as if they were all, with noise of its own, so a step exchanges
nothing. What pools the chains, such as `adapt`, is left for the compiler to spread.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.distributions import example_key
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import on_cpu
from jaxsample._core.report.problems import Problem
from jaxsample._core.struct import Struct, static
from jaxsample._core.trees import dimension_of
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._kernel import Info, Kernel, LogDensity
from jaxsample.mcmc._kernels.hmc import HMC

_FEWEST_CPU_CHAINS = 8


class Transition(Struct):
    """All that the driver knows of the algorithm and the model. The kernel has been prepared.

    Attributes:
        may_restart: whether chains may be moved out of regions that seem to have no mass.
    """

    kernel: Kernel
    target: LogDensity
    devices: Devices
    may_restart: bool = static(default=True)

    @property
    def can_refit_on_host(self) -> bool:
        """Whether `adapt` is just `HMC.learn` and then a refit, which NumPy can make."""
        return type(self.kernel) is HMC and self.devices.mesh is None

    def default_chains(self, dimension: int) -> int:
        own, count = self.kernel.default_chains(dimension), self.devices.count
        if count > 1 and on_cpu() and self.kernel.num_groups(dimension, own) == own:
            return count * max(math.ceil(own / count), _FEWEST_CPU_CHAINS)
        return count * own

    def num_groups(self, dimension: int, num_chains: int) -> int:
        share = self.devices.share_of("num_chains", num_chains)
        try:
            groups = self.kernel.num_groups(dimension, share)
        except ValueError as error:
            where = f"On each of the {self.devices.count} devices: " * (self.devices.count > 1)
            raise ValueError(f"{where}{error}") from None
        # Group i of all devices counts as one group, which errs on the safe side.
        return num_chains if groups == share else groups

    def init(self, positions: PyTree) -> Any:
        return self.devices.shard_map(
            lambda own, x: own.kernel.init(own.target, x), self, positions
        )

    def rescale(self, state: Any, base: LogDensity, factor: Array) -> Any:
        def rescale(shared: tuple[Any, ...], state: Any) -> Any:
            own, *rest = shared
            return own.kernel.rescale(own.target, state, *rest)

        return self.devices.shard_map(rescale, (self, base, factor), state)

    def noise(self, key: Array, state: Any) -> PyTree:
        if self.devices.mesh is None:
            return self.kernel.noise(key, state)

        def noise(shared: tuple[Kernel, Array], state: Any) -> PyTree:
            kernel, key = shared
            return kernel.noise(random.fold_in(key, self.devices.index()), state)

        return self.devices.once_per_device(noise, (self.kernel, key), state)

    # Jitted so that it is traced once for all its uses.
    @tuned_jit()
    def move(self, noise: Any, state: Any, tuning: Any) -> tuple[Any, Info]:
        if self.devices.mesh is None:
            return self.kernel.move(noise, self.target, state, tuning)
        leaves, structure = jax.tree.flatten(tuning)
        is_own = self._is_per_chain(state, tuning)

        def move(shared: tuple[Any, ...], noise: Any, state: Any, own: list) -> tuple[Any, Info]:
            kernel, target, common = shared
            parts = (b if a is None else a for a, b in zip(own, common, strict=True))
            noise = jax.tree.map(lambda leaf: leaf[..., 0], noise)
            return kernel.move(noise, target, state, jax.tree.unflatten(structure, parts))

        own = [leaf if flag else None for leaf, flag in zip(leaves, is_own, strict=True)]
        common = [None if flag else leaf for leaf, flag in zip(leaves, is_own, strict=True)]
        return self.devices.shard_map(move, (self.kernel, self.target, common), noise, state, own)

    def shapes_of_step(self, state: Any, tuning: Any) -> tuple[Any, Any]:
        """Of the state and the info that `move` gives."""

        def step(key: Array, state: Any, tuning: Any) -> Any:
            return self.move(self.noise(key, state), state, tuning)

        return jax.eval_shape(step, example_key(), state, tuning)

    def adapt(self, tuning: Any, state: Any, info: Any, progress: Array) -> Any:
        adapted = self.kernel.adapt(tuning, state, info, progress)
        return self.devices.split_where(state.log_density.size, adapted)

    def restart(self, state: Any, earlier: Array) -> Any:
        if not self.may_restart:
            return state
        devices = self.devices if self._has_own_ensembles(state) else Devices()
        return devices.shard_map(type(self.kernel).restart, self.kernel, state, earlier)

    def check(self, state: Any) -> tuple[Problem, ...]:
        if not self._has_own_ensembles(state):
            return self.kernel.check(state)
        found = self.devices.once_per_device(type(self.kernel).check, self.kernel, state)
        return tuple(
            jax.tree.map(lambda leaf, at=problem: leaf[..., at.occurred.argmax()], problem)
            for problem in self.devices.replicate(found)
        )

    def _has_own_ensembles(self, state: Any) -> bool:
        """Whether there are several devices, on each of which the chains depend on each other."""
        size = state.log_density.size
        dimension = dimension_of(state.position) // size
        return self.devices.count > 1 and self.num_groups(dimension, size) < size

    def _is_per_chain(self, state: Any, tuning: Any) -> list[bool]:
        """Which leaves of the tuning end in the chain axis, and not in one that is just as long."""
        size = state.log_density.size
        share = size // self.devices.count
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*x.shape[:-1], share), x.dtype), state)
        fewer = jax.tree.leaves(jax.eval_shape(lambda own: self.kernel.init_tuning(own), own))
        return [
            jnp.shape(leaf)[-1:] == (size,) and small.shape[-1:] == (share,)
            for leaf, small in zip(jax.tree.leaves(tuning), fewer, strict=True)
        ]
