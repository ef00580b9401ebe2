"""Results as short text tables."""

from collections.abc import Mapping, Sequence


def format_table(columns: Mapping[str, Sequence[str]]) -> str:
    """Lay out formatted cells under their headings: the first column left, the rest right."""
    cells = [[heading, *column] for heading, column in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])])
        for name, *values in zip(*cells, strict=True)
    )
