"""Any kernel, with its chains split over devices.

Each device moves its own chains as if they were all, with noise of its own, so a step exchanges
nothing. What pools the chains, such as `adapt`, is left for the compiler to spread.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import on_cpu
from jaxsample._core.report.problems import Problem
from jaxsample._core.trees import dimension_of
from jaxsample.mcmc._kernel import Info, Kernel, LogDensity, Report

_FEWEST_CPU_CHAINS = 8


class Split(Kernel):
    """Wraps a kernel that has been prepared."""

    kernel: Kernel
    devices: Devices

    def default_chains(self, dimension: int) -> int:
        own, count = self.kernel.default_chains(dimension), self.devices.count
        if on_cpu() and self.kernel.num_groups(dimension, own) == own:
            return count * max(math.ceil(own / count), _FEWEST_CPU_CHAINS)
        return count * own

    def num_groups(self, dimension: int, num_chains: int) -> int:
        share = self.devices.share_of("num_chains", num_chains)
        try:
            groups = self.kernel.num_groups(dimension, share)
        except ValueError as error:
            raise ValueError(f"On each of the {self.devices.count} devices: {error}") from None
        # Group i of all devices counts as one group, which errs on the safe side.
        return num_chains if groups == share else groups

    def default_warmup(self, dimension: int, num_chains: int) -> int:
        return self.kernel.default_warmup(dimension, num_chains)

    def init(self, target: LogDensity, positions: PyTree) -> Any:
        return self._each("init", (target,), positions)

    def rescale(self, target: LogDensity, state: Any, base: LogDensity, factor: Array) -> Any:
        def rescale(shared: tuple[Any, ...], state: Any) -> Any:
            kernel, target, *rest = shared
            return kernel.rescale(target, state, *rest)

        return self.devices.shard_map(rescale, (self.kernel, target, base, factor), state)

    def init_tuning(self, state: Any) -> Any:
        return self.kernel.init_tuning(state)

    def noise(self, key: Array, state: Any) -> PyTree:
        def noise(shared: tuple[Kernel, Array], state: Any) -> PyTree:
            kernel, key = shared
            return kernel.noise(random.fold_in(key, self.devices.index()), state)

        return self.devices.once_per_device(noise, (self.kernel, key), state)

    def move(self, noise: Any, target: LogDensity, state: Any, tuning: Any) -> tuple[Any, Info]:
        leaves, structure = jax.tree.flatten(tuning)
        is_own = self._is_per_chain(state, tuning)

        def move(shared: tuple[Any, ...], noise: Any, state: Any, own: list) -> tuple[Any, Info]:
            kernel, target, common = shared
            parts = (b if a is None else a for a, b in zip(own, common, strict=True))
            noise = jax.tree.map(lambda leaf: leaf[..., 0], noise)
            return kernel.move(noise, target, state, jax.tree.unflatten(structure, parts))

        own = [leaf if flag else None for leaf, flag in zip(leaves, is_own, strict=True)]
        common = [None if flag else leaf for leaf, flag in zip(leaves, is_own, strict=True)]
        return self.devices.shard_map(move, (self.kernel, target, common), noise, state, own)

    def adapt(self, tuning: Any, state: Any, info: Any, progress: Array) -> Any:
        adapted = self.kernel.adapt(tuning, state, info, progress)
        return self.devices.split_where(state.log_density.size, adapted)

    def refresh(self, tuning: Any) -> Any:
        return self.kernel.refresh(tuning)

    def restart(self, state: Any, earlier: Array) -> Any:
        if self._has_ensembles(state):
            return self._each("restart", (), state, earlier)
        return self.kernel.restart(state, earlier)

    def tally(self, state: Any, info: Any) -> PyTree:
        return self.kernel.tally(state, info)

    def report(self, tuning: Any, totals: PyTree) -> Report:
        return self.devices.replicate(self.kernel.report(tuning, totals))

    def check(self, state: Any) -> tuple[Problem, ...]:
        if not self._has_ensembles(state):
            return self.kernel.check(state)
        found = self.devices.once_per_device(
            lambda kernel, own: kernel.check(own), self.kernel, state
        )
        return tuple(
            jax.tree.map(lambda leaf, at=problem: leaf[..., at.occurred.argmax()], problem)
            for problem in self.devices.replicate(found)
        )

    def _each(self, method: str, shared: tuple[Any, ...], *arguments: PyTree) -> Any:
        def call(shared: tuple[Any, ...], *parts: PyTree) -> Any:
            return getattr(shared[0], method)(*shared[1:], *parts)

        return self.devices.shard_map(call, (self.kernel, *shared), *arguments)

    def _has_ensembles(self, state: Any) -> bool:
        size = state.log_density.size
        return self.num_groups(dimension_of(state.position) // size, size) < size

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


def split_over(devices: Devices, kernel: Kernel) -> Kernel:
    return kernel if devices.mesh is None else Split(kernel, devices)


def devices_of(kernel: Kernel) -> Devices:
    return kernel.devices if isinstance(kernel, Split) else Devices()
