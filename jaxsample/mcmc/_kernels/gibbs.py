"""Gibbs sampling (Geman and Geman, 1984), with any kernel on a block."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_choice
from jaxsample._core.report.problems import Problem, doubtful
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample._core.trees import dimension_of
from jaxsample.mcmc._batched import BatchedTarget
from jaxsample.mcmc._checks.balance import Flows, trial_flows
from jaxsample.mcmc._kernel import (
    Info,
    Kernel,
    LogDensity,
    Report,
    State,
    Wrapper,
    log_densities,
    require_nestable,
)
from jaxsample.mcmc._kernels.exact import ExactDraw, Names, part_of, with_part
from jaxsample.mcmc._kernels.metropolis import MetropolisHastings
from jaxsample.targets import Target

_DRAWS_WARMUP = 200


class GibbsState(State):
    """`firsts` holds each kernel's state from `init`, for its shapes and its checks."""

    firsts: tuple[Any, ...]


class GibbsInfo(Info):
    """`acceptance` is that of the worst block. `moves` has each kernel's new state and info."""

    moves: tuple[Any, ...]
    flows: Flows | None


class _Join(Struct):
    names: Names = static()

    def __call__(self, rest: PyTree, part: PyTree) -> PyTree:
        return with_part(rest, self.names, part)


