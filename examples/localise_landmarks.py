"""Track a robot through an MRCLAM log, with no ground truth and no starting pose.

python examples/localise_landmarks.py FOLDER --out track.csv

It writes time,x,y,heading at 10 Hz, and a picture beside that. The filter runs forwards and
backwards in time and the two are combined, so later sightings also fill the gaps.
"""

import argparse
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from mrclam import RATE, Log, read_log, robots_in

import jaxsample as js

# Filters this many sds apart contradict each other, and their support is counted over these ticks.
CONFLICT, RECENT = 5, 30 * RATE


class CommandedMotion(js.robotics.Motion):
    """A robot that follows its commands loosely; its errors grow with the time spent moving."""

    CONTROLS: ClassVar = ("distance", "turn", "unknown")
    NUM_NOISES: ClassVar = 3
    # The sds after one second: along, across and in heading.
    drift: tuple[float, float, float] = (0.025, 0.015, 0.04)
    # The distance that is lost for each radian of turn.
    slip: float = 0.07
    # How many times larger the drift is while the commands are unknown.
    blindness: float = 10.0

    def change(self, pose: jax.Array, control: jax.Array, noise: jax.Array) -> tuple:
        distance, turn, unknown = control
        size = jnp.maximum((control != 0).any(), self.blindness * abs(unknown)) / RATE**0.5
        along, across, veer = jnp.array(self.drift) * noise * size
        along += jnp.sign(distance) * jnp.maximum(abs(distance) - self.slip * abs(turn), 0)
        c, s = jnp.cos(pose[2] + turn / 2), jnp.sin(pose[2] + turn / 2)
        return c * along - s * across, s * along + c * across, turn + veer


def follow(key: jax.Array, log: Log, num_particles: int) -> js.robotics.Track:
    camera = js.robotics.RangeBearing(
        log.landmarks,
        range_noise=0.05,
        bearing_noise=0.025,
        relative_range_noise=0.03,
        max_range=10,
    )
    return js.robotics.localize(
        key, CommandedMotion(), camera, log.commands, log.sightings, num_particles=num_particles
    )


def reversed_in_time(log: Log) -> Log:
    return log._replace(commands=-np.roll(log.commands[::-1], 1, 0), sightings=log.sightings[::-1])


def combined(forward: js.robotics.Track, backward: js.robotics.Track) -> np.ndarray:
    """The product of the two filters' Gaussians; where only one is trusted, that one.

    Where they contradict each other, it is the one that has lately seen more.
    """
    first, second = np.array(forward.poses, float), np.array(backward.poses, float)[::-1]
    spreads = np.array(forward.covariances, float), np.array(backward.covariances, float)[::-1]
    gaps = second - first
    gaps[:, 2] = js.robotics.wrap_angle(gaps[:, 2])
    pulls = np.linalg.pinv(sum(spreads)) @ gaps[..., None]
    trusted = np.asarray(forward.trusted), np.asarray(backward.trusted)[::-1]
    agree = (trusted[0] == trusted[1]) & ((gaps * pulls[..., 0]).sum(1) < CONFLICT**2)
    support = [np.convolve(t.updated, np.ones(RECENT))[: len(gaps)] for t in (forward, backward)]
    is_second = np.where(trusted[0] == trusted[1], support[1][::-1] > support[0], trusted[1])
    poses = first + np.where(
        agree[:, None], (spreads[0] @ pulls)[..., 0], gaps * is_second[:, None]
    )
    poses[:, 2] = js.robotics.wrap_angle(poses[:, 2])
    return poses


def draw(log: Log, poses: np.ndarray) -> Figure:
    figure = Figure(figsize=(6, 8), layout="constrained")
    axes = figure.subplots()
    path = axes.scatter(*poses[:, :2].T, c=log.times - log.times[0], s=2)
    axes.plot(*log.landmarks.T, "k^", label="landmarks")
    axes.set(aspect="equal", xlabel="metres")
    axes.legend()
    figure.colorbar(path, label="seconds")
    return figure


def choose_robot(folder: Path, robot: int | None) -> int:
    robots = robots_in(folder)
    if not robots:
        raise ValueError(f"{folder} is not a folder with a file like Robot1_Odometry.dat.")
    if robot not in robots and (robot is not None or len(robots) > 1):
        raise ValueError(f"{folder} holds robots {robots}. Choose one with --robot.")
    return robots[0] if robot is None else robot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default="track.csv")
    parser.add_argument("--robot", type=int, help="needed if the folder holds several")
    parser.add_argument("--causal", action="store_true", help="run forwards only, as a robot must")
    parser.add_argument("--particles", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    picture = options.out.with_name(f"{options.out.stem}_path.png")
    forward_key, backward_key = jax.random.split(jax.random.key(options.seed))
    try:
        if not options.out.parent.is_dir():
            raise ValueError(f"--out names the folder {options.out.parent}, which does not exist.")
        log = read_log(options.folder, choose_robot(options.folder, options.robot))
        track = follow(forward_key, log, options.particles)
        print(f"Forwards, {track}")
        poses = np.asarray(track.poses)
        if not options.causal:
            backward = follow(backward_key, reversed_in_time(log), options.particles)
            print(f"Backwards, with steps counted from the end, {backward}")
            poses = combined(track, backward)
        table = np.column_stack([log.times, poses])
        np.savetxt(
            options.out, table, "%.3f,%.4f,%.4f,%.4f", header="time,x,y,heading", comments=""
        )
        draw(log, poses).savefig(picture)
    except (ValueError, OSError, js.SamplingError) as error:
        raise SystemExit(str(error)) from None
    print(f"Saved {options.out} and {picture}")


if __name__ == "__main__":
    main()
