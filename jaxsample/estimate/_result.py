"""An estimate with its standard error."""

import itertools
from statistics import NormalDist
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.problems import Checked
from jaxsample._core.table import format_table
from jaxsample.diagnostics._quantities import named_leaves

_ROWS_SHOWN = 10


class Estimate(Checked):
    """
    Attributes:
        value: shaped like the function's output.
        stderr: shaped the same. It includes the rounding that no number of samples removes.
        num_samples: how many were used, as a float, since it may pass 2**31.
    """

    value: PyTree
    stderr: PyTree
    num_samples: Array

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The ends of a confidence interval, from the normal approximation."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1; got {level}.")
        z = NormalDist().inv_cdf((1 + level) / 2)
        lower = jax.tree.map(lambda value, error: value - z * error, self.value, self.stderr)
        return lower, jax.tree.map(lambda value, error: value + z * error, self.value, self.stderr)

    def __repr__(self) -> str:
        if not is_concrete(self.checks):
            return f"{type(self).__name__}, traced"
        if np.ndim(self.ok):
            return f"{np.size(self.ok)} estimates: {int(np.sum(self.ok))} ok"
        values, errors = (
            named_leaves({"f": jax.device_get(tree)}) for tree in (self.value, self.stderr)
        )
        places = ((name, at) for name, leaf in values.items() for at in np.ndindex(leaf.shape))
        shown = list(itertools.islice(places, _ROWS_SHOWN))
        columns = {
            "": [name + str(list(at) or "") for name, at in shown],
            "value": [f"{values[name][at]:.7g}" for name, at in shown],
            "stderr": [f"{errors[name][at]:.2g}" for name, at in shown],
        }
        hidden = sum(leaf.size for leaf in values.values()) - len(shown)
        facts = ["ok" if self.ok else "NOT OK", f"{self.num_samples:,.0f} samples", *self._facts()]
        others = [f"... and {hidden:,} more"] if hidden else []
        return "\n".join([", ".join(facts), format_table(columns), *others, *self.problems])

    def _facts(self) -> list[Any]:
        return []
