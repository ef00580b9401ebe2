"""Running a call again in float64, where float32 is what is wrong with its answer."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxsample._core.numerics.narrowing import NeedsFloat64, rounding_errors
from jaxsample._core.ordered import map_in_order
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import Checked, Problem, announce, describe

_PLATFORMS_WITH_FLOAT64 = ("cpu", "gpu")
_DRAWS_SEEN, _MOST_BLUR = 32, 1e-4
_WIDER: dict[Any, Any] = {np.dtype(np.float32): np.float64, np.dtype(np.int32): np.int64}
_REASON = contextvars.ContextVar[str | None]("reason", default=None)


def can_turn_to_float64() -> bool:
    """Whether float64 is off, and can be turned on for this call alone."""
    has_float64 = jax.default_backend() in _PLATFORMS_WITH_FLOAT64
    return is_eager() and has_float64 and not jax.enable_x64.value


def reason_for_float64(problems: Iterable[Problem]) -> str | None:
    """The first cause among the problems that float64 may cure, if it can be turned on."""
    if not can_turn_to_float64():
        return None
    causes = (each.replace(message=each.rounding) for each in problems if each.rounding)
    return next(iter(describe(causes)), None)


def with_enough_precision[Result: Checked](run: Callable[[], Result]) -> Result:
    """`run()`, and if it reports rounding or raises `NeedsFloat64`, `run()` again in float64.

    `run` must start from the user's own arguments, and must not warn. Its result needs a static
    field `float64_reason`.
    """
    try:
        result = run()
    except NeedsFloat64 as error:
        if not can_turn_to_float64():
            raise
        reason = error.cause
    else:
        if (found := reason_for_float64(result.checks)) is None:
            return result
        try:
            return in_float64(run, found)
        except (TypeError, ValueError, jax.errors.JaxRuntimeError):
            # The user's code is tied to float32, or float64 does not fit. The report stands.
            return result
    return in_float64(run, reason)


def in_float64[Result: Checked](run: Callable[[], Result], reason: str) -> Result:
    """`run()` with float64 on, with the reason recorded."""
    with widening(reason):
        return kept_wide(run()).replace(float64_reason=reason)


@contextlib.contextmanager
def widening(reason: str = "") -> Iterator[None]:
    """Float64 on the library's own account, in which `widened` acts."""
    token = _REASON.set(reason)
    try:
        with jax.enable_x64():
            yield
    finally:
        _REASON.reset(token)


def reason_for_widening() -> str | None:
    """None outside `widening`."""
    return _REASON.get()


def is_widening() -> bool:
    return reason_for_widening() is not None


def widened(tree: PyTree) -> PyTree:
    """Inside `widening`, a user's 32-bit arrays in 64 bits, so that what meets them is too."""

    def widen(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(dtype=_WIDER.get(leaf.dtype, leaf.dtype))
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return leaf.astype(_WIDER[leaf.dtype]) if is_array and leaf.dtype in _WIDER else leaf

    return map_in_order(widen, tree) if is_widening() else tree


def kept_wide(tree: PyTree) -> PyTree:
    """With its 64-bit arrays as NumPy's. With float64 off, JAX's would round at their first use."""

    def keep(leaf: Any) -> Any:
        is_wide = isinstance(leaf, jax.Array) and leaf.dtype in (np.float64, np.int64)
        return np.asarray(leaf) if is_wide and leaf.is_fully_addressable else leaf

    return jax.tree.map(keep, tree)


def keeps_float64[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For a function of draws: it works in float64 if float32 would blur NumPy's float64 ones."""

    def is_blurred(leaf: Any) -> bool:
        if not isinstance(leaf, np.ndarray) or leaf.dtype != np.float64 or leaf.ndim < 2:
            return False
        some = leaf[:_DRAWS_SEEN, :_DRAWS_SEEN]
        with np.errstate(invalid="ignore", over="ignore"):
            errors = rounding_errors(some).max((0, 1), initial=0)
            return bool(some.size and np.any(errors > _MOST_BLUR * np.ptp(some, (0, 1))))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not (can_turn_to_float64() and any(map(is_blurred, jax.tree.leaves((args, kwargs))))):
            return function(*args, **kwargs)
        with widening():
            return kept_wide(function(*args, **kwargs))

    return call


def precision_of(reason: str | None) -> contextlib.AbstractContextManager[None]:
    """For work on something that the library made in float64 for `reason`, if there is one."""
    return contextlib.nullcontext() if reason is None else widening(reason)


def turns_to_float64[**P, Result: Checked](function: Callable[P, Result]) -> Callable[P, Result]:
    """Run it again from the user's own arguments if it reports rounding, then warn or raise."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        result = with_enough_precision(lambda: function(*widened(args), **widened(kwargs)))
        announce(result)
        return result

    return call


def float64_note(reason: str | None) -> str:
    """The end of a result's printed form."""
    return "" if reason is None else f"\nIt ran in float64. {reason}"
