"""The compiled program of a sweep, and the loop that takes groups of data sets through it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import any_occurred, is_invalid
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc import Result
from jaxsample.mcmc._shared import Driver, RunPlan, run_pilot


class Fits(NamedTuple):
    """`is_curable` marks those that failed a check which a longer run might pass.

    `ends` has the chains' last positions, their log densities, and the target's stand-ins.
    """

    results: Result
    is_curable: Any
    num_warmup: Any
    thin: Any
    ends: tuple[PyTree, Any, PyTree]


class Fitter(Struct):
    """Its two lengths are traced, so that a second, longer attempt compiles nothing.

    Attributes:
        group_size: how many data sets a device fits in lock step.
    """

    key: Array
    job_for: TracedFunction
    num_warmup: Any
    thin: Any
    devices: Devices
    num_draws: int = static()
    group_size: int = static()

    def fit(self, datasets: PyTree, indices: np.ndarray, loop: ChunkedLoop) -> Fits:
        """The data sets with these indices. Outside `jit`, it gives NumPy arrays."""
        shape = (self.devices.count, self.group_size)
        count = -(-len(indices) // (shape[0] * shape[1]))
        # The last turn repeats data sets, so that one program serves all.
        turns = np.resize(indices, (count, *shape))
        if not is_eager():
            fits = self._fit_groups(datasets, turns.reshape(-1, self.group_size))
            return jax.tree.map(lambda leaf: leaf[: len(indices)], fits)
        placed, everything = self.devices.replicate(self), None

        def advance(_: None, start: int, stop: int) -> None:
            nonlocal everything
            for turn in range(start, stop):
                fits = self.devices.to_host(placed._fit_groups(datasets, turns[turn]))
                if everything is None:
                    everything = jax.tree.map(
                        lambda x: np.empty((turns.size, *x.shape[1:]), x.dtype), fits
                    )
                write_rows(
                    everything, slice(turn * turns[0].size, (turn + 1) * turns[0].size), fits
                )

        loop.plan(count)
        loop.run("Fitting", advance, None, count)
        return jax.tree.map(lambda leaf: leaf[: len(indices)], everything)

    def _fit_groups(self, datasets: PyTree, indices: np.ndarray) -> Fits:
        rows = jax.tree.map(lambda leaf: leaf[indices], datasets)
        return _fit_groups(self, self.devices.split((indices.astype(np.int32), rows), 0))

    def _fit_one(self, index: Array, dataset: PyTree) -> Fits:
        key, job = random.fold_in(self.key, index), self.job_for(dataset)
        loop = ChunkedLoop(progress=False)
        if job.target.stand_ins:
            pilot = run_pilot(key, job, self.num_draws, loop, is_saved=False)
            key, job = pilot.key, pilot.applied_to(job)
        driver = Driver(key, job, self.thin, loop)
        plan = RunPlan(self.num_warmup, self.num_draws)
        outcome = driver.carry_out(plan, driver.start(plan))
        result = driver.result(outcome).replace(num_warmup=0, thin=0)
        numerical = outcome.verdict.numerical
        is_curable = ~result.ok & ~any_occurred(numerical) & ~is_invalid(result.checks)
        lengths = jnp.asarray(self.num_warmup), jnp.asarray(self.thin)
        return Fits(result, is_curable, *lengths, (*outcome.ends, job.target.stand_ins))


def write_rows(everything: PyTree, rows: Any, values: PyTree) -> None:
    for array, part in zip(jax.tree.leaves(everything), jax.tree.leaves(values), strict=True):
        array[rows] = part


@tuned_jit()
def _fit_groups(fitter: Fitter, groups: tuple[Array, PyTree]) -> Fits:
    def fit_group(fitter: Fitter, group: tuple[Array, PyTree]) -> Fits:
        return jax.vmap(fitter._fit_one)(*group)

    fits = fitter.devices.map(fit_group, fitter, groups)
    return jax.tree.map(lambda leaf: leaf.reshape(groups[0].size, *leaf.shape[2:]), fits)
