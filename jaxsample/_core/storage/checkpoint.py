"""A folder of numbered saves, each of which appears whole or not at all.

A save is `save-NNNNNN/`, with `record.json` and the Orbax checkpoints `state/` and, if there are
new ones, `draws/`. Only the last two keep their state. Orbax checks no array, so the record holds
each one's name, shape, dtype and CRC-32, and a CRC-32 of its own.

A run that the library has turned to float64 keeps its saves in `float64/`, beside the others.
Format 1 has no such folder, and its records lack `float64_reason` and `has_circles`. Before
format 3, no model was reparameterized, so no state holds a pilot. Before format 4, none holds a
transport, and records lack `transport` and `may_reparameterize`.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsample._core.extras import import_extra

FORMAT = 4
Arrays = dict[str, np.ndarray]

_SAVE, _SCRATCH = re.compile(r"save-(\d{6,})"), re.compile(r"save-[0-9a-f]{32}\.partial")


class Folder:
    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"checkpoint must be the path of a folder; got {path!r}.")
        if re.match(r"\w{2,}:/", str(path)):
            raise ValueError(f"checkpoint must be a local or mounted folder; got {path}.")
        self.path = Path(path).expanduser().resolve()
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"checkpoint must be a folder, but {self.path} is a file.")
        self._checkpointer = _checkpointer()
        names = os.listdir(self.path) if self.path.exists() else []
        self._numbers = sorted(int(match[1]) for match in map(_SAVE.fullmatch, names) if match)
        self._litter = [self.path / name for name in names if _SCRATCH.fullmatch(name)]
        self._with_state = [n for n in self._numbers if (self._save(n) / "state").exists()]

    @property
    def last(self) -> int:
        """The number of the last save; 0 if there is none."""
        return self._numbers[-1] if self._numbers else 0

    def for_float64(self) -> "Folder":
        return Folder(self.path / "float64")

    def numbers_with_draws(self) -> list[int]:
        return [number for number in self._numbers if (self._save(number) / "draws").exists()]

    def write(self, record: dict[str, Any], state: Arrays, draws: Arrays) -> None:
        scratch, number = self._scratch(), self.last + 1
        try:
            scratch.mkdir(parents=True)
            listed = {"state": _listed(state), "draws": _listed(draws)}
            for part, arrays in (("state", state), ("draws", draws)):
                # Orbax takes no empty arrays, and not every name.
                tree = {str(i): array for i, array in enumerate(arrays.values()) if array.size}
                if tree:
                    self._checkpointer.save(scratch / part, tree)
            record = {"format": FORMAT, **record, "arrays": listed}
            with open(scratch / "record.json", "w", encoding="utf-8") as file:
                json.dump(record | {"crc": _crc_of(record)}, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            _sync(scratch)
            if self._has_moved_on():
                raise OSError("its saves have changed; is another run using it?")
            # It fails if the save exists, so two runs in one folder cannot overwrite each other.
            scratch.rename(self._save(number))
            _sync(self.path)
        except Exception as error:
            shutil.rmtree(scratch, ignore_errors=True)
            raise OSError(
                f"Could not write a checkpoint to {self.path}: {error}\nEarlier saves are "
                "unharmed, and the same call resumes from the last."
            ) from error
        self._numbers.append(number)
        self._with_state.append(number)
        self._tidy()

    def read_record(self, number: int) -> dict[str, Any]:
        with self._reading(number):
            record = json.loads((self._save(number) / "record.json").read_text(encoding="utf-8"))
            version = record["format"]
            if version <= FORMAT and record.pop("crc") != _crc_of(record):
                raise ValueError("record.json has changed")
        if version > FORMAT:
            raise ValueError(
                f"The checkpoint in {self.path} has format {version}, and this jaxsample reads up "
                f"to {FORMAT}. Upgrade jaxsample."
            )
        return record

    def read_arrays(self, number: int, part: str) -> Arrays:
        listed = self.read_record(number)["arrays"][part]
        with self._reading(number):
            tree = self._checkpointer.restore(self._save(number) / part)
            arrays = {
                name: np.asarray(tree[str(i)]) if np.prod(shape) else np.empty(shape, dtype)
                for i, (name, shape, dtype, _) in enumerate(listed)
            }
            for found, wanted in zip(_listed(arrays), listed, strict=True):
                if found != wanted:
                    raise ValueError(f"{wanted[0]} has changed")
        return arrays

    @contextlib.contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            has_earlier = number == self.last and number - 1 in self._with_state
            advice = (
                "Move that save away, and the same call resumes from the one before"
                if has_earlier
                else "Restore it from a copy, or start again in another folder"
            )
            cause = (str(error).splitlines() or [""])[0][:200]
            raise ValueError(
                f"The checkpoint {self._save(number)} is damaged ({type(error).__name__}: {cause})."
                f" Nothing was changed. {advice}."
            ) from error

    def _has_moved_on(self) -> bool:
        """Whether the last save in the folder is no longer the one that this run goes on from."""
        if not self.last:
            return any(map(_SAVE.fullmatch, os.listdir(self.path)))
        return self._save(self.last + 1).exists() or not (self._save(self.last) / "state").exists()

    def _tidy(self) -> None:
        while len(self._with_state) > 2:
            number = self._with_state.pop(0)
            save = self._save(number)
            has_draws = (save / "draws").exists()
            self._litter.append(self._scratch())
            # Renamed first, so that a kill never leaves a part of a save under its own name.
            with contextlib.suppress(OSError):
                (save / "state" if has_draws else save).rename(self._litter[-1])
                if not has_draws:
                    self._numbers.remove(number)
        while self._litter:
            shutil.rmtree(self._litter.pop(), ignore_errors=True)

    def _save(self, number: int) -> Path:
        return self.path / f"save-{number:06}"

    def _scratch(self) -> Path:
        return self.path / f"save-{uuid.uuid4().hex}.partial"


def _checkpointer() -> Any:
    """One that acts for this process alone. Draws are noise, which does not compress."""
    orbax = import_extra("orbax.checkpoint", "A checkpoint")
    own = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = orbax.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return orbax.Checkpointer(handler, multiprocessing_options=alone)


def _listed(arrays: Arrays) -> list[list[Any]]:
    return [
        [name, list(x.shape), x.dtype.name, zlib.crc32(x.ravel().view(np.uint8).data)]
        for name, x in arrays.items()
    ]


def _crc_of(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _sync(folder: Path) -> None:
    """So that a rename outlasts a power cut. Not every system can sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
