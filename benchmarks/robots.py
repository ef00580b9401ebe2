"""Motion models and MPPI, against NumPy and plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks import limits
from benchmarks.harness import (
    beside,
    in_new_process,
    over_limit,
    peak_megabytes,
    print_header,
    print_row,
    race,
    require,
    timed,
)

STEPS, ALPHA, ARC_NOISE = 20, 0.01, 0.05
ROLLOUTS, HORIZON, TORQUE, DT, CONTROL_STEPS = 4096, 50, 2.0, 0.05, 150


def arc(xp: Any, x: Any, y: Any, heading: Any, control: Any, noise: Any) -> tuple[Any, ...]:
    distance, turn = control
    heading = heading + (turn + ARC_NOISE * abs(distance) ** 0.5 * noise[0])
    moved = distance + ARC_NOISE * abs(distance) * noise[1]
    return x + moved * xp.cos(heading), y + moved * xp.sin(heading), heading


def velocity(xp: Any, x: Any, y: Any, heading: Any, control: Any, noise: Any) -> tuple[Any, ...]:
    """The book's form, which has no sinc and is not safe near a turn of zero."""
    v, omega, dt = control
    sd = (ALPHA * (v**2 + omega**2)) ** 0.5
    omega = omega + sd * noise[1]
    radius, after = (v + sd * noise[0]) / omega, heading + omega * dt
    x, y = (
        x + radius * (xp.sin(after) - xp.sin(heading)),
        y + radius * (xp.cos(heading) - xp.cos(after)),
    )
    return x, y, after + sd * dt * noise[2]


def odometry(xp: Any, x: Any, y: Any, heading: Any, control: Any, noise: Any) -> tuple[Any, ...]:
    first, move = xp.arctan2(control[1], control[0]), xp.hypot(control[0], control[1])
    second = control[2] - first
    heading = heading + (first + (ALPHA * (first**2 + move**2)) ** 0.5 * noise[0])
    moved = move + (ALPHA * (move**2 + first**2 + second**2)) ** 0.5 * noise[1]
    turn = second + (ALPHA * (second**2 + move**2)) ** 0.5 * noise[2]
    return x + moved * xp.cos(heading), y + moved * xp.sin(heading), heading + turn


MOTIONS = {
    "ArcMotion": (js.robotics.ArcMotion(ARC_NOISE, ARC_NOISE), arc, (0.4, 0.08)),
    "VelocityMotion": (js.robotics.VelocityMotion([ALPHA] * 6), velocity, (1.0, 1.0, 0.1)),
    "OdometryMotion": (js.robotics.OdometryMotion([ALPHA] * 4), odometry, (0.4, 0.02, 0.08)),
}


def motion() -> None:
    size = 10**6
    print_header(
        f"{size:,} particles",
        "jaxsample, ms",
        "Compile, s",
        "Peers, ms",
        "Time over C",
        "Ten times as many, s",
        "Peak MB",
    )
    for name, (_, _, control) in MOTIONS.items():
        contenders = movers(name, size)
        if name == "ArcMotion" and limits.library():
            job = np.zeros((size, 3), "f"), np.tile(np.float32(control), (STEPS, 1)), ARC_NOISE
            contenders["C"] = functools.partial(limits.arc_motion, *job)
        timings = race(contenders, like(np.stack(contenders["NumPy"](99), 1)), rounds=5)
        limit = over_limit(timings)
        seconds, megabytes = in_new_process(measure, name, 10 * size)
        print_row(name, *beside(timings), limit, f"{seconds:.2f}", f"{megabytes:,.0f}")


def measure(name: str, size: int) -> tuple[float, float]:
    ours = movers(name, size)["ours"]
    timed(ours, 0)
    return timed(ours, 1)[1], peak_megabytes()


def movers(name: str, size: int) -> dict[str, Callable[[int], Any]]:
    model, step, control = MOTIONS[name]
    controls, poses = np.tile(np.float32(control), (STEPS, 1)), jnp.zeros((size, 3))
    shape = (model.NUM_NOISES, size)

    def numpy(seed: int) -> tuple[np.ndarray, ...]:
        rng, pose = np.random.default_rng(seed), np.zeros((3, size), "f")
        for control in controls:
            pose = step(np, *pose, control, rng.standard_normal(shape, "f"))
        return pose

    return {
        "ours": lambda seed: js.robotics.propagate(jax.random.key(seed), model, poses, controls),
        "NumPy": numpy,
        "JAX": lambda seed: plain_motion(name, jax.random.key(seed), poses, controls),
    }


