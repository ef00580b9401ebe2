"""The draws in a checkpoint, which lie in parts, each with the draw axis first."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import PyTree

from jaxsample._core.report.names import named_leaves
from jaxsample._core.storage.checkpoint import Arrays, Folder


def read_draws(checkpoint: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The draws in a checkpoint so far, by name, each chain x draw x ....

    It needs no target, and may be called while the run goes on. Nothing has judged these draws.
    """
    folder = Folder(checkpoint)
    if (wide := folder.for_float64()).last:
        folder = wide
    if not folder.last:
        raise ValueError(f"There is no checkpoint in {folder.path}.")
    parts = list(_parts(folder, folder.read_record(folder.last)))
    if not parts:
        raise ValueError(f"The checkpoint in {folder.path} is in warm-up, or holds only moments.")
    return {
        name.removeprefix("draws."): np.moveaxis(np.concatenate([p[name] for p in parts]), -1, 0)
        for name in parts[0]
        if name.startswith("draws.")
    }


def named_rows(rows: tuple[PyTree, PyTree] | None) -> Arrays:
    """Kept values and statistics, by their names in a checkpoint."""
    parts = zip(("draws", "stats"), rows or (), strict=False)
    return {
        f"{title}.{name}": leaf
        for title, part in parts
        for name, leaf in named_leaves(part).items()
    }


def fill(rows: Arrays, folder: Folder, last_record: dict[str, Any]) -> None:
    count = 0
    for part in _parts(folder, last_record):
        size = len(next(iter(part.values())))
        for name, array in rows.items():
            array[count : count + size] = part[name]
        count += size


def _parts(folder: Folder, last_record: dict[str, Any]) -> Iterator[Arrays]:
    """In order, without those from before warm-up was started again."""
    num_warmup, count = last_record["plan"]["num_warmup"], 0
    for number in folder.numbers_with_draws():
        record = folder.read_record(number)
        first, last = record["draws"]
        if record["plan"]["num_warmup"] == num_warmup and first == count:
            yield folder.read_arrays(number, "draws")
            count = last
    if count != last_record["draws"][1]:
        raise ValueError(
            f"The checkpoint in {folder.path} is damaged: the draws after the first {count} are "
            "missing. Restore it from a copy, or start again in another folder."
        )
