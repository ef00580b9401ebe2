"""A run that needs a fixed amount of the device's memory, however long it is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import Problem, raise_if_invalid
from jaxsample._core.trees import count_rows
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.diagnostics._screen import screening_stride
from jaxsample.mcmc._checks.tails import cut_angles, heavy_tails
from jaxsample.mcmc._checks.verdict import Verdict
from jaxsample.mcmc._driver import programs
from jaxsample.mcmc._driver.draw_buffer import DrawBuffer, DrawTransform, Sizes
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.moments import Moments, Sums
from jaxsample.mcmc._driver.run import Run, as_counts


class StreamedRun(Run):
    """Kept draws pass through the buffer's ring to the host, where the draw axis is first.

    Under a trace there is no host, and the ring holds them all.
    """

    def __init__(self, key: Array, job: Job, thin: int, loop: ChunkedLoop) -> None:
        super().__init__(key, job, thin, loop)
        self._transform, self._sizes = job.devices.replicate(DrawTransform.of(job)), Sizes.of(job)

    @property
    def num_screened(self) -> float:
        return self._sizes.snapshots * self._job.num_chains or np.inf

    def _start(self) -> None:
        self._buffer: Any = None
        self._rows: PyTree = None
        self._num_moved = 0
        super()._start()

    def _draw_and_judge(self, num_draws: int) -> tuple[Verdict, PyTree]:
        self._make_room(num_draws)
        num_steps = num_draws * self._thin
        self._loop.run(
            "sampling", self._advance, None, num_steps, self._draw_steps, self._after_chunk
        )
        self._move_to_host()
        self._after_draws()
        buffer, rows, slots = self._buffer, None, None
        if buffer.snapshots is not None:
            # Between few snapshots, the end of a warm-up that was too short could hide.
            slots = buffer.snapshots.slots(num_draws, with_first=True)
        else:
            stride = screening_stride(self._job.num_chains, num_draws)
            draws, _ = self._rows or buffer.ring
            rows = jax.tree.map(lambda x: x[stride - 1 : num_draws : stride], draws)
        history, self._checks = _history(
            self._transform,
            self._chains,
            buffer.replace(ring=None, sums=None),
            slots,
            self._job.devices.split(rows),
            self._start_checks,
        )
        raise_if_invalid(self._checks)
        verdict = self._judge(history)
        if buffer.sums is None:
            return verdict, history
        tails = heavy_tails(history, self._job.kept_names)
        cuts = cut_angles(history, self._job.angles)
        return verdict.replace(numerical=(*verdict.numerical, *tails, *cuts)), history

    def _make_room(self, num_draws: int) -> None:
        if self._buffer is None:
            sizes = self._sizes if is_eager() else Sizes.of(self._job, num_draws)
            self._buffer = programs.empty_buffer(
                self._kernel, self._density, self._transform, self._chains, sizes
            )
        if self._buffer.ring is None or not is_eager():
            return
        held = self._rows
        if held is not None and count_rows(held) >= num_draws:
            return
        self._rows = jax.tree.map(
            lambda ring: np.empty((num_draws, *ring.shape[1:]), ring.dtype), self._buffer.ring
        )
        for new, old in zip(jax.tree.leaves(self._rows), jax.tree.leaves(held), strict=False):
            new[: self._num_moved] = old[: self._num_moved]

    def _advance(self, _: Any, start: int, stop: int) -> DrawBuffer:
        if self._rows is None:
            self._buffer = self._draw(self._transform, self._buffer, start, stop, 0)
            return self._buffer
        lap = self._sizes.ring * self._thin
        while start < stop:
            end = min(stop, (start // lap + 1) * lap)
            self._buffer = self._draw(self._transform, self._buffer, start, end, 0)
            if end % lap == 0:
                self._move_to_host()
            start = end
        return self._buffer

    def _move_to_host(self) -> None:
        if self._rows is None or self._num_moved == self._draw_steps // self._thin:
            return
        first, last = self._num_moved, self._draw_steps // self._thin
        ring, at = self._job.devices.to_host(self._buffer.ring), first % self._sizes.ring
        for rows, new in zip(jax.tree.leaves(self._rows), jax.tree.leaves(ring), strict=True):
            rows[first:last] = new[at : at + last - first]
        self._num_moved = last

    def _after_draws(self) -> None:
        pass

    def _stored(self) -> tuple[PyTree, dict[str, Array], Moments | None]:
        assert self._plan is not None
        job, sums, count = self._job, self._buffer.sums, self._plan.num_draws
        if sums is not None:
            slots = None if sums.marks is None else sums.marks.slots(count)
            size, stride = as_counts(count, 1 if sums.marks is None else sums.marks.stride(count))
            groups = job.num_groups, job.has_superchains
            return None, {}, _moments(sums, slots, size, stride, job.devices, *groups)
        if not is_eager():
            draws, stats = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), self._buffer.ring)
            return draws, stats, None
        draws, stats = jax.tree.map(lambda x: np.moveaxis(x[:count], -1, 0), self._rows)
        if job.store == "device":
            draws, stats = jax.tree.map(jnp.asarray, job.devices.split((draws, stats), 0))
        return draws, stats, None


@tuned_jit()
def _history(
    transform: DrawTransform,
    chains: programs.Chains,
    buffer: DrawBuffer,
    slots: Array | None,
    draws: PyTree,
    checks: tuple[Problem, ...],
) -> tuple[PyTree, tuple[Problem, ...]]:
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
    return history, (*checks, programs.pole(chains))


@tuned_jit(runs_briefly=True, static_argnums=(5, 6))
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
