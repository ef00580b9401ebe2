"""`trace` and `ranks`: a panel for each quantity, with every chain in it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsample.plot import _axes
from jaxsample.plot._axes import ALARM, DARK, MAIN
from jaxsample.plot._comparison import Comparison
from jaxsample.plot._draws import Draws, read_chains
from jaxsample.plot._quantities import Names, is_whole

MOST_PANELS = 12
# Up to this many chains each get a colour; beyond it, this many odd ones get a line.
_FEW_CHAINS, _MOST_ODD = 8, 32
_COLUMNS, _ROWS, _MOST_VERTICES = 200, 80, 4000
# Draws this many times farther from zero than the quartiles would flatten a linear axis.
_HEAVY = 50


def trace(draws: Any, names: Names = None, *, ax: Any = None) -> Any:
    """Each quantity against the draw's number.

    Up to eight chains are lines. More are shaded by how many pass through each spot, with one
    typical chain on top, and in red those that are stuck or stray. Very heavy tails get an axis
    that is linear near zero and logarithmic beyond.

    Args:
        draws: an `mcmc.Result`, or a pytree of arrays shaped chain x draw x ....
        names: such as "mu", "w[3]" or ["mu", "w"]; by default all, up to twelve.
        ax: axes, one for each quantity.

    Returns:
        The axes: an array of them for several quantities.
    """
    return _panels(_trace, read_chains(draws, names, MOST_PANELS), ax)


def ranks(draws: Any, names: Names = None, *, ax: Any = None) -> Any:
    """For each chain, the distribution of its draws' ranks among all draws, less the uniform.

    Chains that agree stay near zero. One that is too low arches upwards, one too high sags, and
    one stuck in the middle zigzags. Independent draws stay between the dashed lines 99 times in
    100; slow mixing alone also crosses them. Arguments and the return value are as for `trace`.
    """
    chains = read_chains(draws, names, MOST_PANELS)
    if len(next(iter(chains.columns.values()))) < 2:
        raise ValueError("ranks compares chains, and needs two or more. Use js.plot.trace for one.")
    return _panels(_ranks, chains, ax)


def _panels(draw: Callable[[Any, str, np.ndarray], None], chains: Draws, ax: Any) -> Any:
    count = len(chains.columns)
    columns = 1 if count <= 3 or ax is not None else 2
    rows = -(-count // columns)
    grid = _axes.axes_grid(ax, rows, columns, (3 + 4 * columns, 1 + 2 * rows)).ravel()
    for spare in grid[count:]:
        spare.remove()
    for panel, (name, values) in zip(grid, chains.columns.items(), strict=False):
        draw(panel, _axes.literal(name), values)
    _axes.annotate(grid[0], chains.notes, at_foot=True)
    return grid[0] if count == 1 else grid[:count]


def _trace(ax: Any, name: str, chains: np.ndarray) -> None:
    width = abs(np.quantile(chains, [0.25, 0.75])).max()
    if 0 < _HEAVY * width < abs(chains).max():
        ax.set_yscale("asinh", linear_width=10 ** np.rint(np.log10(width)))
        ax.tick_params(which="minor", left=False)
    # A line through one point is invisible.
    marker = "." if chains.shape[1] == 1 else ""
    if len(chains) <= _FEW_CHAINS:
        for index, chain in enumerate(chains):
            ax.plot(
                *_outline(chain), marker + "-", linewidth=0.7, alpha=0.8, label=f"chain {index}"
            )
    else:
        _shade(ax, chains)
        comparison = Comparison.of(chains)
        typical = _outline(chains[comparison.typical])
        ax.plot(*typical, color=DARK, linewidth=0.5, label=f"1 of {len(chains):,} chains")
        for place, index in enumerate(comparison.odd[:_MOST_ODD]):
            label = None if place else comparison.odd_label()
            ax.plot(*_outline(chains[index]), color=ALARM, linewidth=1.1, label=label)
    ax.set(xlabel="draw", ylabel=name, xlim=(-0.5, chains.shape[1] - 0.5))
    # Room for the legend, and for a chain at the very edge.
    ax.use_sticky_edges = False
    ax.set_ymargin(0.17)
    _axes.legend(ax, ncols=4)


def _shade(ax: Any, chains: np.ndarray) -> None:
    length, scale = chains.shape[1], ax.yaxis.get_transform()
    lowest, highest = chains.min(), chains.max()
    if lowest == highest or (highest - lowest < _ROWS and is_whole(chains)):
        edges = np.arange(highest - lowest + 2) + lowest - 0.5
    else:
        ends = scale.transform(np.array([lowest, highest]))
        edges = scale.inverted().transform(np.linspace(ends[0], ends[1], _ROWS + 1))
        edges[[0, -1]] = lowest, highest
    steps = np.linspace(0, length, min(length, _COLUMNS) + 1).astype(int)
    blocks = np.split(chains, steps[1:-1], axis=1)
    shares = np.array([np.histogram(block, edges)[0] / block.size for block in blocks]).T
    ax.pcolormesh(
        steps - 0.5,
        edges,
        np.ma.masked_equal(shares, 0),
        cmap=_axes.shades("#cfe2f3", "#5b9bd0"),
        norm=_axes.matplotlib("colors").PowerNorm(0.5, vmin=0),
        rasterized=True,
    )


def _outline(chain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long chain by the extremes of each stretch of it, as thinning would lose the spikes."""
    steps = np.arange(len(chain))
    if len(chain) > _MOST_VERTICES:
        parts = np.array_split(steps, _MOST_VERTICES // 2)
        steps = np.unique([part[[chain[part].argmin(), chain[part].argmax()]] for part in parts])
    return steps, chain[steps]


def _ranks(ax: Any, name: str, chains: np.ndarray) -> None:
    comparison = Comparison.of(chains)
    curves = np.stack(np.broadcast_arrays(comparison.ranks, comparison.gaps), -1)
    if len(chains) <= _FEW_CHAINS:
        for index, curve in enumerate(curves):
            ax.plot(*curve.T, linewidth=1.1, label=f"chain {index}")
    else:
        lines = _axes.matplotlib("collections").LineCollection
        alpha = float(np.clip(4 / len(chains) ** 0.5, 0.2, 0.8))
        ax.add_collection(lines(curves, color=MAIN, linewidth=0.5, alpha=alpha, rasterized=True))
        if len(comparison.odd):
            odd, label = curves[comparison.odd], comparison.odd_label()
            ax.add_collection(lines(odd, color=ALARM, linewidth=1.1, label=label))
    bound = min(comparison.bound, 1)
    ax.hlines([-bound, bound], 0, 1, "0.3", "dashed", linewidth=0.8, label="if independent")
    reach = max(bound, float(abs(comparison.gaps).max()))
    ax.set(
        xlabel=f"rank of {name}, in {len(chains):,} chains",
        ylabel="excess share below",
        xlim=(0, 1),
    )
    ax.set_ylim(-1.3 * reach, 1.6 * reach)
    _axes.legend(ax, ncols=5)
    if np.ptp(chains) == 0:
        _axes.annotate(ax, [f"every draw is {chains[0, 0]:.5g}, so ranks say nothing"])
