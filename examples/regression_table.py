"""A user's CSV file as numeric predictors and a 0/1 outcome."""

import csv

import numpy as np
import pandas as pd

_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_MOST_CATEGORIES = 12


class TableError(ValueError):
    """The file cannot be used; the message says why."""


def read_table(path: str, outcome: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Text columns become indicators; nameless and constant columns are left out."""
    try:
        cells = pd.read_csv(
            path, sep=None, engine="python", dtype=str, na_filter=False, encoding="utf-8-sig"
        )
    except (OSError, ValueError, csv.Error) as error:
        raise TableError(
            f"{path} cannot be read as a UTF-8 table with its header on the first line: {error}"
        ) from error
    cells = cells.fillna("").rename(columns=str.strip).map(str.strip)
    cells = cells.loc[(cells != "").any(axis=1), ~cells.columns.str.match(r"Unnamed: |$")]
    if outcome not in cells:
        raise TableError(
            f"There is no column {outcome!r}. The first line, which must be the header, has "
            f"{list(cells)}."
        )
    if cells.empty:
        raise TableError(f"{path} has no rows below its header.")
    labels = _numbers(cells.pop(outcome))
    if set(labels) != {0, 1}:
        raise TableError(
            f"Column {outcome!r} must hold both 0 and 1 (or no and yes), and nothing else; it has "
            f"{sorted(set(labels))[:5]}."
        )
    columns = [_predictors(cells[name]) for name in cells if cells[name].nunique() > 1]
    if not columns:
        raise TableError(
            f"No column beside {outcome!r} varies, so there is nothing to predict from."
        )
    return pd.concat(columns, axis=1), labels.to_numpy()


def _predictors(column: pd.Series) -> pd.DataFrame:
    is_text = column.str.match(r"[^\W\d]").all() and _parse(column).isna().all()
    if not is_text:
        return _numbers(column).to_frame()
    if column.nunique() > _MOST_CATEGORIES:
        raise TableError(
            f"Column {column.name!r} is text with {column.nunique()} different values, over "
            f"{_MOST_CATEGORIES}. Remove it, or group its values."
        )
    return pd.get_dummies(column, prefix=column.name, prefix_sep="=", drop_first=True, dtype=float)


def _numbers(column: pd.Series) -> pd.Series:
    numbers = _parse(column)
    if not (bad := column[~np.isfinite(numbers)]).empty:
        raise TableError(
            f"Column {column.name!r} holds {bad.iloc[0]!r} in data row {bad.index[0] + 1}, where a "
            "number is needed. Write plain numbers with a decimal point, and fill in or remove "
            "rows with gaps."
        )
    return numbers


def _parse(column: pd.Series) -> pd.Series:
    return (
        pd.to_numeric(column, errors="coerce").fillna(column.str.lower().map(_FLAGS)).astype(float)
    )
