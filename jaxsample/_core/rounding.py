"""Whether floating-point numbers are fine enough for a log density."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsample._core.problems import Problem, doubtful

USE_FLOAT64 = "or turn on float64 with jax.config.update('jax_enable_x64', True)."
COARSEST_LOG_DENSITY = 0.25


def coarse_density(log_density: Array) -> Problem:
    size = jnp.abs(log_density).min()
    return doubtful(
        spacing(size) > COARSEST_LOG_DENSITY,
        f"The log density is about {{size:.1e}} in size, where {log_density.dtype} moves in steps "
        f"of {{spacing:g}}, too coarse to compare positions. Drop its constant terms, "
        f"{USE_FLOAT64}",
        size=size,
        spacing=spacing(size),
    )


def spacing(size: Array) -> Array:
    return jnp.nextafter(size, jnp.inf) - size
