"""A user's CSV file as numeric predictors and a 0/1 outcome."""

import csv
import unicodedata
from collections.abc import Iterator

import numpy as np
import pandas as pd

_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_MOST_CATEGORIES = 12
# Not "NA" or "none", which name places and choices too. Spreadsheets' errors start with "#".
_GAP = r"|\?|n/a|nan|null|#n/a|#.+[!?]|#{3,}"
# A number with grouped digits, a decimal comma, a currency or a percent sign; not 18-24 or 65+.
_FORMATTED = r"[-+\u2212($€£¥₹' ]*[.,]?\d[\d.,'\u2019 ]*[$€£¥₹%)]?"
_GROUPED_BY_POINT = r"[-+]?[1-9]\d{0,2}\.\d{3}"


class TableError(ValueError):
    """The file cannot be used; the message says why."""


def folded(text: str) -> str:
    """The same for all the ways to type a word: in any case or width, or with a full stop."""
    return unicodedata.normalize("NFKC", _tidied(text)).casefold().rstrip(".")


def read_table(path: str, outcome: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Text columns become indicators; row labels and constant columns are left out."""
    cells, separator = _read_cells(path, outcome)
    if separator != ",":
        _refuse_ambiguous_points(cells)
    labels = _numbers(cells.pop(outcome))
    if set(labels) != {0, 1}:
        raise TableError(
            f"Column {outcome!r} must hold both 0 and 1 (or no and yes), and nothing else; it has "
            f"{sorted(set(labels))[:5]}."
        )
    columns = [
        column.reset_index(drop=True)
        for name in cells
        if cells[name].nunique() > 1
        for _, column in _predictors(cells[name]).items()
        if column.nunique() > 1
    ]
    if not columns:
        raise TableError(
            f"No column beside {outcome!r} varies, so there is nothing to predict from."
        )
    return pd.concat(columns, axis=1), labels.to_numpy()


def _read_cells(path: str, required: str) -> tuple[pd.DataFrame, str]:
    """The cells, indexed by line, and their separator. The `required` column gets that spelling."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
        separator = csv.Sniffer().sniff(next(filter(str.strip, lines), ""), ",;\t| ").delimiter
    except (OSError, UnicodeError, csv.Error) as error:
        raise TableError(
            f"{path} cannot be read as a UTF-8 table with its header on the first line: {error}"
        ) from error
    rows = dict(_rows(lines, separator))
    header = rows.pop(min(rows)) if rows else []
    if folded(required) not in map(folded, header):
        raise TableError(
            f"There is no column {required!r}. The first line, which must be the header, has "
            f"{header}."
        )
    if not rows:
        raise TableError(f"{path} has no rows below its header.")
    for line, row in rows.items():
        if any(row[len(header) :]) or any(header[len(row) :]):
            raise TableError(
                f"The header has {len(header)} fields, and line {line} has {len(row)}. Name each "
                f"column, give each row all its cells, and quote cells that hold {separator!r}."
            )
    padded = [(row + [""] * len(header))[: len(header)] for row in rows.values()]
    cells = pd.DataFrame(padded, list(rows))
    columns = _named_columns(header, cells)
    columns[folded(required)].name = required
    return pd.concat(columns.values(), axis=1), separator


def _rows(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its first line."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if any(separator in cell and len(cell.splitlines()) > 1 for cell in row):
                raise csv.Error(f"one cell takes in all up to line {reader.line_num}")
            if any(cells := list(map(_tidied, row))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise TableError(
            f"There is a stray quote in line {line}: {error}. Remove it, or close it."
        ) from error


def _tidied(text: str) -> str:
    """With single spaces, composed accents, and no characters that cannot be seen."""
    visible = "".join(filter(str.isprintable, " ".join(text.split())))
    return unicodedata.normalize("NFC", visible).strip()


def _named_columns(header: list[str], cells: pd.DataFrame) -> dict[str, pd.Series]:
    """By their folded names, without empty columns and the row labels that pandas and R write."""
    columns: dict[str, pd.Series] = {}
    for name, (place, column) in zip(header, cells.items(), strict=True):
        if name and not name.startswith("Unnamed: "):
            if folded(name) in columns:
                raise TableError(f"Two columns are named {name!r}. Rename or remove one.")
            columns[folded(name)] = column.rename(name)
        elif not (filled := column[column != ""]).empty and (columns or not column.is_unique):
            raise TableError(
                f"Column {place + 1} has no name, but holds {filled.iloc[0]!r} in line "
                f"{filled.index[0]}. Name it, or remove it."
            )
    return columns


def _predictors(column: pd.Series) -> pd.DataFrame:
    words = column.map(folded)
    if _is_meant_as_numbers(words):
        return _numbers(column).to_frame()
    _refuse(column, words.str.fullmatch(_GAP), "which is a gap. Fill in or remove rows with gaps.")
    if words.nunique() > _MOST_CATEGORIES:
        raise TableError(
            f"Column {column.name!r} is text with {words.nunique()} different values, over "
            f"{_MOST_CATEGORIES}, such as {column.iloc[0]!r}. Remove it, or group its values."
        )
    usual_spellings = column.groupby(words).agg(lambda same: same.value_counts().idxmax())
    indicators = pd.get_dummies(words, drop_first=True, dtype=float)
    return indicators.rename(columns=lambda word: f"{column.name}={usual_spellings[word]}")


def _is_meant_as_numbers(words: pd.Series) -> bool:
    """Also where they are written badly, so that they are refused and not taken for categories."""
    units = words.str.extract(r"^[-+]?[\d.,]+ (\D+)$", expand=False)
    return bool(
        words.isin([*_FLAGS, "na"]).all()
        or pd.to_numeric(words, errors="coerce").notna().any()
        or words.str.fullmatch(_FORMATTED).any()
        or (units == units.iloc[0]).all()
    )


def _numbers(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    if numbers.dropna().isin([0, 1]).all():
        numbers = numbers.fillna(column.map(folded).map(_FLAGS).astype(float))
    _refuse(
        column,
        ~np.isfinite(numbers),
        "where a number is needed. Write plain numbers with a decimal point and no unit, and fill "
        "in or remove rows with gaps. If the column holds categories, name them all in words.",
    )
    return numbers


def _refuse_ambiguous_points(cells: pd.DataFrame) -> None:
    """Where commas do not separate cells, they may mark decimals, and points then thousands."""
    may_group = cells.apply(lambda column: column.str.fullmatch(_GROUPED_BY_POINT))
    is_decimal = cells.apply(lambda column: column.str.fullmatch(r"[-+]?\d*\.\d+")) & ~may_group
    for name, column in cells.items():
        # Other columns vouch only for one that is written alike throughout.
        witnesses = is_decimal if may_group[name].all() else is_decimal[name]
        if not witnesses.to_numpy().any():
            _refuse(
                column,
                may_group[name],
                "which is ambiguous: the point may mark decimals or thousands. Write thousands "
                "with no mark, or if these are decimals, save the file with commas between cells.",
            )


def _refuse(column: pd.Series, is_bad: pd.Series, reason: str) -> None:
    if is_bad.any():
        row = int(is_bad.to_numpy().argmax())
        raise TableError(
            f"Column {column.name!r} holds {column.iloc[row]!r} in data row {row + 1} (line "
            f"{column.index[row]}), {reason}"
        )
