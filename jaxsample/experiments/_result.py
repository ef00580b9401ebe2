"""What `sweep` returns."""

import operator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.numerics.float64 import float64_note, kept_wide, precision_of
from jaxsample._core.report.problems import Checked, blank_if, is_invalid
from jaxsample._core.struct import static
from jaxsample._core.tracing.functions import TracedFunction, evaluate
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.diagnostics import Summary, summary
from jaxsample.mcmc import Moments, Result
from jaxsample.mcmc._shared import unwrapped

_MOST_SHOWN = 3


class Sweep(Checked):
    """A fit of each data set. `ok` has a flag for each, and `sweep[i]` is one's `mcmc.Result`.

    Attributes:
        fits: all the results in one, with the data sets on the first axis of every array.
        num_warmup, thin: for each data set, as those that failed their checks ran for longer.
        float64_reason: why the fits were made in float64, if the library chose that.
    """

    fits: Result
    num_warmup: Array
    thin: Array
    datasets: PyTree
    job_for: TracedFunction
    float64_reason: str | None = static(default=None)

    @property
    def draws(self) -> PyTree:
        """Each leaf is data set x chain x draw x ...."""
        return self.fits.draws

    @property
    def moments(self) -> Moments | None:
        """With `store="moments"`, those of every fit."""
        return self.fits.moments

    def __len__(self) -> int:
        return len(self.thin)

    def __getitem__(self, index: int) -> Result:
        at = range(len(self))[operator.index(index)]
        fit, dataset = jax.tree.map(lambda leaf: leaf[at], (self.fits, self.datasets))
        with precision_of(self.float64_reason):
            source = kept_wide(evaluate(self.job_for, dataset).target.source)
        return fit.replace(
            source=source,
            float64_reason=self.float64_reason,
            num_warmup=int(self.num_warmup[at]),
            thin=int(self.thin[at]),
        )

    def summary(self) -> Summary:
        """Each of its columns is data set x quantity."""
        with precision_of(self.float64_reason):
            return kept_wide(_summaries(self.fits))

    def to_dict(self) -> dict[str, Any]:
        """A row for each data set and quantity, as `pandas.DataFrame` takes them."""
        table = self.summary()
        count = len(table.names)
        return {
            "dataset": np.repeat(np.arange(len(self)), count),
            "quantity": np.tile(table.names, len(self)),
            **{name: column.ravel() for name, column in table.to_dict().items()},
            "ok": np.repeat(self.ok, count),
        }

    def __repr__(self) -> str:
        if not is_concrete(self.checks) or np.ndim(self.thin) != 1:
            return "Sweep, traced or mapped"
        sizes = f"{self.fits.num_chains} chains x {self.fits.num_draws} draws"
        sizes += float64_note(self.float64_reason)
        return "\n".join(
            [f"{int(np.sum(self.ok)):,} of {len(self):,} fits ok; {sizes}", *first_problems(self)]
        )


def first_problems(sweep: Sweep) -> list[str]:
    """The chief problem of each of the first data sets that have any."""
    failed, checks = np.flatnonzero(~np.asarray(sweep.ok)), jax.device_get(sweep.checks)
    lines = [
        f"Run [{at}]: {Checked(jax.tree.map(lambda x, at=at: x[at], checks)).problems[0]}"
        for at in failed[:_MOST_SHOWN]
    ]
    hidden = len(failed) - len(lines)
    return lines + [f"... and {hidden:,} more; see .ok and .problems"] * (hidden > 0)


@tuned_jit()
def _summaries(fits: Result) -> Summary:
    def of_one(stored: tuple[PyTree, Moments | None]) -> Summary:
        draws, moments = stored
        if moments:
            return moments.summary()
        return summary(unwrapped(draws, fits.angles), fits.superchains, fits.num_groups)

    tables = jax.lax.map(of_one, (fits.draws, fits.moments))
    # Blanked integers and masks would have a mean of -1 or 0.
    return blank_if(is_invalid(fits.checks)[:, None], tables)
