"""The one way in which a sampler says that its answer is invalid or doubtful.

A problem is data: a traced flag beside a fixed message. So it passes through `jit` and `vmap`
with no host callback, and becomes text only when someone reads it.
"""

import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.report.tables import format_table
from jaxsample._core.struct import Struct, static

_ROWS_SHOWN = 8


class SamplingError(RuntimeError):
    """The result is invalid, or `check()` was called on a doubtful one."""


class SamplingWarning(UserWarning):
    """The result is doubtful; its outputs are kept."""


class Problem(Struct):
    """One check's outcome. `message` is a format string over `details`.

    Attributes:
        rounding: for a problem that float64 may cure, the part of `message` that gives the cause.
    """

    occurred: Array
    details: dict[str, Any]
    message: str = static()
    invalidates: bool = static()
    rounding: str | None = static(default=None)

    def describe(self) -> list[str]:
        """The message if the problem occurred; under `vmap`, one for each run that it hit."""
        host = jax.device_get(self)
        messages = []
        for index in map(tuple, np.argwhere(host.occurred).tolist()):
            details = jax.tree.map(lambda detail, at=index: np.asarray(detail)[at], host.details)
            prefix = f"Run {list(index)}: " if index else ""
            messages.append(prefix + self.message.format(**details))
        return messages


def invalid(occurred: ArrayLike, message: str, **details: Any) -> Problem:
    """A problem that makes the outputs meaningless. `message` is formatted with `details`."""
    return Problem(_as_flag(occurred), details, message, invalidates=True)


def doubtful(occurred: ArrayLike, message: str, **details: Any) -> Problem:
    """A problem that leaves the outputs usable, but not to be trusted."""
    return Problem(_as_flag(occurred), details, message, invalidates=False)


def _as_flag(occurred: ArrayLike) -> Any:
    """One that is on the host stays there, where it will be read."""
    return namespace_of(occurred).asarray(occurred)


