"""The table of estimates and diagnostics."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxsample._core.arguments import as_count, require
from jaxsample._core.numerics.float64 import keeps_float64
from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.report.names import leaves_of, names_of
from jaxsample._core.report.tables import format_table
from jaxsample._core.struct import Struct, static
from jaxsample._core.trees import count_rows
from jaxsample.diagnostics._dependence import design_effect
from jaxsample.diagnostics._ess import FEWEST_DRAWS, effective_size, mean_error, tail_ess
from jaxsample.diagnostics._quantities import (
    Chains,
    as_draws,
    split_chains,
    standardise,
    tabulate,
)
from jaxsample.diagnostics._ranks import folded_scores, normal_scores, quantile, sort
from jaxsample.diagnostics._rhat import (
    nested_scale_reduction,
    scale_reduction,
    split_membership,
)

_LAYOUT = {
    "mean": ("mean", "#.4g"),
    "sd": ("sd", "#.4g"),
    "lower": ("2.5%", "#.4g"),
    "upper": ("97.5%", "#.4g"),
    "mcse": ("MCSE", "#.2g"),
    "ess_mean": ("ESS", ".0f"),
    "ess_bulk": ("ESS bulk", ".0f"),
    "ess_tail": ("ESS tail", ".0f"),
    "rhat": ("R-hat", ".3f"),
    "nested_rhat": ("nested R-hat", ".3f"),
}
_SHORT_CHAINS = (
    f"\nWith under {FEWEST_DRAWS} draws per chain, MCSE and ESS here are unreliable, and with "
    "under 4 they are undefined. A result's verdict compares the chains' means instead."
)


class Summary(Struct):
    """One entry per scalar quantity in each field; it prints as a table.

    `lower` and `upper` bound the central 95% interval, and `mcse` is the error of the mean.
    `summary["beta[0]"]` is one row, as a dict. A summary of running moments has `ess_mean` in
    place of the interval and the other two ESS.
    """

    names: tuple[str, ...] = static()
    num_draws: int | None = static()
    mean: Array
    sd: Array
    mcse: Array
    rhat: Array
    lower: Any = None
    upper: Any = None
    ess_bulk: Any = None
    ess_tail: Any = None
    ess_mean: Any = None
    nested_rhat: Any = None

    def to_dict(self) -> dict[str, np.ndarray]:
        """The columns, as `pandas.DataFrame(summary.to_dict(), index=summary.names)` takes them."""
        columns = {field: getattr(self, field) for field in _LAYOUT}
        return {field: np.asarray(data) for field, data in columns.items() if data is not None}

    def __getitem__(self, name: str) -> dict[str, float]:
        if name not in self.names:
            raise KeyError(f"No quantity is called {name!r}; the names begin {self.names[:5]}.")
        row = self.names.index(name)
        return {field: float(column[row]) for field, column in self.to_dict().items()}

    def _places(self) -> list[str]:
        """Formats with the digits to tell a quantity's values apart, if it is far from zero."""
        mean, sd = np.asarray(self.mean), np.asarray(self.sd)
        with np.errstate(all="ignore"):
            needed = np.nan_to_num(np.log10(abs(mean) / sd), posinf=0, neginf=0) + 3
        return [f"#.{int(x)}g" for x in np.clip(needed, 4, np.finfo(mean.dtype).precision)]

    def __repr__(self) -> str:
        if np.ndim(self.mean) != 1:
            return f"Summary of runs of shape {np.shape(self.mean)[:-1]}"
        columns = {"": list(self.names)}
        for field, values in self.to_dict().items():
            heading, spec = _LAYOUT[field]
            specs = self._places() if field in ("mean", "lower", "upper") else [spec] * len(values)
            columns[heading] = [text.rstrip(".") for text in map(format, values, specs)]
        if self.num_draws is not None and self.num_draws < FEWEST_DRAWS:
            return format_table(columns) + _SHORT_CHAINS
        return format_table(columns)


@keeps_float64
def summary(
    draws: PyTree, superchains: ArrayLike | None = None, num_groups: int | None = None
) -> Summary:
    """Mean, sd, 95% interval, MCSE, ESS and R-hat; with `superchains`, nested R-hat too.

    With fewer than four draws per chain, the diagnostics are NaN. With `num_groups`, chains with
    the same index modulo that may depend on each other, and MCSE and ESS allow for it.
    """
    draws = as_draws(draws, minimum=1)
    num_chains = count_rows(draws)
    num_groups = num_chains if num_groups is None else as_count("num_groups", num_groups)
    require(num_chains % num_groups == 0, f"num_groups must divide the {num_chains} chains.")
    membership = None if superchains is None else split_membership(superchains, draws)
    num_draws = jax.tree.leaves(draws)[0].shape[1]
    columns = jax.device_put(tabulate(_row, draws, membership, num_groups=num_groups))
    return Summary(tuple(names_of(leaves_of(draws))), num_draws, **columns)


def _row(
    chains: Chains, membership: Float[Array, "superchain half_chain"] | None, num_groups: int
) -> dict[str, Array]:
    xp = namespace_of(chains)
    deviations, mean, unit = standardise(chains)
    ordered = sort(chains)
    row = {
        "mean": mean,
        "sd": unit * deviations.std(ddof=1),
        "lower": quantile(ordered, 0.025),
        "upper": quantile(ordered, 0.975),
    }
    row = {name: xp.where(xp.isnan(chains).any(), xp.nan, value) for name, value in row.items()}
    if chains.shape[1] < 4:
        return row | dict.fromkeys(("mcse", "ess_bulk", "ess_tail", "rhat"), xp.array(xp.nan))
    row |= {"mcse": mean_error(chains), "ess_tail": tail_ess(chains, ordered)}
    halves = split_chains(chains)
    ordered = ordered if halves.size == chains.size else sort(halves)
    bulk, folded = normal_scores(halves, ordered), folded_scores(halves, ordered)
    row["ess_bulk"] = effective_size(bulk)
    row["rhat"] = xp.maximum(scale_reduction(bulk), scale_reduction(folded))
    effect = design_effect(deviations, num_groups)
    row |= {name: row[name] / effect for name in ("ess_bulk", "ess_tail")}
    row["mcse"] *= xp.sqrt(effect)
    if membership is not None:
        row["nested_rhat"] = xp.maximum(
            nested_scale_reduction(bulk, membership), nested_scale_reduction(folded, membership)
        )
    return row
