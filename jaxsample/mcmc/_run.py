"""One run of chains, from its starts through warm-up to any number of segments of draws."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.functions import TracedFunction
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.platform import is_bare, tuned_jit
from jaxsample._core.problems import SamplingError, any_occurred, blank_if, raise_if_invalid
from jaxsample.mcmc import _programs as programs
from jaxsample.mcmc._kernel import Kernel, dimension_of
from jaxsample.mcmc._result import Result
from jaxsample.mcmc._verdict import Verdict, judge_run, screened_history
from jaxsample.targets import Target


class Run:
    """Drives the compiled programs from Python. Segments of one length share their programs."""

    def __init__(
        self,
        key: Array,
        kernel: Kernel,
        target: Target,
        starts: PyTree,
        num_chains: int,
        thin: int,
        judged: TracedFunction | None,
        loop: ChunkedLoop,
    ) -> None:
        self._kernel, self._target, self._judged, self._loop = kernel, target, judged, loop
        self._num_chains, self._thin = num_chains, thin
        self._num_groups = kernel.num_groups(dimension_of(target.centre), num_chains)
        self._scattered = starts is None and self._num_groups == num_chains
        self._first, (self._warmup_key, self._draw_key), self._start_checks = programs.start(
            key, kernel, target.log_density, target.centre, starts, num_chains=num_chains
        )
        try:
            raise_if_invalid(self._start_checks)
        except SamplingError as error:
            raise SamplingError(f"{error} {target.source.blame(target)}".strip()) from None

    def begin(self, num_warmup: int, num_draws: int) -> Verdict:
        """Warm up from the starts and draw the first segment, in place of any earlier attempt."""
        self.num_warmup, self.num_draws, self._segment_draws = num_warmup, 0, num_draws
        self._draws: list[PyTree] = []
        self._stats: list[dict[str, Array]] = []
        self._loop.plan(num_warmup + num_draws * self._thin)

        def advance(chains: programs.Chains, start: int, stop: int) -> programs.Chains:
            counts = np.array([start, stop, num_warmup], np.int32)
            return programs.warm_up(
                self._warmup_key, self._kernel, self._target.log_density, chains, *counts
            )

        self._chains = self._loop.run("warm-up", advance, self._first, num_warmup)
        return self._draw_and_judge(1)

    def double(self) -> Verdict:
        """Draw as many again."""
        self._loop.plan(self.num_draws * self._thin)
        return self._draw_and_judge(len(self._draws))

    def result(self, stop_reason: str | None) -> Result:
        draws, stats = _joined(list(zip(self._draws, self._stats, strict=True)))
        outputs = self._verdict.outputs
        if not is_bare():
            draws, outputs = blank_if(jnp.asarray(any_occurred(self._checks)), (draws, outputs))
        return Result(
            checks=(*self._checks, *self._verdict.checks),
            draws=draws,
            stats=stats,
            acceptance_rate=self._verdict.acceptance_rate,
            num_divergences=self._verdict.num_divergences,
            tuning=self._chains.tuning,
            outputs=outputs,
            source=self._target.source,
            num_chains=self._num_chains,
            num_warmup=self.num_warmup,
            num_draws=self.num_draws,
            thin=self._thin,
            num_groups=self._num_groups,
            scattered=self._scattered,
            stop_reason=stop_reason,
        )

    def _draw_and_judge(self, num_segments: int) -> Verdict:
        for _ in range(num_segments):
            draws, stats, anchor, self._checks = programs.publish(
                self._target.constrain, self._draw_segment(), self._chains, self._start_checks
            )
            raise_if_invalid(self._checks)
            self._draws.append(draws)
            self._stats.append(stats)
            self.num_draws += self._segment_draws
        derived = self._judged is not None or bool(self._target.constrain.program.jaxpr.eqns)
        self._verdict = judge_run(
            screened_history(self._draws, anchor, self._judged, derived=derived),
            self._first.anchor,
            self._kernel,
            self._chains,
            self.num_draws * self._thin,
            self._scattered,
            self._num_groups,
        )
        return self._verdict

    def _draw_segment(self) -> PyTree:
        kernel, target = self._kernel, self._target.log_density

        def advance(carry: tuple[Any, PyTree], start: int, stop: int) -> tuple[Any, PyTree]:
            counts = np.array([start, stop, self.num_draws * self._thin, self._thin], np.int32)
            return programs.draw(self._draw_key, kernel, target, *carry, *counts)

        store = programs.empty_store(kernel, target, self._chains, num_draws=self._segment_draws)
        num_steps = self._segment_draws * self._thin
        self._chains, store = self._loop.run("sampling", advance, (self._chains, store), num_steps)
        return store


def _joined(segments: list[PyTree]) -> PyTree:
    return segments[0] if len(segments) == 1 else _concatenate(segments)


@tuned_jit()
def _concatenate(segments: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *segments)
