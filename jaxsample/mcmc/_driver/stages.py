"""The start, warm-up and draws of a run, as calls of the compiled programs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxsample._core.numerics.namespace import on_host
from jaxsample._core.platform import is_eager
from jaxsample._core.trees import cast_like
from jaxsample.mcmc._checks.verdict import last_draws
from jaxsample.mcmc._driver import programs
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.programs import Chains, as_counts
from jaxsample.mcmc._driver.starts import (
    Beginning,
    Origin,
    begin,
    checks_of,
    first_chains,
    first_state,
)
from jaxsample.mcmc._driver.stores import DeviceStore, Store
from jaxsample.mcmc._tuning.mode_masses import leave_light_modes
from jaxsample.targets._shared import in_float64_at


class Span(NamedTuple):
    """The steps from `start` up to `stop`."""

    start: Any
    stop: Any


class Stages:
    """A program for each stage. It suits any kernel, device and transformation."""

    def __init__(self, job: Job) -> None:
        shared = job.transition, job.target.centre, job.target.to_values
        self.transition, centre, to_values = job.devices.replicate(shared)
        self._target, starts = job.target, job.starts
        if job.warm_starts is not None:
            # Outside `jit`, a stray index has raised in the pilot.
            starts, to_values = job.warm_starts, None if is_eager() else to_values
        self._origin = Origin(centre, starts, to_values, job.num_chains)

    def start(self, key: Array, store: Store) -> Beginning:
        return begin(key, self.transition, self._origin)

    def warm_up(self, key: Array, chains: Chains, store: Store, span: Span, length: int) -> Chains:
        return programs.warm_up(key, self.transition, chains, *as_counts(*span, length))

    def draw(self, key: Array, chains: Chains, store: Store, span: Span, thin: int) -> Chains:
        return self._take_steps(key, chains, store, as_counts(*span, store.offset * thin, thin))

    def ends(self, chains: Chains) -> tuple[Array, Array]:
        return last_draws(chains.state)

    def evaluate(
        self, key: Array, chains: Chains, store: Store, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For HMC: log densities and gradients at any number of points, which are columns.

        They are NaN where the density is zero. It compiles nothing that warm-up does not.
        """
        count, size = points.shape[1], len(chains.acceptance)
        turns = np.resize(np.arange(count), (-(-count // size), size))
        points = points.astype(chains.state.flat.dtype)
        states = (self._evaluated(key, chains, store, points[:, turn]) for turn in turns)
        found = np.hstack([np.vstack([each.log_density, each.gradient]) for each in states])
        found = np.where(np.isfinite(found[0]), found, np.nan)[:, :count]
        return found[0], found[1:]

    def _evaluated(self, key: Array, chains: Chains, store: Store, flat: np.ndarray) -> Any:
        """The state at `flat`. From a log density of -inf, a step of size zero is accepted."""
        state, tuning, size = chains.state, chains.tuning, len(chains.acceptance)
        nowhere = np.full(size, -np.inf, state.log_density.dtype)
        zeros = np.zeros_like(flat), np.zeros(size, flat.dtype), np.zeros((), flat.dtype)
        flat, nowhere, *zeros = self.transition.devices.split_where(size, (flat, nowhere, *zeros))
        blank = state.replace(flat=flat, log_density=nowhere, gradient=zeros[0])
        still = tuning.replace(step_size=zeros[1], num_leapfrog_steps=zeros[2])
        return on_host(self._one_step(key, chains.replace(state=blank, tuning=still), store).state)

    def _one_step(self, key: Array, chains: Chains, store: Store) -> Chains:
        # The last of a warm-up, which no review follows.
        return self.warm_up(key, chains, store, Span(0, 1), 1)

    def _take_steps(self, key: Array, chains: Chains, store: Store, counts: Array) -> Chains:
        chains, store.buffer = programs.draw(
            key, self.transition, chains, store.buffer, store.transform, *counts
        )
        return chains


class StagesWithHost(Stages):
    """For small jobs of HMC: one program holds the gradient, and takes every stage's steps.

    Between its calls, NumPy refits the metric and reviews the chains.
    """

    _NOT_WARMING_UP = 0

    def start(self, key: Array, store: Store) -> Beginning:
        blank, keys, strays = first_state(key, self.transition, self._origin, is_blank=True)
        chains = first_chains(self.transition, on_host(blank))
        with _scratch(store, chains):
            state = self._evaluated(keys[0], chains, store, chains.state.flat)
        is_scattered = self._origin.starts is None
        if is_scattered and np.any(state.log_density == -np.inf):
            state = on_host(first_state(key, self.transition, self._origin)[0])
        own = self.transition.replace(kernel=on_host(self.transition.kernel))
        checks = checks_of(own, state, is_scattered)
        return first_chains(self.transition, state), keys, (*strays, *checks)

    def warm_up(self, key: Array, chains: Chains, store: Store, span: Span, length: int) -> Chains:
        start, stop, num_warmup = as_counts(*span, length)
        reviews, chains = programs.review_steps(num_warmup) + 1, on_host(chains)
        with _scratch(store, chains), np.errstate(all="ignore"):
            while start < stop:
                due = start + chains.tuning.steps_to_refit(start / num_warmup)
                end = np.int32(min(stop, due, *reviews[reviews > start]))
                moved = self._unstored(key, chains, store, Span(start, end), num_warmup)
                tuning = moved.tuning.refit_if_due(programs.progress_after(end - 1, num_warmup))
                chains = chains.replace(state=moved.state, tuning=cast_like(tuning, moved.tuning))
                if end in reviews and self.transition.may_restart:
                    chains = self._reviewed(key, chains, store, is_late=end in reviews[-2:])
                chains = programs.reviewed_if_due(self.transition, chains, end - 1, num_warmup)
                start = end
        return chains

    def draw(self, key: Array, chains: Chains, store: Store, span: Span, thin: int) -> Chains:
        counts = as_counts(*span, store.offset * thin, thin, self._NOT_WARMING_UP)
        return self._take_steps(key, chains, store, counts)

    def ends(self, chains: Chains) -> tuple[Array, Array]:
        return last_draws(on_host(chains.state))

    def evaluate(
        self, key: Array, chains: Chains, store: Store, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        with _scratch(store, chains):
            return super().evaluate(key, on_host(chains), store, points)

    def _one_step(self, key: Array, chains: Chains, store: Store) -> Chains:
        return self._unstored(key, chains, store, Span(0, 1), self._NOT_WARMING_UP)

    def _reviewed(self, key: Array, chains: Chains, store: Store, is_late: bool) -> Chains:
        """Weighing a large target's modes is costly, so it waits for chains to catch up."""
        precise = evaluate = functools.partial(super().evaluate, key, chains, store)
        if chains.state.flat.dtype != np.float64:
            precise = functools.partial(in_float64_at, self._target)
        earlier = chains.anchor_log_density
        state = leave_light_modes(chains.state, earlier, evaluate, precise if is_late else None)
        return chains.replace(state=state)

    def _unstored(
        self, key: Array, chains: Chains, store: Store, span: Span, num_warmup: int
    ) -> Chains:
        """The chains on the host, after steps that are thinned so much that none is stored."""
        offset, thin = span.start, span.stop - span.start + 1
        counts = as_counts(*span, offset, thin, num_warmup)
        return on_host(self._take_steps(key, chains, store, counts))


@contextlib.contextmanager
def _scratch(store: Store, chains: Chains) -> Iterator[None]:
    """Lend the store a buffer, which the program needs even where it stores nothing."""
    store.make_room(chains, 0)
    yield
    if not isinstance(store, DeviceStore):
        # Running sums take their origin from the chains, so they are made again after warm-up.
        store.buffer = None
