"""The draws in any of the library's results, or in plain arrays."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, PyTree

from jaxsample._core.report.problems import Checked
from jaxsample.mcmc import Result
from jaxsample.plot._axes import NOT_OK
from jaxsample.plot._quantities import (
    Names,
    choose,
    leaves_by_name,
    on_host,
    require_finite,
    require_readable,
)

_FEW_EFFECTIVE = 100


class Draws(NamedTuple):
    """Finite values of each quantity, with weights that sum to 1, or None for equal ones."""

    columns: dict[str, np.ndarray]
    weights: np.ndarray | None
    notes: list[str]

    def equally_weighted(self) -> np.ndarray:
        """Quantity x draw, by systematic resampling with its offset fixed at a half."""
        table = np.stack(list(self.columns.values()))
        if self.weights is None:
            return table
        size = max(len(self.weights), 1000)
        return table[:, np.searchsorted(self.weights.cumsum(), (np.arange(size) + 0.5) / size)]


def read_chains(source: Any, names: Names, most: int) -> Draws:
    """Each column is chain x draw."""
    notes = _verdict(source)
    if isinstance(source, Checked) and not isinstance(source, Result):
        raise TypeError(f"A {type(source).__name__} has no chains. Try js.plot.histogram or pairs.")
    leaves = _leaves(_unpack(source)[0], 2)
    columns = choose(leaves, names, 2, most, "Choose some with names=.")
    for name, values in columns.items():
        require_finite(name, values)
    return Draws(columns, None, notes)


def read_samples(
    source: Any,
    names: Names,
    most: int,
    log_weights: ArrayLike | None,
    chains: bool,
    keyword: str = "names",
) -> Draws:
    """Each column is flat, with chains pooled."""
    notes = _verdict(source)
    tree, own_weights = _unpack(source)
    if own_weights is not None and log_weights is not None:
        raise ValueError("This result has weights of its own; leave log_weights out.")
    num_axes = 2 if chains or isinstance(source, Result) else 1
    leaves = _leaves(tree, num_axes)
    advice = f"Choose with {keyword}=."
    if tree is source and not chains:
        advice += " The first axis counts the draws; for chain x draw x ..., pass chains=True."
    columns = choose(leaves, names, num_axes, most, advice)
    shape = next(iter(columns.values())).shape
    weights = _weights(log_weights if own_weights is None else own_weights, shape)
    # A particle of no weight may hold anything.
    kept = slice(None) if weights is None else weights > 0
    columns = {name: values.ravel()[kept] for name, values in columns.items()}
    for name, values in columns.items():
        require_finite(name, values)
    if weights is None:
        return Draws(columns, None, notes)
    if (ess := 1 / (weights**2).sum()) < min(_FEW_EFFECTIVE, len(weights) / 10):
        notes.append(f"ESS only {ess:.0f} of {len(weights):,}")
    return Draws(columns, weights[kept], notes)


def _verdict(source: Any) -> list[str]:
    if not isinstance(source, Checked):
        return []
    require_readable("draws", source.checks)
    if np.ndim(source.ok):
        raise ValueError(
            "This result holds a batch of runs. Pick one with sweep[i], or with "
            "jax.tree.map(lambda leaf: leaf[i], result)."
        )
    return [] if source.ok else [f"{NOT_OK}: see .problems"]


def _unpack(source: Any) -> tuple[PyTree, ArrayLike | None]:
    """The draws and their log weights. By attribute, as `robotics` may not be imported here."""
    if isinstance(source, Result):
        source.require_draws("js.plot")
        return source.draws, None
    holder = getattr(source, "state", source) if isinstance(source, Checked) else source
    if hasattr(holder, "particles") and hasattr(holder, "log_weights"):
        if np.ndim(holder.log_weights) != 1:
            raise ValueError(
                "This holds many clouds. Pass one: particles[t], with log_weights=log_weights[t]."
            )
        return holder.particles, holder.log_weights
    if not isinstance(source, Checked):
        return source, None
    if (draws := getattr(source, "samples", getattr(source, "paths", None))) is None:
        raise ValueError(
            f"This {type(source).__name__} holds no draws. importance() keeps them with "
            "keep_samples=True, and js.plot.error draws estimates."
        )
    return draws, getattr(source, "log_weights", None)


def _leaves(tree: PyTree, num_axes: int) -> dict[str, Any]:
    leaves = leaves_by_name(tree)
    shapes = [leaf.shape for leaf in leaves.values()]
    leading = {shape[:num_axes] for shape in shapes}
    if len(leading) != 1 or len(shapes[0]) < num_axes or 0 in leading.pop():
        raise ValueError(
            f"draws must be a result, or arrays shaped {'chain x ' * (num_axes - 1)}draw x ... "
            f"with the same one or more draws in each; got {type(tree).__name__} with shapes "
            f"{shapes}.{' For a single chain, pass draws[None].' * (num_axes - 1)}"
        )
    return leaves


def _weights(log_weights: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray | None:
    if log_weights is None:
        return None
    logs = on_host("log_weights", log_weights)
    if logs.shape != shape:
        raise ValueError(f"log_weights must have shape {shape}, like the draws; got {logs.shape}.")
    if not np.isfinite(logs.max()):
        raise ValueError("log_weights must hold no NaN or +inf, and must not all be -inf.")
    if logs.size > 2 and logs.min() >= 0 and abs(logs.sum() - 1) < 1e-4:
        raise ValueError("log_weights sum to 1, as plain weights do. Pass their logarithms.")
    weights = np.exp(logs - logs.max()).ravel()
    return weights / weights.sum()
