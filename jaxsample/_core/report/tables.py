"""Results as short text tables."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_ROWS_SHOWN = 10


def format_table(columns: Mapping[str, Sequence[str]]) -> str:
    """Lay out formatted cells under their headings: the first column left, the rest right."""
    cells = [[heading, *column] for heading, column in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])])
        for name, *values in zip(*cells, strict=True)
    )


def format_elements(columns: Mapping[str, tuple[Mapping[str, Any], str]]) -> str:
    """A row for each of the first elements of some named arrays; a column is (arrays, format)."""
    (arrays, _), *_ = columns.values()
    places = ((name, at) for name, array in arrays.items() for at in np.ndindex(array.shape))
    shown = list(itertools.islice(places, _ROWS_SHOWN))
    cells = {"": [name + str(list(at) or "") for name, at in shown]}
    for heading, (values, form) in columns.items():
        cells[heading] = [format(values[name][at], form) for name, at in shown]
    hidden = sum(array.size for array in arrays.values()) - len(shown)
    return format_table(cells) + (f"\n... and {hidden:,} more" if hidden else "")
