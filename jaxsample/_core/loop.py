"""Long runs in chunks driven from Python, which gives progress and Ctrl-C at no cost per step."""

import time
from collections.abc import Callable
from typing import Any, Self

import jax

from jaxsample._core.arguments import is_concrete
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import is_eager

_CHUNK_SECONDS = 0.25
# Each chunk allocates its working arrays anew, so slow steps get longer ones, up to this.
_LONGEST_CHUNK_SECONDS = 2.0
_FIRST_CHUNK_STEPS = 16
_MOST_GROWTH = 32
_QUIET_SECONDS = 2.0


class ChunkedLoop:
    """Runs the stages of one job, sizing its chunks by the time that they take.

    Args:
        progress: True shows a bar, False none, and None one once the job has run for two
            seconds, not counting compilation.
        devices: the job's. Their processes take the same chunks, and only the first shows a bar.
    """

    def __init__(self, progress: bool | None, devices: Devices | None = None) -> None:
        self._devices = devices or Devices()
        self._progress = progress if self._devices.is_first_process else False
        self._bar: Any = None
        self._chunk_steps = _FIRST_CHUNK_STEPS
        self._labels: set[str] = set()
        self._seconds = 0.0
        self._done = 0
        self._planned = 0
        self._note = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def plan(self, num_steps: int) -> None:
        """Add steps to the bar's total."""
        if is_eager():
            self._planned += num_steps

    def note(self, text: str) -> None:
        """Show it beside the bar, from the next steps on."""
        self._note = text

    def run[Carry](
        self,
        label: str,
        advance: Callable[[Carry, int, int], Carry],
        carry: Carry,
        num_steps: int,
        start: int = 0,
        after_chunk: Callable[[], None] = lambda: None,
    ) -> Carry:
        """Take steps `start` to `num_steps` with `advance(carry, start, stop)`.

        `advance` must trace its bounds and key its noise by step, so that chunks of any length
        share one compiled program and give the same bits.
        """
        if not is_eager():
            is_empty = is_concrete(num_steps) and num_steps == start
            return carry if is_empty else advance(carry, start, num_steps)
        while start < num_steps:
            stop = min(num_steps, start + self._chunk_steps)
            began = time.perf_counter()
            carry = advance(carry, start, stop)
            dispatched = time.perf_counter()
            jax.block_until_ready(carry)
            # A stage's first call compiles, which says nothing of its pace.
            seconds = time.perf_counter() - (began if label in self._labels else dispatched)
            self._labels.add(label)
            self._record(label, stop - start, seconds)
            after_chunk()
            start = stop
        return carry

    def _record(self, label: str, num_steps: int, seconds: float) -> None:
        pace = num_steps / max(seconds, 1e-6)
        fitting = int(
            max(pace * _CHUNK_SECONDS, min(pace * _LONGEST_CHUNK_SECONDS, _FIRST_CHUNK_STEPS))
        )
        self._chunk_steps = self._devices.min_over_processes(
            max(1, min(fitting, _MOST_GROWTH * self._chunk_steps))
        )
        self._seconds += seconds
        self._done += num_steps
        is_due = self._seconds > _QUIET_SECONDS if self._progress is None else self._progress
        if not is_due:
            return
        if self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                desc=label, total=self._planned, initial=self._done - num_steps, unit="step"
            )
        self._bar.total = self._planned
        self._bar.set_description(label, refresh=False)
        self._bar.set_postfix_str(self._note, refresh=False)
        self._bar.update(num_steps)
