"""The start, warm-up and draws of a run, as calls of the compiled programs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxsample._core.numerics.namespace import on_host
from jaxsample._core.trees import cast_like
from jaxsample.mcmc._checks.verdict import last_draws
from jaxsample.mcmc._driver import programs, starts
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.programs import Chains, Functions, as_counts
from jaxsample.mcmc._driver.stores import DeviceStore, Store


class Stages:
    """A program for each stage. It suits any kernel, device and transformation."""

    def __init__(self, job: Job, functions: Functions) -> None:
        self._job, self._functions = job, functions
        self._origin = job.devices.replicate(job.target.centre), job.starts, job.num_chains

    def start(self, key: Array, store: Store) -> starts.Beginning:
        return starts.start(key, self._functions, *self._origin)

    def warm_up(self, key: Array, chains: Chains, store: Store, *counts: int) -> Chains:
        """`counts` are the first step, the one to stop before, and the length of warm-up."""
        kernel, target, *_ = self._functions
        return programs.warm_up(key, kernel, target, chains, *as_counts(*counts))

    def draw(self, key: Array, chains: Chains, store: Store, *counts: int) -> Chains:
        """`counts` are those of `programs.draw`."""
        kernel, target, *_ = self._functions
        chains, store.buffer = programs.draw(
            key, kernel, target, chains, store.buffer, store.transform, *as_counts(*counts)
        )
        return chains

    def ends(self, chains: Chains) -> tuple[Array, Array]:
        return last_draws(chains.state)


class StagesWithHost(Stages):
    """For small jobs of HMC: one program holds the gradient, and takes every stage's steps.

    Between its calls, NumPy refits the metric and reviews the chains.
    """

    def start(self, key: Array, store: Store) -> starts.Beginning:
        kernel, target, *_ = self._functions
        first_state = functools.partial(starts.first_state, key, self._functions, *self._origin)
        state, keys, strays = first_state(is_blank=True)
        chains = starts.first_chains(kernel, target, on_host(state))
        # A step of size zero from a blank state is accepted, and so evaluates the starts.
        still = chains.tuning.replace(step_size=np.zeros_like(chains.tuning.step_size))
        with _scratch(store, chains):
            state = self._unstored(keys[0], chains.replace(tuning=still), store, 0, 1, 0).state
        if self._job.starts is None and np.any(state.log_density == -np.inf):
            state = on_host(first_state()[0])
        checks = starts.checks_of(on_host(kernel), state, self._job.starts is None)
        return starts.first_chains(kernel, target, state), keys, (*strays, *checks)

    def warm_up(self, key: Array, chains: Chains, store: Store, *counts: int) -> Chains:
        start, stop, num_warmup = np.array(counts, np.int32)
        reviews, chains = programs.review_steps(num_warmup) + 1, on_host(chains)
        with _scratch(store, chains), np.errstate(all="ignore"):
            while start < stop:
                due = start + chains.tuning.steps_to_refit(start / num_warmup)
                end = np.int32(min(stop, due, *reviews[reviews > start]))
                moved = self._unstored(key, chains, store, start, end, num_warmup)
                tuning = moved.tuning.refit_if_due(programs.progress_after(end - 1, num_warmup))
                chains = chains.replace(state=moved.state, tuning=cast_like(tuning, moved.tuning))
                kernel, start = self._functions.kernel, end
                chains = programs.reviewed_if_due(kernel, chains, end - 1, num_warmup)
        return chains

    def draw(self, key: Array, chains: Chains, store: Store, *counts: int) -> Chains:
        return super().draw(key, chains, store, *counts, 0)

    def ends(self, chains: Chains) -> tuple[Array, Array]:
        return last_draws(on_host(chains.state))

    def _unstored(self, key: Array, chains: Chains, store: Store, *counts: Any) -> Chains:
        """The chains on the host, after steps that are thinned so much that none is stored."""
        start, stop, num_warmup = counts
        thin = stop - start + 1
        return on_host(super().draw(key, chains, store, start, stop, start, thin, num_warmup))


@contextlib.contextmanager
def _scratch(store: Store, chains: Chains) -> Iterator[None]:
    """The program needs a buffer even where it stores nothing."""
    store.make_room(chains, 0)
    yield
    if not isinstance(store, DeviceStore):
        # Running sums take their origin from the chains, so they are made again after warm-up.
        store.buffer = None
