"""A Gaussian mixture in two dimensions, whose denoiser is known exactly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js

WEIGHTS = np.float32([0.5, 0.3, 0.2])
MEANS = np.float32([[-3, -1], [3, 0], [0, 4]])
SDS = np.float32([0.5, 0.3, 0.4])


def exact_denoiser(schedule: js.diffusion.Schedule) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """The expected noise in x."""

    def denoiser(x: jax.Array, t: jax.Array) -> jax.Array:
        signal, sd = schedule.scales(t)
        precisions, offsets = 1 / ((signal * SDS) ** 2 + sd**2), x - signal * MEANS
        shares = jax.nn.softmax(
            jnp.log(WEIGHTS * precisions) - precisions / 2 * (offsets**2).sum(1)
        )
        return sd * ((shares * precisions)[:, None] * offsets).sum(0)

    return denoiser


def errors(samples: np.ndarray) -> tuple[float, float, float]:
    """The largest errors in a component's weight, in its mean, and in its sd as a share of it."""
    samples = np.asarray(samples, float)
    nearest = (((samples[:, None] - MEANS) / SDS[:, None]) ** 2).sum(2).argmin(1)
    groups = [samples[nearest == index] for index in range(len(MEANS))]
    return (
        np.abs([len(group) / len(samples) for group in groups] - WEIGHTS).max(),
        np.abs([group.mean(0) for group in groups] - MEANS).max(),
        np.abs([group.std(0) for group in groups] / SDS[:, None] - 1).max(),
    )
