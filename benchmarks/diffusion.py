"""DDPM with the exact denoiser of a mixture, against NumPy and plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks import mixture
from benchmarks.harness import (
    beside,
    in_new_process,
    peak_megabytes,
    print_header,
    print_row,
    race,
    require,
    timed,
)
from benchmarks.mixture import MEANS, SDS, WEIGHTS

SCHEDULE = js.diffusion.linear_schedule(1000)
BETAS = np.linspace(1e-4, 0.02, 1000)
LEFT = np.cumprod(1 - BETAS)
# For each time: the scales of data and noise, then the weights of x, the noise and new noise.
TABLE = np.float32(
    [
        LEFT**0.5,
        (1 - LEFT) ** 0.5,
        (1 - BETAS) ** -0.5,
        -BETAS / ((1 - BETAS) * (1 - LEFT)) ** 0.5,
        (BETAS * (1 - LEFT / (1 - BETAS)).clip(0) / (1 - LEFT)) ** 0.5,
    ]
).T


def run() -> None:
    print_header(
        "Samples", "jaxsample, ms", "Compile, s", "Peers, ms", "Ten times as many, s", "MB"
    )
    contenders = {"ours": ours(10**5), "NumPy": _numpy(10**5), "JAX": _plain(10**5)}
    timings = race(contenders, _check, rounds=3)
    seconds, megabytes = in_new_process(measure, 10**6)
    print_row("100,000", *beside(timings), f"{seconds:.1f}", f"{megabytes:,.0f}")


def measure(size: int) -> tuple[float, float]:
    timed(ours(size), 0)
    return timed(ours(size), 1)[1], peak_megabytes()


def ours(size: int) -> Callable[[int], Any]:
    denoiser = mixture.exact_denoiser(SCHEDULE)
    options = {"schedule": SCHEDULE, "solver": js.diffusion.DDPM(), "progress": False}
    return lambda seed: js.diffusion.sample(jax.random.key(seed), denoiser, 2, size, **options)


def _numpy(size: int) -> Callable[[int], Any]:
    """With the samples on the last axis, and no array of components by dimensions."""

    def sample(seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        x, noise = rng.standard_normal((2, 2, size), "f")
        for signal, sd, of_x, of_noise, of_new in TABLE[::-1]:
            centres, precisions = signal * MEANS, 1 / ((signal * SDS) ** 2 + sd**2)
            pulls = centres * precisions[:, None]
            shares = pulls @ x
            shares -= precisions[:, None] / 2 * np.einsum("dn,dn->n", x, x)
            shares += (np.log(WEIGHTS * precisions) - (pulls * centres).sum(1) / 2)[:, None]
            shares -= shares.max(0)
            np.exp(shares, out=shares)
            shares /= shares.sum(0)
            x *= of_x + (of_noise * sd * precisions) @ shares
            x -= (of_noise * sd * pulls.T) @ shares
            rng.standard_normal(dtype="f", out=noise)
            noise *= of_new
            x += noise
        return x.T

    return sample


def _plain(size: int) -> Callable[[int], Any]:
    denoiser = jax.vmap(mixture.exact_denoiser(SCHEDULE), (0, None))

    def step(x: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        key, t, (*_, of_x, of_noise, of_new) = row
        return of_x * x + of_noise * denoiser(x, t) + of_new * jax.random.normal(key, x.shape), None

    @jax.jit
    def sample(seed: int) -> jax.Array:
        keys = jax.random.split(jax.random.key(seed), 1001)
        x = jax.random.normal(keys[0], (size, 2))
        return jax.lax.scan(step, x, (keys[1:], jnp.arange(1000), TABLE), reverse=True)[0]

    return sample


def _check(samples: Any) -> None:
    errors = mixture.errors(samples)
    require(np.less(errors, (0.01, 0.02, 0.04)).all(), f"the mixture's errors are {errors}")


def accuracy() -> None:
    """Each solver on the mixture with its default steps, then on N(5, 1) against the exact flow."""
    key, denoiser = jax.random.key(0), mixture.exact_denoiser(SCHEDULE)
    counts, start = (10, 20, 40, 80, 160), np.linspace(-2, 2, 9)

    def normal(x: jax.Array, t: jax.Array) -> jax.Array:
        signal, sd = SCHEDULE.scales(t)
        return sd * (x - 5 * signal)

    print_header("Solver", "Error in the mixture's sds", *map(str, counts))
    for solver in (js.diffusion.DDPM(), js.diffusion.DDIM(), js.diffusion.DPMSolver()):
        sample = functools.partial(js.diffusion.sample, key, schedule=SCHEDULE, solver=solver)
        ends = (sample(normal, (), 9, num_steps=count, start=start) for count in counts)
        errors = (f"{abs(end - 5 - start + 5 * LEFT[-1] ** 0.5).max():.2g}" for end in ends)
        spread = mixture.errors(sample(denoiser, 2, 10**6, progress=False))[2]
        is_flow = not isinstance(solver, js.diffusion.DDPM)
        print_row(type(solver).__name__, f"{spread:.1%}", *(errors if is_flow else [""] * 5))
