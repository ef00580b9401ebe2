"""Robots' logs: lines of numbers, with a message that names the file and line of a bad one."""

import gzip
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np


class LogError(ValueError):
    """The log cannot be used; the message says why."""


def read_fields(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each line's place and fields, without blank lines and `#` comments."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            for number, line in enumerate(file, 1):
                if fields := line.partition("#")[0].split():
                    yield f"{path}, line {number}", fields
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        raise LogError(f"{path} cannot be read as UTF-8 text: {error}") from error


def as_numbers(place: str, fields: list[str], count: int) -> list[float]:
    try:
        numbers = [float(field) for field in fields]
    except ValueError:
        numbers = []
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise LogError(
            f"{place}: expected {count} finite numbers with white space between them, but found "
            f"{' '.join(fields)[:80]!r}."
        )
    return numbers


def read_rows(path: Path, num_columns: int) -> np.ndarray:
    rows = [as_numbers(place, fields, num_columns) for place, fields in read_fields(path)]
    if not rows:
        raise LogError(f"{path} holds no data.")
    return np.array(rows)