@functools.partial(jax.jit, static_argnums=0)
def plain_motion(name: str, key: jax.Array, poses: jax.Array, controls: jax.Array) -> tuple:
    model, step, _ = MOTIONS[name]

    def one(pose: tuple, row: tuple) -> tuple[tuple, None]:
        noise = jax.random.normal(row[1], (model.NUM_NOISES, len(poses)))
        return step(jnp, *pose, row[0], noise), None

    return jax.lax.scan(one, tuple(poses.T), (controls, jax.random.split(key, STEPS)))[0]


def like(reference: np.ndarray) -> Callable[[Any], None]:
    mean, sd = reference.mean(0, float), reference.std(0, float)

    def check(poses: Any) -> None:
        poses = np.stack(poses, 1) if isinstance(poses, tuple) else np.asarray(poses)
        errors = (poses.mean(0, float) - mean, poses.std(0, float) - sd)
        limit = 7 * sd * (1 / len(poses) + 1 / len(reference)) ** 0.5
        require((np.abs(errors) < limit).all(), "the cloud differs from NumPy's")

    return check


def swing(xp: Any, x: tuple[Any, Any], u: Any, t: Any) -> tuple[Any, Any]:
    """A pendulum, with its angle from upright."""
    speed = x[1] + DT * (15 * xp.sin(x[0]) + 3 * u)
    return x[0] + DT * speed, speed


def effort(xp: Any, x: tuple[Any, Any], u: Any, t: Any) -> Any:
    return 5 * (1 - xp.cos(x[0])) + 0.1 * x[1] ** 2 + 0.01 * u**2


def mppi() -> None:
    """Each contender swings the pendulum up. Times are for one control."""
    print_header("Rollouts", "Call", "jaxsample, ms", "Compile, s", "Peers, ms")
    for size in (ROLLOUTS, 10 * ROLLOUTS):
        functions = (functools.partial(function, jnp) for function in (swing, effort))
        controller = js.control.MPPI(
            *functions, lower=-TORQUE, upper=TORQUE, noise=1.0, temperature=1.0, num_rollouts=size
        )
        calls = {
            "`jax.jit(step)`": jax.jit(controller.step),
            "`step` outside `jit`": controller.step,
        }
        contenders = {name: _our_loop(controller, step) for name, step in calls.items()}
        contenders = {"`simulate`": functools.partial(_simulated, controller)} | contenders
        timings = race(contenders | {"NumPy": _numpy_loop(size)}, _is_upright, rounds=3)
        for name in contenders:
            pair = {"ours": timings[name], "NumPy": timings["NumPy"]}
            print_row(f"{size:,}", name, *beside(pair, CONTROL_STEPS))


def _simulated(controller: js.control.MPPI, seed: int) -> tuple[float, float]:
    key, x, plan = jax.random.key(seed), (np.pi, 0.0), np.zeros(HORIZON)
    run = js.control.simulate(key, controller, x, plan, CONTROL_STEPS, progress=False)
    return tuple(np.asarray(part)[-1] for part in run.states)


def _our_loop(controller: js.control.MPPI, step: Callable[..., Any]) -> Callable[[int], Any]:
    def run(seed: int) -> tuple[float, float]:
        state, x = controller.init(np.zeros(HORIZON)), tuple(np.float32([np.pi, 0]))
        for key in jax.random.split(jax.random.key(seed), CONTROL_STEPS):
            state, u = step(key, x, state)
            x = swing(np, x, np.float32(u), 0)
        return x

    return run


def _numpy_loop(size: int) -> Callable[[int], Any]:
    def run(seed: int) -> tuple[float, float]:
        rng, plan = np.random.default_rng(seed), np.zeros(HORIZON, "f")
        x, half = tuple(np.float32([np.pi, 0])), size // 2
        noise, tried = np.empty((HORIZON, half), "f"), np.empty((HORIZON, size), "f")
        for _ in range(CONTROL_STEPS):
            # In opposite pairs, as ours are.
            rng.standard_normal(dtype="f", out=noise)
            np.add(plan[:, None], noise, out=tried[:, :half])
            np.subtract(plan[:, None], noise, out=tried[:, half:])
            np.clip(tried, -TORQUE, TORQUE, out=tried)
            states, costs = x, np.zeros(size, "f")
            for u in tried:
                costs += effort(np, states, u, 0)
                states = swing(np, states, u, 0)
            weights = np.exp(costs.min() - costs)
            plan = tried @ weights / weights.sum()
            x, plan = swing(np, x, plan[0], 0), np.append(plan[1:], plan[-1])
        return x

    return run


def _is_upright(x: tuple[float, float]) -> None:
    require(np.cos(x[0]) > 0.95, f"the pendulum ended at {x[0]:.2f} rad")
