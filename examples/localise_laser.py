"""Find a robot on a building's map from its laser scans and odometry, with no starting pose.

python examples/localise_laser.py wean.dat.gz robotdata1.log.gz [--picture laser.png]

The files are in the format of Carnegie Mellon's Wean Hall logs, gzipped or not.
"""

import argparse
import itertools
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from robot_logs import LogError, as_numbers, read_fields

import jaxsample as js

ANGLES = np.radians(np.arange(180) - 89.5)
# Readings from 81.83 m up mean that the beam did not return.
MAX_RANGE = 81.8
# The seconds by which a scan may be out of order.
_LONGEST_DELAY = 2.0
MOTION = js.robotics.OdometryMotion([0.02, 0.005, 0.02, 0.002])


def read_map(path: Path) -> tuple[np.ndarray, float]:
    """The probability that each cell is occupied, with rows along y; and their side in metres."""
    lines, resolution = read_fields(path), None
    for place, (name, *values) in lines:
        if name.endswith("resolution"):
            (resolution,) = as_numbers(place, values, 1)
        if name.startswith("global_map[0]") and resolution is not None:
            length, width = map(int, as_numbers(place, values, 2))
            break
    else:
        raise LogError(f"{path} lacks a header with a resolution, then a line 'global_map[0]:'.")
    free = np.array([as_numbers(*line, width) for line in itertools.islice(lines, length + 1)])
    if len(free) != length:
        raise LogError(f"{place}: {length} rows should follow, and {len(free)} or more do.")
    if not (free <= 1).all():
        raise LogError(f"{path} holds {free.max():g}, but a cell must be a probability, or -1.")
    return np.where(free < 0, np.nan, 1 - free).T, resolution / 100


def read_scans(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In metres: the odometry's pose and the ranges at each scan, and the laser's mount."""
    rows = []
    for place, (kind, *values) in read_fields(path):
        if kind not in ("L", "O"):
            raise LogError(f"{place}: a line must start with L or O, not {kind[:20]!r}.")
        numbers = as_numbers(place, values, 4 if kind == "O" else 7 + len(ANGLES))
        if kind == "O":
            continue
        if rows and (step := numbers[-1] - rows[-1][-1]) < -_LONGEST_DELAY:
            raise LogError(
                f"{place}: this scan is {-step:.1f} s before the last. Were logs joined?"
            )
        rows.append(numbers)
    if not rows:
        raise LogError(f"{path} holds no laser scan.")
    robot, laser, ranges, _ = np.split(np.array(rows), [3, 6, -1], axis=1)
    robot, laser = (poses * [0.01, 0.01, 1] for poses in (robot, laser))
    return robot, ranges / 100, js.robotics.odometry_controls([robot[0], laser[0]])[1]


def load(
    map_path: Path, log_path: Path
) -> tuple[js.robotics.LikelihoodField, np.ndarray, np.ndarray]:
    """The sensor, the controls and the scans."""
    odometry, scans, mount = read_scans(log_path)
    sensor = js.robotics.LikelihoodField(
        *read_map(map_path), ANGLES, MAX_RANGE, mount=mount, free_below=0.05
    )
    return sensor, js.robotics.odometry_controls(odometry), scans


def draw(sensor: js.robotics.LikelihoodField, track: js.robotics.Track, scan: np.ndarray) -> Figure:
    figure = Figure(figsize=(10, 6), layout="constrained")
    axes = figure.subplots()
    ends = sensor.beam_ends(scan, track.poses[-1])
    axes.plot(*ends.T, "g.", markersize=3, label="last scan")
    js.plot.particles(track, sensor=sensor, ax=axes)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("map", type=Path)
    parser.add_argument("log", type=Path)
    parser.add_argument("--picture", default="laser.png")
    parser.add_argument("--particles", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        sensor, controls, scans = load(options.map, options.log)
        track = js.robotics.localize(
            jax.random.key(options.seed),
            MOTION,
            sensor,
            controls,
            scans,
            num_particles=options.particles,
        )
    except (ValueError, js.SamplingError) as error:
        raise SystemExit(str(error)) from None
    print(track)
    print(track.state.clusters())
    print(f"{np.nanmean(track.fit):.0%} of the beams end within 0.3 m of a wall")
    draw(sensor, track, scans[-1]).savefig(options.picture, dpi=150)
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
