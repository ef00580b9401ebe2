"""The outer shell of a public function that turns to float64 by itself."""

import functools
from collections.abc import Callable

from jaxsample._core.numerics.float64 import widened, with_enough_precision
from jaxsample._core.report.problems import Checked, announce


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
