"""Where a run's draws go: to the device, to the host, or into running sums.

The compiled loop writes into a store's `buffer`. A lap is as many draws as that has room for, and
`flush` then takes them out.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.namespace import namespace_of, on_device, on_host
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import is_eager, on_cpu
from jaxsample._core.report.problems import Problem
from jaxsample._core.xla.tuned_jit import numpy_or_jit, tuned_jit
from jaxsample.diagnostics._shared import screening_stride
from jaxsample.mcmc._checks.verdict import screened_history
from jaxsample.mcmc._driver import programs
from jaxsample.mcmc._driver.draw_buffer import DrawBuffer, DrawTransform, Sizes
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.moments import Moments, Sums
from jaxsample.mcmc._driver.programs import Chains, as_counts
from jaxsample.mcmc._driver.transition import Transition

# Draws, statistics and moments, as a result holds them.
Contents = tuple[PyTree, dict[str, Array], Moments | None]

# Of a segment. Beyond it, compiled code repays its compilation by turning the draws round sooner.
_MOST_BYTES_ON_HOST = 2**24


class DeviceStore:
    """Every position stays on the device, in segments of one length, which share their programs."""

    transform = None

    def __init__(self, job: Job, transition: Transition, num_draws: int) -> None:
        self._job, self._transition, self._size = job, transition, num_draws
        self._to_values, self._judged = job.devices.replicate((job.target.to_values, job.judged))
        is_small = job.num_chains * num_draws * job.bytes_per_draw <= _MOST_BYTES_ON_HOST
        self._is_on_host = is_small and job.is_judged_on_host and job.judged is None and on_cpu()
        self.buffer: Any = None
        self._segments: list[tuple[PyTree, dict[str, Array]]] = []

    def laps(self, num_draws: int) -> range:
        """The counts of draws at which to `flush`, on the way to `num_draws`."""
        return range(self.offset + self._size, num_draws + self._size, self._size)

    @property
    def offset(self) -> int:
        """The draw that goes first in the buffer."""
        return len(self._segments) * self._size

    def make_room(self, chains: Chains, num_draws: int) -> None:
        if self.buffer is None:
            empty = functools.partial(
                programs.empty_segment, self._transition, num_draws=self._size
            )
            self.buffer = (
                on_host(jax.eval_shape(empty, chains)) if self._is_on_host else empty(chains)
            )

    def flush(self, chains: Chains, num_drawn: int) -> None:
        to_values, devices = self._to_values, self._job.devices
        constrain = (
            programs.constrain_draws if self._is_on_host else programs.compiled_constrain_draws
        )
        draws, stats, self._anchor, self._pole = constrain(to_values, self.buffer, chains, devices)
        self._segments.append((draws, stats))
        self._beside = chains.acceptance
        self.buffer = None

    def history(self, chains: Chains, num_draws: int) -> tuple[PyTree, Problem]:
        """The `screened_history` for the verdict, and whether a chain is at a pole."""
        to_values, judged = self._to_values, self._judged
        derived = judged is not None or bool(to_values.program.jaxpr.eqns)
        segments = [draws for draws, _ in self._segments]
        return screened_history(segments, self._anchor, judged, derived=derived), self._pole

    def contents(self, num_draws: int) -> Contents:
        segments = self._segments
        draws, stats = segments[0] if len(segments) == 1 else _concatenate(segments)
        return on_device(draws, self._beside), on_device(stats, self._beside), None


class StreamedStore:
    """Positions become values as they are drawn, in a fixed amount of the device's memory."""

    offset = 0

    def __init__(self, job: Job, transition: Transition, num_draws: int) -> None:
        self._job, self._transition = job, transition
        self._sizes = Sizes.of(job, None if is_eager() else num_draws)
        self.transform = job.devices.replicate(DrawTransform.of(job))
        self.buffer: Any = None
        # Kept values and statistics on the host, with the draw axis first.
        self.rows: PyTree = None
        self.num_rows = 0

    def laps(self, num_draws: int) -> list[int]:
        return [num_draws]

    def make_room(self, chains: Chains, num_draws: int) -> None:
        if self.buffer is None:
            self.buffer = programs.empty_buffer(
                self._transition, self.transform, chains, self._sizes
            )

    def flush(self, chains: Chains, num_drawn: int) -> None:
        """Only a ring fills up."""

    def history(self, chains: Chains, num_draws: int) -> tuple[PyTree, Problem]:
        buffer, rows, slots = self.buffer, None, None
        if buffer.snapshots is not None:
            # Between few snapshots, the end of a warm-up that was too short could hide.
            slots = buffer.snapshots.slots(num_draws, with_first=True)
        else:
            stride = screening_stride(self._job.num_chains, num_draws)
            draws, _ = self.rows or buffer.ring
            rows = jax.tree.map(lambda x: x[stride - 1 : num_draws : stride], draws)
        light = buffer.replace(ring=None, sums=None)
        return _history(self.transform, chains, light, slots, self._job.devices.split(rows))


