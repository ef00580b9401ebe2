"""Saving a run as it goes, and resuming from what was saved."""

import math
import numbers
import time
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array

from jaxsample._core.numerics.float64 import is_widening, reason_for_widening
from jaxsample._core.numerics.narrowing import NeedsFloat64
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.storage.checkpoint import FORMAT, Arrays, Folder
from jaxsample._core.storage.interrupts import DeferredInterrupt
from jaxsample._core.storage.stored_trees import by_path, restored, without_keys
from jaxsample.mcmc._driver import identity
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.lengths import Lengths
from jaxsample.mcmc._driver.pilot import Pilot, Pilots
from jaxsample.mcmc._driver.run import Driver, RunPlan, RunState
from jaxsample.mcmc._driver.saved_draws import fill, named_rows
from jaxsample.mcmc._driver.stores import StreamedStore
from jaxsample.mcmc._driver.transport_pilot import TransportPilot

_USUAL_SECONDS = 10.0
# By default, the run goes on for at least this many times as long as its state takes to save.
_SPACING = 30
# The name of the draw buffer in every checkpoint format.
_BUFFER = "ledger"
_PILOTS = ("pilot", "transport_pilot")
_PROBED = ("values:", "tolerances:")


class _Progress(NamedTuple):
    num_warmup: int
    warmup_steps: int
    draw_steps: int
    num_rows: int

    @classmethod
    def of(cls, state: RunState) -> Self:
        rows = _store_of(state).num_rows
        return cls(state.plan.num_warmup, state.warmup_steps, state.draw_steps, rows)


class SaveSchedule(NamedTuple):
    folder: Folder
    seconds: float | None

    @classmethod
    def checked(cls, path: Any, seconds: Any) -> Self | None:
        if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
            raise ValueError(f"checkpoint_seconds must be a number, 0 or more; got {seconds!r}.")
        if path is None and seconds is not None:
            raise ValueError("checkpoint_seconds needs a folder: pass checkpoint= too.")
        return (
            None if path is None else cls(Folder(path), None if seconds is None else float(seconds))
        )

    def in_working_precision(self) -> Self:
        """With the folder for float64, if the library has turned to that, now or earlier."""
        wide = self.folder.for_float64()
        if is_widening():
            return self._replace(folder=wide)
        if wide.last and not jax.enable_x64.value:
            raise NeedsFloat64(wide.read_record(wide.last)["float64_reason"])
        return self

    def has_saves(self, devices: Devices) -> bool:
        if len(devices.values_of(self.folder.last)) > 1:
            raise ValueError(f"The processes do not all see the same {self.folder.path}.")
        return self.folder.last > 0

    def last_record(self) -> dict[str, Any] | None:
        return self.folder.read_record(self.folder.last) if self.folder.last else None

    def saved_pilots(self, key: Array, job: Job, thin: int) -> Pilots:
        """New pilots might round otherwise, and give the saved positions another meaning."""
        record = self.folder.read_record(self.folder.last)
        settings, outline = identity.settings_of(key, job, thin), record.get("transport")
        _refuse(self.folder, identity.other_setting(record["settings"], settings))
        if outline and not job.may_reparameterize:
            _refuse(self.folder, "reparameterize is True there, and False here")
        blanks = (
            Pilot.blank(key, job) if job.target.stand_ins else None,
            outline and TransportPilot.blank(key, job, outline),
        )
        arrays = self.folder.read_arrays(self.folder.last, "state") if any(blanks) else {}
        return Pilots(*(restored(*titled, arrays) for titled in zip(_PILOTS, blanks, strict=True)))


