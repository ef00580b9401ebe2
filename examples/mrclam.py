"""One robot's files from the UTIAS MRCLAM data set (Leung, Halpern, Barfoot and Liu, 2011)."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from robot_logs import LogError, as_numbers, read_fields, read_rows

RATE = 10
_LONGEST_SECONDS = 24 * 3600
# The robots obey a command about this many seconds late.
_COMMAND_DELAY = 0.2
# After this many seconds with no new command, what the robot did is unknown.
_LONGEST_HOLD = 2.0
# The camera reports depth along its axis, and overstates it by about this factor.
_DEPTH_SCALE = 1.03
_FEWEST_PAIRS = 200
# Subjects up to this number are robots, and the others landmarks.
_NUM_ROBOTS = 5
_ROUNDED = "the times are whole seconds. A spreadsheet rounds them so; use the original file."


class Log(NamedTuple):
    """With one row for each tick, `RATE` to a second.

    Attributes:
        times: in the log's own stamps, in float64.
        commands: the distance and the turn that were commanded since the tick before, and the
            share of that time for which the command is unknown.
        sightings: rows of (landmark's index, range, bearing), padded with NaN.
    """

    times: np.ndarray
    commands: np.ndarray
    sightings: np.ndarray
    landmarks: np.ndarray


def robots_in(folder: Path) -> list[int]:
    names = (re.fullmatch(r"Robot(\d+)_Odometry\.dat", path.name) for path in folder.glob("*"))
    return sorted(int(name[1]) for name in names if name)


def read_log(folder: Path, robot: int) -> Log:
    odometry = _read_odometry(folder / f"Robot{robot}_Odometry.dat")
    start = odometry[0, 0]
    # Unix times lose all their detail in float32, so JAX only ever sees differences.
    stamps = odometry[:, 0] - start
    ticks = np.arange(int(stamps[-1] * RATE + 1e-3) + 1) / RATE
    durations = np.diff(stamps)[:, None]
    guess = [np.median(odometry[:, 1]), 0, RATE]
    rates = np.where(durations > _LONGEST_HOLD, guess, np.pad(odometry[:-1, 1:], ((0, 0), (0, 1))))
    totals = np.cumsum(np.vstack([[0, 0, 0], rates * durations]), axis=0)

    def commanded(times: np.ndarray) -> np.ndarray:
        return np.stack([np.interp(times - _COMMAND_DELAY, stamps, part) for part in totals.T], 1)

    landmarks, index_of = _read_landmarks(folder)
    path = folder / f"Robot{robot}_Measurement.dat"
    times, barcodes, depths, bearings = _read_sightings(path).T
    # Other robots have barcodes too, and some barcodes are misread.
    indices = np.array([index_of.get(barcode, np.nan) for barcode in barcodes])
    nearest = np.round((times - start) * RATE)
    is_used = ~np.isnan(indices) & (nearest >= 0) & (nearest < len(ticks))
    if not is_used.any():
        raise LogError(
            f"{path} holds no landmark's barcode during the odometry's times. Its columns must be "
            "time, barcode, range and bearing."
        )
    print(f"{is_used.sum():,} of {len(is_used):,} sightings are of a landmark's barcode.")
    ranges = depths / (_DEPTH_SCALE * np.cos(bearings))
    bearings += (commanded(times - start) - commanded(nearest / RATE))[:, 1]
    rows = np.stack([indices, ranges, bearings], 1)
    sightings = _by_tick(rows[is_used], nearest[is_used].astype(int), len(ticks))
    sightings[..., 1] /= _range_scale(sightings, landmarks)
    return Log(
        times=start + ticks,
        commands=np.diff(commanded(ticks), axis=0, prepend=0),
        sightings=sightings,
        landmarks=landmarks,
    )


def _range_scale(sightings: np.ndarray, landmarks: np.ndarray) -> float:
    """This camera's own error, from how far apart it sees two landmarks at once."""
    indices, ranges, bearings = np.moveaxis(sightings, -1, 0)
    places = (
        ranges * np.exp(1j * bearings),
        (landmarks @ [1, 1j])[np.nan_to_num(indices).astype(int)],
    )
    seen, true = (abs(place[:, 1:] - place[:, :-1]) for place in places)
    is_pair = np.isfinite(seen) & (true > 1)
    return np.median(seen[is_pair] / true[is_pair]) if is_pair.sum() >= _FEWEST_PAIRS else 1.0


def _read_sightings(path: Path) -> np.ndarray:
    rows = read_rows(path, 4)
    times, _, depths, bearings = rows.T
    if np.mean((depths <= 0) | (abs(bearings) > np.pi / 2)) > 0.5:
        raise LogError(
            f"{path}: most sightings are behind the camera. Its columns must be time, barcode, "
            "range in metres and bearing in radians."
        )
    if _are_rounded(times):
        print(f"{path}: {_ROUNDED}", file=sys.stderr)
    return rows


def _are_rounded(times: np.ndarray) -> bool:
    return bool((times % 1 == 0).all()) and len(np.unique(times)) < len(times) / 2


def _read_odometry(path: Path) -> np.ndarray:
    rows = read_rows(path, 3)
    if _are_rounded(rows[:, 0]):
        raise LogError(f"{path}: {_ROUNDED}")

    def at(index: int) -> str:
        place, fields = list(read_fields(path))[index]
        return f"{place}: the time {fields[0]}"

    distances, steps = (
        abs(rows[:, 0] - np.median(rows[:, 0])),
        np.diff(rows[:, 0], prepend=rows[0, 0]),
    )
    if distances.max() > _LONGEST_SECONDS / 2:
        raise LogError(f"{at(distances.argmax())} is over 12 hours from the log's middle.")
    if steps.min() < -_LONGEST_HOLD:
        raise LogError(
            f"{at(steps.argmin())} is {-steps.min():.1f} s before that of the line above."
        )
    if steps.max() > _LONGEST_HOLD:
        print(f"{at(steps.argmax())} ends a gap of {steps.max():.1f} s.", file=sys.stderr)
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _read_landmarks(folder: Path) -> tuple[np.ndarray, dict[float, int]]:
    """Their positions, and each one's index by its barcode."""
    landmarks = _read_by_key(folder / "Landmark_Groundtruth.dat", 5, 0, "subject")
    barcodes = _read_by_key(folder / "Barcodes.dat", 2, 1, "barcode")
    index = {subject: place for place, subject in enumerate(landmarks)}
    index_of = {
        barcode: index[subject] for subject, barcode in barcodes.values() if subject in index
    }
    subjects = {subject for subject, _ in barcodes.values()}
    if len(subjects & index.keys()) < len(index) / 2:
        raise LogError(
            f"Most subjects of Landmark_Groundtruth.dat are not in {folder / 'Barcodes.dat'}. The "
            "first column of both must be the subject's number."
        )
    if unmatched := [f"{each:g}" for each in sorted(subjects ^ index.keys()) if each > _NUM_ROBOTS]:
        print(
            f"Subjects {', '.join(unmatched)} are in only one of Barcodes.dat and "
            "Landmark_Groundtruth.dat, so they are not used.",
            file=sys.stderr,
        )
    return np.array([row[1:3] for row in landmarks.values()]), index_of


def _read_by_key(path: Path, num_columns: int, column: int, name: str) -> dict[float, list[float]]:
    rows: dict[float, list[float]] = {}
    for place, fields in read_fields(path):
        row = as_numbers(place, fields, num_columns)
        if rows.setdefault(row[column], row) != row:
            raise LogError(f"{place}: {name} {fields[column]} is already listed, differently.")
    if not rows:
        raise LogError(f"{path} holds no data.")
    return rows


def _by_tick(rows: np.ndarray, ticks: np.ndarray, num_ticks: int) -> np.ndarray:
    order = np.argsort(ticks, kind="stable")
    rows, ticks = rows[order], ticks[order]
    slots = np.arange(len(ticks)) - np.searchsorted(ticks, ticks)
    padded = np.full((num_ticks, slots.max() + 1, 3), np.nan)
    padded[ticks, slots] = rows
    return padded
