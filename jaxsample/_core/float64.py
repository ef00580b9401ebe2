"""Running a call again in float64, where float32 is what is wrong with its answer."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from jaxsample._core.platform import is_bare
from jaxsample._core.problems import Checked, Problem, describe

Result = TypeVar("Result", bound=Checked)

_PLATFORMS_WITH_FLOAT64 = ("cpu", "gpu")


def can_turn_to_float64() -> bool:
    """Whether float64 is off, and can be turned on for this call alone."""
    has_float64 = jax.default_backend() in _PLATFORMS_WITH_FLOAT64
    return is_bare() and has_float64 and not jax.enable_x64.value


def reason_for_float64(problems: Iterable[Problem]) -> str | None:
    """The first cause among the problems that float64 may cure, if it can be turned on."""
    if not can_turn_to_float64():
        return None
    causes = (each.replace(message=each.rounding) for each in problems if each.rounding)
    return next(iter(describe(causes)), None)


def with_enough_precision(run: Callable[[], Result]) -> Result:
    """`run()`, and if it reports rounding, `run()` again in float64.

    `run` must start from the user's own arguments, and neither warn nor raise for rounding. Its
    result needs a static field `float64_reason`.
    """
    result = run()
    reason = reason_for_float64(result.checks)
    return result if reason is None else in_float64(run, reason)


def in_float64(run: Callable[[], Result], reason: str) -> Result:
    """`run()` with float64 on. Its 64-bit arrays come back as NumPy's, which JAX cannot round."""

    def keep(leaf: Any) -> Any:
        is_wide = isinstance(leaf, jax.Array) and leaf.dtype in (np.float64, np.int64)
        return np.asarray(leaf) if is_wide and leaf.is_fully_addressable else leaf

    with jax.enable_x64():
        return jax.tree.map(keep, run()).replace(float64_reason=reason)


def widened(tree: PyTree) -> PyTree:
    """With float64 on, a user's float32 arrays as float64, so that what meets them is too."""

    def widen(leaf: Any) -> Any:
        is_narrow = (
            isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.dtype == "float32"
        )
        return leaf.astype(np.float64) if is_narrow else leaf

    return jax.tree.map(widen, tree)
