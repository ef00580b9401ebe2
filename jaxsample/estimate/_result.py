"""An estimate with its standard error."""

import dataclasses
from statistics import NormalDist
from typing import Any

import jax
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.float64 import float64_note
from jaxsample._core.report.names import named_leaves
from jaxsample._core.report.problems import Checked
from jaxsample._core.report.tables import format_elements
from jaxsample._core.struct import static


class Estimate(Checked):
    """
    Attributes:
        value: shaped like the function's output.
        stderr: shaped the same. It includes the rounding that no number of samples removes.
        num_samples: how many were used, as a float, since it may pass 2**31.
        float64_reason: why the call turned to float64, or None. Its arrays are then NumPy's.
    """

    value: PyTree
    stderr: PyTree
    num_samples: Array
    _: dataclasses.KW_ONLY
    float64_reason: str | None = static(default=None)

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The ends of a confidence interval, from the normal approximation."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1; got {level}.")
        z = NormalDist().inv_cdf((1 + level) / 2)
        lower = jax.tree.map(lambda value, error: value - z * error, self.value, self.stderr)
        return lower, jax.tree.map(lambda value, error: value + z * error, self.value, self.stderr)

    def _facts(self) -> str:
        values, errors = (
            named_leaves({"f": jax.device_get(tree)}) for tree in (self.value, self.stderr)
        )
        table = format_elements({"value": (values, ".7g"), "stderr": (errors, ".2g")})
        figures = ", ".join([f"{self.num_samples:,.0f} samples", *self._figures()])
        return f"{figures}\n{table}" + float64_note(self.float64_reason)

    def _figures(self) -> list[Any]:
        return []
