"""Elementary functions that vectorise. On a CPU, XLA's sine costs ten times as much as `exp`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsample._core.platform import on_cpu

# Parts of pi. The first two are short, so that their multiples are exact in float32.
_PI_PARTS = (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7)
# Taylor coefficients of sin(r) / r in r**2, which reach float32's precision up to pi / 2.
_SINC = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7))


@jax.custom_jvp
def sin(angle: Array) -> Array:
    """To within 2e-7, for angles up to 10,000."""
    if angle.dtype != np.float32 or not on_cpu():
        return jnp.sin(angle)
    half_turns = jnp.round(angle * (1 / np.pi))
    return _reduced_sine(angle, half_turns) * _sign(half_turns)


@jax.custom_jvp
def cos(angle: Array) -> Array:
    if angle.dtype != np.float32 or not on_cpu():
        return jnp.cos(angle)
    half_turns = jnp.round(angle * (1 / np.pi) + 0.5)
    return _reduced_sine(angle, half_turns - 0.5) * _sign(half_turns)


sin.defjvps(lambda slope, _, angle: slope * cos(angle))
cos.defjvps(lambda slope, _, angle: -slope * sin(angle))


@jax.jit
def sinc(angle: Array) -> Array:
    """sin(angle) / angle, with the right value and slope near zero."""
    is_small = jnp.abs(angle) < 0.25
    large = jnp.where(is_small, 1, angle)
    return jnp.where(is_small, _series(jnp.where(is_small, angle, 0)), jnp.sin(large) / large)


def wrap(angle: Array) -> Array:
    """The same direction, from -pi to pi."""
    return angle - 2 * np.pi * jnp.round(angle * (0.5 / np.pi))


def _reduced_sine(angle: Array, half_turns: Array) -> Array:
    for part in _PI_PARTS:
        angle = angle - half_turns * part
    # Past a million the parts no longer cancel, and float32 hardly knows the angle.
    angle = jnp.clip(angle, -1.6, 1.6)
    return jnp.clip(angle * _series(angle), -1, 1)


def _sign(half_turns: Array) -> Array:
    return 1 - 2 * (half_turns - 2 * jnp.floor(half_turns * 0.5))


def _series(angle: Array) -> Array:
    return polynomial(_SINC, angle * angle)


def polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Lowest power first."""
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value