class MomentStore(StreamedStore):
    """Running sums, and no draws."""

    def contents(self, num_draws: int) -> Contents:
        job, sums = self._job, self.buffer.sums
        slots = None if sums.marks is None else sums.marks.slots(num_draws)
        size, stride = as_counts(
            num_draws, 1 if sums.marks is None else sums.marks.stride(num_draws)
        )
        groups = job.num_groups, job.has_superchains
        return None, {}, _moments(sums, slots, size, stride, job.devices, *groups)


class HostStore(StreamedStore):
    """Kept draws pass through the buffer's ring to the host. Under a trace, it holds them all."""

    def laps(self, num_draws: int) -> list[int]:
        size = self._sizes.ring
        return [*range((self.num_rows // size + 1) * size, num_draws, size), num_draws]

    def make_room(self, chains: Chains, num_draws: int) -> None:
        super().make_room(chains, num_draws)
        held = jax.tree.leaves(self.rows)
        if not is_eager() or (held and len(held[0]) >= num_draws):
            return
        self.rows = jax.tree.map(
            lambda ring: np.empty((num_draws, *ring.shape[1:]), ring.dtype), self.buffer.ring
        )
        for new, old in zip(jax.tree.leaves(self.rows), held, strict=False):
            new[: self.num_rows] = old[: self.num_rows]

    def flush(self, chains: Chains, num_drawn: int) -> None:
        first = self.num_rows
        if self.rows is None or first == num_drawn:
            return
        ring, at = self._job.devices.to_host(self.buffer.ring), first % self._sizes.ring
        for rows, new in zip(jax.tree.leaves(self.rows), jax.tree.leaves(ring), strict=True):
            rows[first:num_drawn] = new[at : at + num_drawn - first]
        self.num_rows = num_drawn

    def contents(self, num_draws: int) -> Contents:
        if not is_eager():
            draws, stats = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), self.buffer.ring)
            return draws, stats, None
        draws, stats = jax.tree.map(lambda x: np.moveaxis(x[:num_draws], -1, 0), self.rows)
        if self._job.store == "device":
            draws, stats = jax.tree.map(jnp.asarray, self._job.devices.split((draws, stats), 0))
        return draws, stats, None


Store = DeviceStore | HostStore | MomentStore


def store_kind(job: Job, is_saved: bool) -> type[Store]:
    if job.store == "moments":
        return MomentStore
    return HostStore if job.is_streamed or is_saved else DeviceStore


@numpy_or_jit()
def _concatenate(segments: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *parts: namespace_of(*parts).concatenate(parts, axis=1), *segments)


@tuned_jit()
def _history(
    transform: DrawTransform,
    chains: Chains,
    buffer: DrawBuffer,
    slots: Array | None,
    draws: PyTree,
) -> tuple[PyTree, Problem]:
    """As `screened_history`, from the snapshots in `slots`, or else from whole `draws`."""
    if buffer.snapshots is not None:
        rows = jax.tree.map(lambda leaf: leaf[slots], buffer.snapshots.rows)
    else:
        judged = transform.judged
        rows = draws if judged is None else jax.vmap(jax.vmap(judged, -1, -1))(draws)

    def joined(anchor: Array, rows: Array, is_finite: Array) -> Array:
        rows = jnp.where(is_finite, rows, jnp.nan) if rows.dtype.kind == "f" else rows
        return jnp.moveaxis(jnp.concatenate([anchor[None], rows]), -1, 0)

    history = jax.tree.map(joined, transform(chains.anchor)[1], rows, buffer.is_finite)
    return history, programs.pole(chains)


@tuned_jit(static_argnums=(5, 6))
def _moments(
    sums: Sums,
    slots: Array | None,
    count: Array,
    stride: Array,
    devices: Devices,
    num_groups: int,
    is_nested: bool,
) -> Moments:
    return devices.replicate(sums.moments(count, slots, stride, num_groups, is_nested))
