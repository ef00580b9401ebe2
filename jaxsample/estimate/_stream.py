"""The one driver of the estimators: blocks of draws folded into a state of fixed size."""

import functools
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.arguments import as_count, as_real, require
from jaxsample._core.batches import batch_size
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.numerics.rounding import imprecise
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import Problem, doubtful
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.estimate._spread import Spread

_MOST_SAMPLES = 2**40
_MOST_BLOCKS = 2**24
# A run of up to this many blocks is over before a progress bar or Ctrl-C would matter.
_BLOCKS_IN_ONE_CALL = 512


class Estimator(Protocol):
    """A pytree that holds its key, functions and sizes.

    Its state has a method `combined`, which merges the states along its leaves' last axis.
    """

    @property
    def num_blocks(self) -> int: ...

    @property
    def may_stop_early(self) -> bool: ...

    def start(self) -> PyTree: ...

    def add(self, state: PyTree, block: Array) -> PyTree: ...

    def is_done(self, state: PyTree) -> Array: ...

    def finish(self, state: PyTree) -> Any: ...


class Tolerance(Struct):
    """The standard error at which to stop: `absolute + relative * |value|`."""

    absolute: Array
    relative: Array

    @classmethod
    def checked(cls, absolute: ArrayLike | None, relative: ArrayLike | None) -> Self | None:
        given = {"tolerance": absolute, "relative_tolerance": relative}
        if absolute is None and relative is None:
            return None
        limits = [as_real(name, 0.0 if value is None else value) for name, value in given.items()]
        for (name, value), limit in zip(given.items(), limits, strict=True):
            require(
                value is None or (not limit.ndim and limit > 0),
                f"{name} must be one positive number.",
            )
        return cls(*limits)

    def is_met(self, value: Array, stderr: Array) -> Array:
        # A stderr of zero means that nothing has been hit yet.
        return ((stderr <= self._limit(value)) & (stderr > 0)).all()

    def problems(self, value: Array, stderr: Array) -> tuple[Problem, Problem]:
        limit = self._limit(value)
        worst = jnp.argmax(stderr / limit)
        is_too_fine = (stderr > limit) & (limit < 2 * np.finfo(value.dtype).eps * jnp.abs(value))
        return doubtful(
            (stderr > limit).any() & ~is_too_fine.any(),
            "All of num_samples left stderr at {stderr:.2g}, against a tolerance of {limit:.2g}. "
            "Allow more samples.",
            stderr=stderr[worst],
            limit=limit[worst],
        ), imprecise(
            is_too_fine.any(), "The tolerance is finer than the rounding of the value.", "Raise it"
        )

    def _limit(self, value: Array) -> Array:
        return self.absolute + self.relative * jnp.abs(value)


def as_num_samples(num_samples: Any, minimum: int) -> int:
    return as_count("num_samples", num_samples, minimum, _MOST_SAMPLES)


@functools.lru_cache
def block_width(count: int, largest: int) -> int:
    """A width that divides `count`, which spares masking; or else leaves little to mask."""
    fewest = -(-count // largest)
    if count <= largest:
        return count
    widths = np.arange(largest, largest // 2, -1)
    dividing = widths[count % widths == 0]
    return int(dividing[0]) if len(dividing) else -(-count // fewest)


def first_of(size: int, count: ArrayLike, dtype: np.dtype) -> Array:
    """Weights of 1 for the first `count` of a block's draws, and 0 for the rest."""
    return (lax.iota(np.int32, size) < count).astype(dtype)


def widest_block(count: int, devices: Devices, *functions: TracedFunction) -> int:
    """Narrow enough that each device gets one."""
    return batch_size(*functions, most=count // devices.count if devices.count > 1 else None)


def run(estimator: Estimator, devices: Devices, progress: bool | None) -> Any:
    if estimator.num_blocks > _MOST_BLOCKS:
        raise ValueError("num_samples is too large for a function of this size. Run it in parts.")
    if devices.mesh is not None:
        estimator = Spread(devices.replicate(estimator), devices)
    if not is_eager() or (
        estimator.num_blocks <= _BLOCKS_IN_ONE_CALL and devices.min_over_processes(not progress)
    ):
        return _run_whole(estimator)
    with ChunkedLoop(progress, devices) as loop:
        loop.plan(estimator.num_blocks)
        state = loop.run(
            "Estimating",
            lambda *at: _advance(estimator, *at),
            _start(estimator),
            estimator.num_blocks,
        )
    return _finish(estimator, state)


@tuned_jit()
def _run_whole(estimator: Estimator) -> Any:
    if estimator.may_stop_early:
        return estimator.finish(_advance(estimator, estimator.start(), 0, estimator.num_blocks))
    # Unlike a loop that may stop early, this can be differentiated, drawing each block again.
    add = jax.checkpoint(lambda block, state: estimator.add(state, block), prevent_cse=False)
    return estimator.finish(
        lax.fori_loop(np.int32(0), np.int32(estimator.num_blocks), add, estimator.start())
    )


@tuned_jit()
def _start(estimator: Estimator) -> PyTree:
    return estimator.start()


@tuned_jit()
def _advance(estimator: Estimator, state: PyTree, start: int, stop: int) -> PyTree:
    def is_open(at: tuple[Array, PyTree]) -> Array:
        return (at[0] < stop) & (~estimator.is_done(at[1]) if estimator.may_stop_early else True)

    def add(at: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        return at[0] + 1, estimator.add(at[1], at[0])

    return lax.while_loop(is_open, add, (jnp.int32(start), state))[1]


@tuned_jit()
def _finish(estimator: Estimator, state: PyTree) -> Any:
    return estimator.finish(state)
