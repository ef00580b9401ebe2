"""Particle filters, against NumPy and cuthbert; and the laser localiser's pace."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks import series
from benchmarks.harness import (
    beside,
    in_new_process,
    is_installed,
    peak_megabytes,
    print_header,
    print_row,
    race,
    require,
    timed,
)
from benchmarks.series import FIRST_SD, HALF_LOG_2PI, MU, RHO, SIGMA, VOLATILITY


def run() -> None:
    if not os.environ.get("JAXSAMPLE_DATA"):
        print("Skipped: JAXSAMPLE_DATA does not name the folder of real data.")
        return
    print_header("Particles", "jaxsample, ms", "Compile, s", "Peers, ms")
    returns = series.pound_returns().astype("f")
    for size in (10**4, 10**5):
        contenders = {"ours": our_filter(returns, size), "NumPy": _numpy(returns, size)}
        if is_installed("cuthbert"):
            contenders["cuthbert"] = cuthbert_filter(returns, size)
        timings = race(contenders, near_exact(size), rounds=7 if size == 10**4 else 3)
        print_row(f"{size:,}", *beside(timings))
    print("" if is_installed("cuthbert") else "cuthbert is not installed, and was skipped.\n")
    print_header("Particles", "Steps", "Time, s", "Peak MB")
    for size, repeats in ((10**5, 1), (10**5, 10), (10**6, 1)):
        seconds, megabytes = in_new_process(measure, size, repeats)
        print_row(f"{size:,}", f"{750 * repeats:,}", f"{seconds:.2f}", f"{megabytes:,.0f}")
    print()
    _laser()


def measure(size: int, repeats: int) -> tuple[float, float]:
    ours = our_filter(np.tile(series.pound_returns(), repeats), size)
    timed(ours, 0)
    return timed(ours, 1)[1], peak_megabytes()


def our_filter(returns: np.ndarray, size: int) -> Callable[[int], Any]:
    def filtered(seed: int) -> tuple[jax.Array, jax.Array]:
        result = js.smc.particle_filter(
            jax.random.key(seed), VOLATILITY, returns, num_particles=size, progress=False
        )
        return result.log_evidence, result.mean

    return filtered


def _numpy(returns: np.ndarray, size: int) -> Callable[[int], Any]:
    def filtered(seed: int) -> tuple[float, np.ndarray]:
        rng, means, log_evidence = np.random.default_rng(seed), np.empty(len(returns)), 0.0
        x, log_weights = MU + FIRST_SD * rng.standard_normal(size, "f"), np.zeros(size, "f")
        before = np.log(size)
        for t, y in enumerate(returns):
            if t:
                x = RHO * x + MU * (1 - RHO) + SIGMA * rng.standard_normal(size, "f")
            log_weights -= 0.5 * (x + y * y * np.exp(-x))
            top = log_weights.max()
            log_weights -= top
            weights = np.exp(log_weights)
            total = weights.sum()
            log_evidence += top + np.log(total) - before - HALF_LOG_2PI
            before, means[t] = np.log(total), weights @ x / total
            if total**2 < 0.5 * size * (weights @ weights):
                ends = np.cumsum(weights, dtype=float)
                ends = np.floor(ends * (size / ends[-1]) + rng.random()).astype(int)
                x, before = np.repeat(x, np.diff(ends, prepend=0)), np.log(size)
                log_weights[:] = 0
        return log_evidence, means

    return filtered


def plain_filter(returns: np.ndarray, size: int) -> Callable[[int], Any]:
    def resampled(key: jax.Array, x: jax.Array, log_weights: jax.Array) -> tuple[Any, Any]:
        points = (jnp.arange(size) + jax.random.uniform(key)) / size
        chosen = jnp.searchsorted(jnp.cumsum(jnp.exp(log_weights)), points, method="scan_unrolled")
        return x[jnp.minimum(chosen, size - 1)], jnp.full_like(x, -np.log(size))

    def step(state: tuple[Any, Any], row: tuple[Any, Any]) -> tuple[Any, Any]:
        y, (resample_key, move_key) = row
        is_due = jnp.sum(jnp.exp(2 * state[1])) > 2 / size
        x, log_weights = jax.lax.cond(
            is_due, resampled, lambda _, *kept: kept, resample_key, *state
        )
        x = MU + RHO * (x - MU) + SIGMA * jax.random.normal(move_key, x.shape)
        log_weights += VOLATILITY.log_likelihood(y, x, None)
        log_total = jax.nn.logsumexp(log_weights)
        log_weights -= log_total
        return (x, log_weights), (log_total, jnp.sum(jnp.exp(log_weights) * x))

    @jax.jit
    def filtered(seed: int) -> tuple[jax.Array, jax.Array]:
        first_key, key = jax.random.split(jax.random.key(seed))
        x = MU + FIRST_SD * jax.random.normal(first_key, (size,))
        rows = returns, jax.random.split(key, (len(returns), 2))
        log_totals, means = jax.lax.scan(step, (x, jnp.full_like(x, -np.log(size))), rows)[1]
        return log_totals.sum(), means

    return filtered


def cuthbert_filter(returns: np.ndarray, size: int) -> Callable[[int], Any]:
    """Through its online steps, which unlike its `filter` do not store every particle."""
    from cuthbert.smc.particle_filter import build_filter
    from cuthbertlib.resampling import adaptive, systematic

    # It moves before it weighs. The first state is stationary, so that changes nothing.
    peer = build_filter(
        VOLATILITY.initial,
        VOLATILITY.transition,
        lambda before, x, y: VOLATILITY.log_likelihood(y, x, None),
        size,
        adaptive.ess_decorator(systematic.resampling, 0.5),
    )

    def step(state: Any, row: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        state = peer.filter_combine(state, peer.filter_prepare(row[0], key=row[1]))
        return state, jax.nn.softmax(state.log_weights) @ state.particles

    @jax.jit
    def filtered(seed: int) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(jax.random.key(seed), len(returns) + 2)
        state = peer.init_prepare(key=keys[0])._replace(key=keys[1], model_inputs=jnp.zeros(()))
        state, means = jax.lax.scan(step, state, (returns, keys[2:]))
        return state.log_normalizing_constant, means

    return filtered


def near_exact(size: int) -> Callable[[Any], None]:
    def check(output: tuple[Any, Any]) -> None:
        # The estimate's sd is about 11 / sqrt(size).
        error = abs(output[0] - series.POUND_LOG_LIKELIHOOD)
        require(error < 60 / size**0.5, f"the log likelihood is {output[0]}")

    return check


def _laser() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import localise_laser

    folder = Path(os.environ["JAXSAMPLE_DATA"], "laser")
    sensor, *log = localise_laser.load(folder / "wean.dat.gz", folder / "robotdata1.log.gz")
    print_header("Laser particles", "Updates per second", "Compile, s")
    for size in (5000, 50_000):
        updates = []

        def ours(seed: int, size: int = size) -> js.robotics.Track:
            key, motion = jax.random.key(seed), localise_laser.MOTION
            return js.robotics.localize(
                key, motion, sensor, *log, num_particles=size, progress=False
            )

        def check(track: js.robotics.Track, updates: list[int] = updates) -> None:
            require(track.ok and np.mean(track.fit) > 0.8, "the robot was not found")
            updates.append(int(track.updated.sum()))

        timing = race({"ours": ours}, check, rounds=3 if size == 5000 else 1)["ours"]
        print_row(
            f"{size:,}", f"{updates[0] / timing.seconds:,.0f}", f"{timing.compile_seconds:.1f}"
        )
