"""A run that needs a fixed amount of the device's memory, however long it is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.devices import Devices
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.platform import is_bare, tuned_jit
from jaxsample._core.problems import Problem, raise_if_invalid
from jaxsample._core.trees import count_rows
from jaxsample.diagnostics._screen import screening_stride
from jaxsample.mcmc import _programs as programs
from jaxsample.mcmc._job import Job
from jaxsample.mcmc._ledger import Ledger, Observer, Sizes
from jaxsample.mcmc._moments import Moments, Sums
from jaxsample.mcmc._run import Run, as_counts
from jaxsample.mcmc._tails import cut_angles, heavy_tails
from jaxsample.mcmc._verdict import Verdict


class StreamedRun(Run):
    """Kept draws pass through the ledger's ring to the host, where the draw axis is first.

    Under a trace there is no host, and the ring holds them all.
    """

    def __init__(self, key: Array, job: Job, thin: int, loop: ChunkedLoop) -> None:
        super().__init__(key, job, thin, loop)
        self._observer, self._sizes = job.devices.whole(Observer.of(job)), Sizes.of(job)

    @property
    def num_screened(self) -> float:
        return self._sizes.snapshots * self._job.num_chains or np.inf

    def _start(self) -> None:
        self._ledger: Any = None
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
        ledger, rows, slots = self._ledger, None, None
        if ledger.snapshots is not None:
            # Between few snapshots, the end of a warm-up that was too short could hide.
            slots = ledger.snapshots.slots(num_draws, with_first=True)
        else:
            stride = screening_stride(self._job.num_chains, num_draws)
            draws, _ = self._rows or ledger.ring
            rows = jax.tree.map(lambda x: x[stride - 1 : num_draws : stride], draws)
        history, self._checks = _history(
            self._observer,
            self._chains,
            ledger.replace(ring=None, sums=None),
            slots,
            self._job.devices.split(rows),
            self._start_checks,
        )
        raise_if_invalid(self._checks)
        verdict = self._judge(history)
        if ledger.sums is None:
            return verdict, history
        tails = heavy_tails(history, self._job.kept_names)
        cuts = cut_angles(history, self._job.angles)
        return verdict.replace(numerical=(*verdict.numerical, *tails, *cuts)), history

    def _make_room(self, num_draws: int) -> None:
        if self._ledger is None:
            sizes = self._sizes if is_bare() else Sizes.of(self._job, num_draws)
            self._ledger = programs.empty_ledger(
                self._kernel, self._density, self._observer, self._chains, sizes
            )
        if self._ledger.ring is None or not is_bare():
            return
        held = self._rows
        if held is not None and count_rows(held) >= num_draws:
            return
        self._rows = jax.tree.map(
            lambda ring: np.empty((num_draws, *ring.shape[1:]), ring.dtype), self._ledger.ring
        )
        for new, old in zip(jax.tree.leaves(self._rows), jax.tree.leaves(held), strict=False):
            new[: self._num_moved] = old[: self._num_moved]

    def _advance(self, _: Any, start: int, stop: int) -> Ledger:
        if self._rows is None:
            self._ledger = self._draw(self._observer, self._ledger, start, stop, 0)
            return self._ledger
        lap = self._sizes.ring * self._thin
        while start < stop:
            end = min(stop, (start // lap + 1) * lap)
            self._ledger = self._draw(self._observer, self._ledger, start, end, 0)
            if end % lap == 0:
                self._move_to_host()
            start = end
        return self._ledger

    def _move_to_host(self) -> None:
        if self._rows is None or self._num_moved == self._draw_steps // self._thin:
            return
        first, last = self._num_moved, self._draw_steps // self._thin
        ring, at = self._job.devices.to_host(self._ledger.ring), first % self._sizes.ring
        for rows, new in zip(jax.tree.leaves(self._rows), jax.tree.leaves(ring), strict=True):
            rows[first:last] = new[at : at + last - first]
        self._num_moved = last

    def _after_draws(self) -> None:
        pass

    def _stored(self) -> tuple[PyTree, dict[str, Array], Moments | None]:
        assert self._plan is not None
        job, sums, count = self._job, self._ledger.sums, self._plan.num_draws
        if sums is not None:
            slots = None if sums.marks is None else sums.marks.slots(count)
            size, stride = as_counts(count, 1 if sums.marks is None else sums.marks.stride(count))
            groups = job.num_groups, job.has_superchains
            return None, {}, _moments(sums, slots, size, stride, job.devices, *groups)
        if not is_bare():
            draws, stats = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), self._ledger.ring)
            return draws, stats, None
        draws, stats = jax.tree.map(lambda x: np.moveaxis(x[:count], -1, 0), self._rows)
        if job.store == "device":
            draws, stats = jax.tree.map(jnp.asarray, job.devices.split((draws, stats), 0))
        return draws, stats, None


@tuned_jit()
def _history(
    observer: Observer,
    chains: programs.Chains,
    ledger: Ledger,
    slots: Array | None,
    draws: PyTree,
    checks: tuple[Problem, ...],
) -> tuple[PyTree, tuple[Problem, ...]]:
    """As `screened_history`, from the snapshots in `slots`, or else from whole `draws`."""
    if ledger.snapshots is not None:
        rows = jax.tree.map(lambda leaf: leaf[slots], ledger.snapshots.rows)
    else:
        judged = observer.judged
        rows = draws if judged is None else jax.vmap(jax.vmap(judged, -1, -1))(draws)

    def joined(anchor: Array, rows: Array, is_finite: Array) -> Array:
        rows = jnp.where(is_finite, rows, jnp.nan) if rows.dtype.kind == "f" else rows
        return jnp.moveaxis(jnp.concatenate([anchor[None], rows]), -1, 0)

    history = jax.tree.map(joined, observer(chains.anchor)[1], rows, ledger.is_finite)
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
    return devices.whole(sums.moments(count, slots, stride, num_groups, is_nested))