class Gibbs(Wrapper):
    """One step updates every block of a dict position, each given the latest of the others.

    Attributes:
        updates: maps each name, or a tuple of names that move together, to a kernel or to
            `draw(key, position)`. That gives an exact draw of the block from its conditional: one
            value, or a dict for a tuple of names. It sees and gives constrained values.
        order: "fixed" for that of `updates`, or "random" for a new one at each step.
    """

    updates: Any
    order: str = static(default="fixed")
    blocks: tuple[Names, ...] = dataclasses.field(init=False, metadata={"static": True})
    # Each block's dimension, which `prepare` fills in.
    sizes: tuple[int, ...] = dataclasses.field(init=False, metadata={"static": True})
    # With only exact draws, whether there is a target to test them against; otherwise None.
    has_target: Any = dataclasses.field(init=False, repr=False, compare=False)
    is_memoryless = True

    def __post_init__(self) -> None:
        as_choice("order", self.order, ("fixed", "random"))
        if not isinstance(self.updates, Mapping) or not self.updates:
            raise TypeError("updates must be a dict from names to kernels or draw(key, position).")
        for names, update in self.updates.items():
            if isinstance(update, Kernel):
                require_nestable(f"The kernel of {names!r}", update, is_tempered=False)
                if type(update).with_constraints not in (
                    Kernel.with_constraints,
                    Gibbs.with_constraints,
                ):
                    raise ValueError(
                        f"The kernel of {names!r} has its own with_constraints, which a block "
                        "cannot call. Give its settings in unconstrained space."
                    )
            elif isinstance(update, type) or not callable(update):
                raise TypeError(
                    f"The update of {names!r} must be a kernel, such as js.mcmc.HMC(), or a "
                    f"function draw(key, position); got {update!r}."
                )
        updates = (
            update if isinstance(update, Kernel) else ExactDraw.of(update, names)
            for names, update in self.updates.items()
        )
        blocks = tuple(self.updates)
        vars(self).update(
            blocks=blocks, updates=tuple(updates), sizes=(0,) * len(blocks), has_target=None
        )

    def replace(self, **changes: Any) -> Self:
        given = (u if isinstance(u, Kernel) else u.own for u in self.updates)
        return super().replace(**{"updates": dict(zip(self.blocks, given, strict=True)), **changes})

    @property
    def needs_target(self) -> bool:
        return any(kernel.needs_target for _, kernel in self._kernels())

    @property
    def follows_target(self) -> bool:
        return all(isinstance(u, Kernel) and u.follows_target for u in self.updates)

    def with_constraints(self, target: Target) -> Self:
        self._require_match(target.centre)
        if any(not kernel.follows_target for _, kernel in self._kernels()):
            raise ValueError("List a Gibbs block's exact draws in the outer Gibbs instead.")
        updates = (u if isinstance(u, Kernel) else u.constrained(target) for u in self.updates)
        has_target = None if self.needs_target else np.bool_(target.has_density)
        return self._with(updates=tuple(updates), has_target=has_target)

    def is_drawn(self, leaf: str) -> bool:
        """Whether an exact draw updates the leaf of that name."""
        blocks = (
            b for b, u in zip(self.blocks, self.updates, strict=True) if not isinstance(u, Kernel)
        )
        names = (
            name for block in blocks for name in (block if isinstance(block, tuple) else [block])
        )
        return any(f"{leaf}.".startswith(f"{name}.") for name in names)

    def prepare(self, target: TracedFunction, position: PyTree) -> Self:
        self._require_match(position)

        def prepared(names: Names, update: Any) -> Any:
            if not isinstance(update, Kernel):
                return update.traced(position)
            part = part_of(position, names)
            rest = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), position)
            given = trace_function("target", lambda x: target(with_part(rest, names, x)), part)
            try:
                return update.prepare(given, part)
            except (TypeError, ValueError) as error:
                raise type(error)(f"In block {names!r}: {error}") from None

        sizes = tuple(dimension_of(part_of(position, names)) for names in self.blocks)
        return self._with(updates=tuple(map(prepared, self.blocks, self.updates)), sizes=sizes)

    def init(self, target: LogDensity, positions: PyTree) -> GibbsState:
        firsts = self._each(lambda names, k: k.init(*_block(target, positions, names)), self.blocks)
        return GibbsState(positions, log_densities(target, positions), firsts)

    def init_tuning(self, state: GibbsState) -> tuple[Any, ...]:
        return self._each(lambda first, kernel: kernel.init_tuning(first), state.firsts)

    def noise(self, key: Array, state: GibbsState) -> tuple[Any, ...]:
        order_key, *keys, trial_key = random.split(key, len(self.updates) + 2)
        noises = tuple(
            update.noise(key, first) if isinstance(update, Kernel) else key
            for update, key, first in zip(self.updates, keys, state.firsts, strict=True)
        )
        ranks = random.uniform(order_key, len(keys)) if self.order == "random" else None
        return noises, ranks, trial_key

    def move(
        self, noise: tuple[Any, ...], target: LogDensity, state: GibbsState, tuning: Any
    ) -> tuple[GibbsState, GibbsInfo]:
        noises, ranks, trial_key = noise

        def update_block(index: int, position: PyTree, moves: tuple) -> tuple[PyTree, tuple]:
            update, names = self.updates[index], self.blocks[index]
            if isinstance(update, Kernel):
                given, part = _block(target, position, names)
                moved = update.move(noises[index], given, update.init(given, part), tuning[index])
                position = with_part(position, names, moved[0].position)
            else:
                position, is_kept = update.apply(noises[index], position)
                moved = None, Info(is_kept.astype(state.log_density.dtype), None)
            return position, (*moves[:index], moved, *moves[index + 1 :])

        sweep = [functools.partial(update_block, index) for index in range(len(noises))]

        def in_turn() -> tuple[PyTree, tuple]:
            return functools.reduce(
                lambda at, f: f(*at), sweep, (state.position, (None,) * len(sweep))
            )

        if ranks is None:
            position, moves = in_turn()
        else:
            blank, order = jax.tree.map(jnp.zeros_like, jax.eval_shape(in_turn)[1]), ranks.argsort()
            position, moves = lax.fori_loop(
                0,
                len(sweep),
                lambda i, at: lax.switch(order[i], sweep, *at),
                (state.position, blank),
            )
        state = GibbsState(position, log_densities(target, position), state.firsts)
        is_due = True if self.has_target is None else self.has_target
        flows = trial_flows(trial_key, target, state, is_due) if self._has_own_moves() else None
        infos = [info for _, info in moves]
        rates = [info.acceptance for info in infos]
        flags = [info.diverged for info in infos if info.diverged is not None]
        diverged = functools.reduce(jnp.logical_or, flags) if flags else None
        return state, GibbsInfo(functools.reduce(jnp.minimum, rates), diverged, moves, flows)

    def adapt(self, tuning: Any, state: GibbsState, info: GibbsInfo, progress: Array) -> Any:
        return self._each(lambda own, move, k: k.adapt(own, *move, progress), tuning, info.moves)

    def refresh(self, tuning: Any) -> Any:
        return self._each(lambda own, kernel: kernel.refresh(own), tuning)

    def restart(self, state: GibbsState, earlier: Array) -> GibbsState:
        """Whole chains move, by the rule of a block that has its own."""
        own = (k.restart for _, k in self._kernels() if type(k).restart is not Kernel.restart)
        return next(own, super().restart)(state, earlier)

    def check(self, state: GibbsState) -> tuple[Problem, ...]:
        checks = self._each(lambda first, kernel: kernel.check(first), state.firsts)
        return tuple(
            problem.replace(message=_in_block(names) + problem.message)
            for names, problems in zip(self.blocks, checks, strict=True)
            for problem in problems or ()
        )

    def tally(self, state: GibbsState, info: GibbsInfo) -> Any:
        is_lost = state.log_density == -jnp.inf
        return None if info.flows is None else (is_lost.astype(np.int32), info.flows)

    def report(self, tuning: Any, totals: Any) -> Report:
        if totals is None:
            return Report({}, ())
        num_lost, flows = totals
        lost = doubtful(
            num_lost.any(),
            "A draw led to a position where the target's density is zero or NaN, so it is not "
            "from the target's conditional.",
        )
        advice = (
            "Unless the chains have not mixed, a draw is not from the target's conditional, or a "
            "proposal's density is wrong. Check that block first, and then those that it reads."
        )
        return Report({}, (lost, flows.imbalance(advice)))

    def _has_own_moves(self) -> bool:
        """Whether the user wrote a move that could be wrong for the target."""
        return any(
            update._has_own_moves()
            if isinstance(update, Gibbs)
            else isinstance(update, ExactDraw | MetropolisHastings)
            for update in self.updates
        )

    def _least_warmup(self, dimension: int) -> int:
        return _DRAWS_WARMUP

    def _kernels(self, dimension: int = 0) -> list[tuple[int, Kernel]]:
        pairs = zip(self.sizes, self.updates, strict=True)
        return [(size, update) for size, update in pairs if isinstance(update, Kernel)]

    def _each(self, function: Callable[..., Any], *parts: tuple[Any, ...]) -> tuple[Any, ...]:
        """`function(*its parts, kernel)` for each block that has a kernel, and None for a draw."""
        rows = zip(*parts, self.updates, strict=True)
        return tuple(function(*row) if isinstance(row[-1], Kernel) else None for row in rows)

    def _require_match(self, position: PyTree) -> None:
        if not isinstance(position, dict):
            raise TypeError("Gibbs needs a position that is a dict from names to values.")
        named = [
            n for names in self.blocks for n in (names if isinstance(names, tuple) else [names])
        ]
        if unknown := [name for name in named if name not in position]:
            raise ValueError(
                f"updates names {unknown}, but the position has {list(position)}. A NumPyro "
                "model's discrete sites are not among them, as they are summed out."
            )
        if idle := [name for name in position if name not in named]:
            raise ValueError(
                f"No block updates {idle}. Add an update, or leave what is fixed out of init."
            )


def _in_block(names: Names) -> str:
    """The start of a format string."""
    return f"In block {names!r}: ".replace("{", "{{").replace("}", "}}")


def _block(target: LogDensity, position: PyTree, names: Names) -> tuple[BatchedTarget, PyTree]:
    """A block's target given the rest, and its positions."""
    return BatchedTarget.of(target).given(position, _Join(names)), part_of(position, names)