def unless(condition: Any, problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """The problems, which do not count where `condition` explains them."""
    return tuple(each.replace(occurred=each.occurred & ~condition) for each in problems)


def any_occurred(problems: Iterable[Problem]) -> Any:
    """Whether any of the problems occurred, on the host unless the flags are traced."""
    flags = [problem.occurred for problem in problems]
    if is_concrete(flags):
        return np.any(jax.device_get(flags), axis=0)
    return jnp.any(jnp.stack(flags), axis=0)


def is_invalid(problems: Iterable[Problem]) -> Any:
    """Whether any problem occurred that makes the outputs meaningless."""
    return any_occurred(problem for problem in problems if problem.invalidates)


def _require_readable(flags: PyTree) -> None:
    if not is_concrete(flags):
        raise TypeError(
            "Messages cannot be read under jit or vmap. Use .ok there, or return the result "
            "and read .problems outside."
        )


def describe(problems: Iterable[Problem]) -> list[str]:
    problems = list(problems)
    _require_readable(problems)
    # All at once, as each wait for a GPU takes a tenth of a millisecond.
    flags = jax.device_get([problem.occurred for problem in problems])
    hit = list(itertools.compress(problems, map(np.any, flags)))
    # What follows from an invalid result is noise, so the cause comes first.
    hit.sort(key=lambda problem: not problem.invalidates)
    return [message for problem in hit for message in problem.describe()]


def raise_if_invalid(problems: Iterable[Problem]) -> None:
    """Raise `SamplingError` for an invalid result, unless it is being traced."""
    fatal = [problem for problem in problems if problem.invalidates]
    if is_concrete(fatal) and (messages := describe(fatal)):
        raise SamplingError("\n".join(messages))


def blank_if(condition: Array, outputs: PyTree) -> PyTree:
    """Replace outputs by NaN (integers by -1, masks by False) where `condition` holds."""

    def blank(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.where(condition, jnp.nan, leaf)
        filler = False if leaf.dtype == bool else np.array(-1).astype(leaf.dtype)
        return jnp.where(condition, filler, leaf)

    return jax.tree.map(blank, outputs)


class Checked(Struct):
    """Base class of results that carry a verdict."""

    checks: tuple[Problem, ...]

    @property
    def ok(self) -> Array:
        """Whether no check failed. Under `vmap` there is one flag per run."""
        return jnp.asarray(~any_occurred(self.checks))

    @property
    def problems(self) -> list[str]:
        """What went wrong and what to do about it; empty when `ok`."""
        return describe(self.checks)

    def check(self) -> None:
        """Raise `SamplingError` unless `ok`."""
        if messages := self.problems:
            raise SamplingError("\n".join(messages))

    def __repr__(self) -> str:
        if not is_concrete(self.checks):
            return f"{type(self).__name__}, traced"
        if np.ndim(self.ok):
            return f"{type(self).__name__} of {np.size(self.ok)} runs: {int(np.sum(self.ok))} ok"
        return "\n".join([f"{'ok' if self.ok else 'NOT OK'}: {self._facts()}", *self.problems])

    def _facts(self) -> str:
        """What one run prints between its verdict and its problems."""
        return super().__repr__()


class RowChecked(Struct):
    """Base class of inner-loop results, whose rows fail one by one without raising.

    `fault` is 0 for a good row, and otherwise a key of `MESSAGES`. Only `problems` and `check`
    wait for the device.
    """

    MESSAGES: ClassVar[Mapping[int, str]]
    # The fields that it prints.
    _COLUMNS: ClassVar[tuple[str, ...]] = ()
    ok: Array
    fault: Array

    @property
    def problems(self) -> list[str]:
        """For each kind of fault, the rows that it hit and what to do; empty when all are `ok`."""
        _require_readable(self.fault)
        faults = np.asarray(self.fault)
        return [
            _name_rows(faults == fault) + self.MESSAGES[fault]
            for fault in np.unique(faults[faults != 0]).tolist()
        ]

    def check(self) -> None:
        """Raise `SamplingError` unless every row is `ok`."""
        if messages := self.problems:
            raise SamplingError("\n".join(messages))

    def __repr__(self) -> str:
        if not is_concrete(self) or not hasattr(self.ok, "__array__"):
            return super().__repr__()
        rows = [np.unravel_index(i, self.ok.shape) for i in range(min(self.ok.size, _ROWS_SHOWN))]
        columns = {"row": [",".join(map(str, row)) for row in rows]}
        for name in (*self._COLUMNS, "ok"):
            if getattr(self, name) is not None:
                values = np.asarray(getattr(self, name))
                columns[name] = [
                    np.array2string(values[row], 200, 3, threshold=12, edgeitems=5) for row in rows
                ]
        hidden = self.ok.size - len(rows)
        others = [f"... and {hidden:,} more"] if hidden else []
        return "\n".join([format_table(columns), *others, *self.problems])


def _name_rows(hit: np.ndarray) -> str:
    if not hit.ndim:
        return ""
    rows = np.argwhere(hit)
    shown = ", ".join(str(row[0] if hit.ndim == 1 else row) for row in rows[:5].tolist())
    others = f" and {len(rows) - 5:,} more" if len(rows) > 5 else ""
    return f"Row{'s' * (len(rows) > 1)} {shown}{others}: "


def announce(result: Checked, *notes: str) -> None:
    """Raise or warn as a public function does outside `jit`; do nothing under a trace."""
    if not is_concrete(result.checks):
        return
    raise_if_invalid(result.checks)
    if messages := result.problems:
        warn("\n".join([*messages, *notes]))


def warn(message: str) -> None:
    """A `SamplingWarning` that points at the user's call."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    ours = itertools.takewhile(lambda name: name.startswith("jaxsample."), modules)
    warnings.warn(message, SamplingWarning, stacklevel=1 + len(list(ours)))


def problem_in_series(
    kind: type[RowChecked], faults: Array, fault: int, invalidates: bool = False
) -> Problem:
    """One of the faults that a run's steps may report, as a problem of the whole run."""
    hits = faults == fault
    when = "At step {step}: " if invalidates else "At step {step} ({count} in all): "
    details = {"step": hits.argmax(), "count": hits.sum()}
    return Problem(hits.any(), details, when + kind.MESSAGES[fault], invalidates)


def fault_if(condition: ArrayLike, fault: int) -> Array:
    return jnp.where(condition, np.int8(fault), np.int8(0))


def first_fault(*faults: Array) -> Array:
    """Row by row, the first code that is not 0."""
    return functools.reduce(lambda first, later: jnp.where(first != 0, first, later), faults)