class Checkpointer:
    """Each save holds the whole state, but only the draws since the save before."""

    def __init__(
        self, key: Array, job: Job, thin: int, schedule: SaveSchedule, pilots: Pilots
    ) -> None:
        """`key` is the user's, and `job` is as the `pilots` left it."""
        self._job, self._thin, self._pilots = job, thin, pilots
        self._folder, self._seconds = schedule
        self._settings = identity.settings_of(key, job, thin)
        self._interrupt = DeferredInterrupt()
        self._saved_at: _Progress | None = None
        self._due = -math.inf

    def __enter__(self) -> Self:
        self._interrupt.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._interrupt.__exit__(*exception)

    def resume(self, driver: Driver, lengths: Lengths) -> RunState:
        """The state in the last save, with the plan by which to go on."""
        number, devices = self._folder.last, self._job.devices
        given_warmup = lengths.plan.num_warmup if lengths.is_warmup_given else None
        record = self._folder.read_record(number)
        saved, draw_steps = RunPlan(**record["plan"]), record["draw_steps"]
        if given_warmup not in (None, saved.num_warmup):
            _refuse(
                self._folder, f"num_warmup is {saved.num_warmup} there, and {given_warmup} here"
            )
        arrays = self._folder.read_arrays(number, "state")
        is_same_code = (record["jax"], record["format"]) == (identity.jax_in_use(), FORMAT)
        self._require_same_functions(arrays, is_same_code)

        plan = saved if given_warmup is None else saved._replace(warmup_retries=0)
        # Unless warm-up is still on trial, a run of a given length heads for its end.
        is_on_trial = plan.warmup_retries and plan.num_draws == lengths.plan.num_draws
        if lengths.most_draws is None and not is_on_trial:
            plan = RunPlan(saved.num_warmup, lengths.num_draws)
        if plan.num_draws * self._thin < draw_steps:
            raise ValueError(
                f"The checkpoint in {self._folder.path} has come further than num_draws. Ask for "
                f"{-(-draw_steps // self._thin)} or more, and slice the draws."
            )
        state = driver.start(plan)
        # A total that the saving version did not keep starts at zero.
        arrays = devices.to_host(by_path("chains.tallies", state.chains.tallies)) | arrays
        chains, store = restored("chains", state.chains, arrays), _store_of(state)
        if draw_steps:
            store.make_room(chains, plan.num_draws)
            held = restored(_BUFFER, store.buffer.replace(ring=None), arrays)
            store.buffer = held.replace(ring=store.buffer.ring)
            if store.rows is not None:
                fill(named_rows(store.rows), self._folder, record)
                store.num_rows = draw_steps // self._thin
        state.chains, state.draw_steps = chains, draw_steps
        state.warmup_steps = record["warmup_steps"]
        self._saved_at, self._due = _Progress.of(state), time.monotonic() + self._interval(0)
        return state

    def save(self, state: RunState, is_done: bool) -> None:
        """Save the run if it is done, if a save is due, or after Ctrl-C, which then stops it."""
        if is_done:
            self._save(state)
            return
        # 0 stops every process, 1 saves and 2 goes on.
        choice = 0 if self._interrupt.is_pending else 1 + (time.monotonic() < self._due)
        choice = self._job.devices.min_over_processes(choice)
        if choice < 2:
            self._save(state)
        if choice == 0:
            num_draws = _store_of(state).num_rows
            raise KeyboardInterrupt(
                f"Saved {state.warmup_steps:,} warm-up steps and {num_draws:,} stored draws per "
                f"chain in {self._folder.path}. The same call goes on from there."
            )

    def _save(self, state: RunState) -> None:
        store, before = _store_of(state), self._saved_at
        store.flush(state.chains, state.draw_steps // self._thin)
        if (progress := _Progress.of(state)) == before:
            return
        first = before.num_rows if before and before.num_warmup == progress.num_warmup else 0
        last = progress.num_rows
        draws = {name: rows[first:last] for name, rows in named_rows(store.rows).items()}
        record = {
            "jax": identity.jax_in_use(),
            "settings": self._settings,
            "float64_reason": reason_for_widening(),
            "has_circles": bool(self._job.target.names_of("circle")),
            "may_reparameterize": self._job.may_reparameterize,
            "transport": self._job.transport and self._job.transport.outline(),
            "plan": state.plan._asdict(),
            "warmup_steps": state.warmup_steps,
            "draw_steps": state.draw_steps,
            "draws": [first, last],
        }
        arrays, began = self._arrays(state), time.monotonic()
        self._write(record, arrays, draws if last > first else {})
        sizes = [sum(array.nbytes for array in part.values()) for part in (arrays, draws)]
        # Saving less often would not lessen the draws' part of the cost.
        for_state = (time.monotonic() - began) * sizes[0] / sum(sizes)
        self._saved_at, self._due = progress, time.monotonic() + self._interval(for_state)

    def _arrays(self, state: RunState) -> Arrays:
        buffer = state.store.buffer.replace(ring=None) if state.draw_steps else None
        leaves = by_path("chains", state.chains) | by_path(_BUFFER, buffer)
        for title, pilot in zip(_PILOTS, self._pilots, strict=True):
            leaves |= by_path(title, pilot)
        arrays = self._job.devices.to_host(jax.tree.map(without_keys, leaves))
        positions = self._job.devices.to_host(state.chains.state.position)
        positions = jax.tree.map(identity.spread_over_chains, positions)
        arrays |= by_path("positions", positions)
        for title, probed in zip(_PROBED, identity.probe(self._job, positions), strict=True):
            arrays |= {title + name: np.asarray(array) for name, array in probed.items()}
        return arrays

    def _write(self, record: dict[str, Any], state: Arrays, draws: Arrays) -> None:
        devices, failure = self._job.devices, None
        try:
            if devices.is_first_process:
                self._folder.write(record, state, draws)
        except OSError as error:
            failure = error
        if not devices.min_over_processes(failure is None):
            raise failure or OSError(f"The first process could not write to {self._folder.path}.")

    def _interval(self, cost: float) -> float:
        return max(_USUAL_SECONDS, _SPACING * cost) if self._seconds is None else self._seconds

    def _require_same_functions(self, state: Arrays, is_same_code: bool) -> None:
        centre = self._job.target.centre
        positions = jax.tree.unflatten(
            jax.tree.structure(centre), [state[name] for name in by_path("positions", centre)]
        )
        values, tolerances = (
            {name.removeprefix(part): x for name, x in state.items() if name.startswith(part)}
            for part in _PROBED
        )
        ours, _ = identity.probe(self._job, positions)
        _refuse(self._folder, identity.other_number(values, tolerances, ours, is_same_code))


def _refuse(folder: Folder, difference: str | None) -> None:
    if difference is not None:
        raise ValueError(
            f"The checkpoint in {folder.path} is of another run: {difference}. It was left as it "
            "is. Give this run a folder of its own."
        )


def _store_of(state: RunState) -> StreamedStore:
    assert isinstance(state.store, StreamedStore)
    return state.store
