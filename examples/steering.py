"""Swing a pendulum up, and drive a car round obstacles, by MPPI and by CEM.

python examples/steering.py [picture.png]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

import jaxsample as js

CONTROLLERS = (js.control.MPPI, js.control.CEM)
DT = 0.05
GOAL = np.array([10.0, 0.0])
# Rows of (x, y, radius). The first lies squarely in the way.
OBSTACLES = np.array([[3.0, 0.0, 1.0], [6.0, 1.8, 1.0], [6.5, -1.2, 1.1]])


def swing(x: jax.Array, torque: jax.Array, t: jax.Array) -> jax.Array:
    """The angle is from upright. The motor is too weak to lift it in one swing."""
    speed = x[1] + DT * (15 * jnp.sin(x[0]) + 3 * torque)
    return jnp.array([x[0] + DT * speed, speed])


def swing_cost(x: jax.Array, torque: jax.Array, t: jax.Array) -> jax.Array:
    return 5 * (1 - jnp.cos(x[0])) + 0.1 * x[1] ** 2 + 0.01 * torque**2


def drive(x: jax.Array, u: jax.Array, t: jax.Array) -> jax.Array:
    """The state is (x, y, heading), and the control (speed, curvature)."""
    return x + 2 * DT * u[0] * jnp.array([jnp.cos(x[2]), jnp.sin(x[2]), u[1]])


def clearance(x: jax.Array) -> jax.Array:
    return (jnp.linalg.norm(x[:2] - OBSTACLES[:, :2], axis=1) - OBSTACLES[:, 2]).min()


def drive_cost(x: jax.Array, u: jax.Array, t: jax.Array) -> jax.Array:
    return jnp.linalg.norm(x[:2] - GOAL) + 0.1 * u @ u + 1000 * (clearance(x) < 0.2)


def swing_up(axes: Axes) -> None:
    for kind in CONTROLLERS:
        controller = kind(swing, swing_cost, lower=-2, upper=2)
        run = js.control.simulate(jax.random.key(0), controller, [np.pi, 0], np.zeros(40), 150)
        height = np.cos(run.states[:, 0])
        print(f"{kind.__name__}: the pendulum ends at height {height[-1]:.3f}. {run}")
        axes.plot(DT * np.arange(1, len(height) + 1), height, label=kind.__name__)
    axes.set(xlabel="seconds", ylabel="height of the pendulum")


def drive_round(axes: Axes) -> None:
    for kind in CONTROLLERS:
        controller = kind(drive, drive_cost, lower=[-0.5, -1], upper=[2, 1])
        run = js.control.simulate(jax.random.key(0), controller, np.zeros(3), np.zeros((30, 2)), 90)
        gap, closest = np.hypot(*(run.states[-1, :2] - GOAL)), jax.vmap(clearance)(run.states).min()
        print(
            f"{kind.__name__}: the car ends {gap:.2f} m off, and kept {closest:.2f} m clear. {run}"
        )
        axes.plot(*run.states[:, :2].T, label=kind.__name__)
    for x, y, radius in OBSTACLES:
        axes.add_patch(Circle((x, y), radius, color="grey"))
    axes.plot(*GOAL, "k*", label="goal")
    axes.set(aspect="equal", xlabel="metres")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="steering.png")
    picture = parser.parse_args().picture
    figure = Figure(figsize=(11, 4), layout="constrained")
    for task, axes in zip((swing_up, drive_round), figure.subplots(1, 2), strict=True):
        task(axes)
        axes.legend()
    figure.savefig(picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
