"""`lax.scan` over time steps, in chunks, for jobs that keep one row for each step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import is_eager
from jaxsample._core.trees import write_row
from jaxsample._core.xla.tuned_jit import tuned_jit

Step = Callable[[Any, Array], tuple[Any, PyTree]]


def scan_steps(
    label: str,
    step: Step,
    state: Any,
    num_steps: int,
    progress: bool | None,
    devices: Devices | None = None,
) -> tuple[Any, PyTree]:
    """The last state and the stacked rows of `step(state, t)`, which is a pytree callable.

    With `devices`, a row is a pair: values that they all hold, and values split between them.
    """
    devices = devices or Devices()
    if not is_eager():
        return _scan(step, state, num_steps)

    def advance(carry: tuple[Any, PyTree], start: int, stop: int) -> tuple[Any, PyTree]:
        return _advance(step, devices, *carry, np.int32(start), np.int32(stop))

    with ChunkedLoop(progress, devices) as loop:
        loop.plan(num_steps)
        rows = _empty_rows(step, state, num_steps, devices)
        return loop.run(label, advance, (state, rows), num_steps)


@tuned_jit()
def _take_step(step: Step, state: Any, t: Array) -> tuple[Any, PyTree]:
    """Jitted so that it is traced once, for the shapes of its rows and for the loop."""
    return step(state, t)


@tuned_jit(static_argnums=2)
def _scan(step: Step, state: Any, num_steps: int) -> tuple[Any, PyTree]:
    return lax.scan(functools.partial(_take_step, step), state, lax.iota(np.int32, num_steps))


@tuned_jit(static_argnums=2)
def _empty_rows(step: Step, state: Any, num_steps: int, devices: Devices) -> PyTree:
    _, row = jax.eval_shape(_take_step, step, state, np.int32(0))
    rows = jax.tree.map(lambda leaf: jnp.zeros((num_steps, *leaf.shape), leaf.dtype), row)
    return _placed(devices, rows)


def _placed(devices: Devices, rows: PyTree) -> PyTree:
    return rows if devices.mesh is None else (devices.replicate(rows[0]), devices.split(rows[1]))


@tuned_jit(donate_argnums=3)
def _advance(
    step: Step, devices: Devices, state: Any, rows: PyTree, start: ArrayLike, stop: ArrayLike
) -> tuple[Any, PyTree]:
    def take_step(t: Array, carry: tuple[Any, PyTree]) -> tuple[Any, PyTree]:
        state, row = _take_step(step, carry[0], t)
        return state, jax.tree.map(lambda rows, row: write_row(rows, t, row), carry[1], row)

    state, rows = lax.fori_loop(start, stop, take_step, (state, rows))
    return state, _placed(devices, rows)
