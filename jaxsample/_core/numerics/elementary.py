"""Elementary operations that keep their digits and their derivatives."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32

# Taylor coefficients of sin(r) / r in r**2, which reach float32's precision up to pi / 2.
_SINC = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7))
# Minimax fits, lowest power first. With p the two-sided tail probability and
# w = -log2(p (2 - p)) in [0, 31], the normal quantile is (1 - p) N(w) / D(w) to 1.2e-7.
_NUMERATOR = (1.25331428, 0.313596676, 0.0431636566, 0.00395520928, 2.3074254e-4, 4.68548194e-6)
_DENOMINATOR = (1.0, 0.0687503592, 0.0156973264, 7.59467122e-4, 3.91920103e-5, 1.6130463e-7)
# log2(1 + r) / r, for 1 + r within a factor of sqrt(2) of 1, to 1.1e-6.
_LOG2 = (
    1.44269645,
    -0.721363576,
    0.480626765,
    -0.359371629,
    0.295699569,
    -0.269320393,
    0.171624605,
)
# log(1 + r) / r on the same range, to 5.4e-8.
_LOG = (
    1.0,
    -0.49999994,
    0.333336592,
    -0.250016093,
    0.199731112,
    -0.165750638,
    0.148063913,
    -0.142576426,
    0.0900424793,
)
_SQRT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))


@jax.jit
def sinc(angle: Array) -> Array:
    """sin(angle) / angle, with the right value and derivative near zero."""
    is_small = jnp.abs(angle) < 0.25
    large = jnp.where(is_small, 1, angle)
    return jnp.where(is_small, sinc_series(jnp.where(is_small, angle, 0)), jnp.sin(large) / large)


def safe_sqrt(square: Array) -> Array:
    """A square root whose derivative at 0 is 0, not infinite."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def wrap(angle: Array) -> Array:
    """The same direction, from -pi to pi."""
    return angle - 2 * np.pi * jnp.round(angle * (0.5 / np.pi))


def half_normal_quantile(inside: Array, outside: Array) -> Array:
    """The z with P(|Z| < z) = `inside` and P(|Z| > z) = `outside`, in float32."""
    w = -log2(outside * (2 - outside))
    return inside * polynomial(_NUMERATOR, w) / polynomial(_DENOMINATOR, w)


def log2(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """For positive normal numbers only: skipping the special cases halves the work."""
    octave, rest = _octave_and_rest(x)
    return octave + rest * polynomial(_LOG2, rest)


def log(x: Float32[Array, "*shape"], less_one: Array) -> Float32[Array, "*shape"]:
    """The same for the natural logarithm, at full precision. Near 1 it reads `less_one`, x - 1."""
    octave, rest = _octave_and_rest(x)
    rest = jnp.where(octave == 0, less_one, rest)
    return octave * math.log(2) + rest * polynomial(_LOG, rest)


def _octave_and_rest(x: Array) -> tuple[Array, Array]:
    """x = 2**octave (1 + rest), with 1 + rest within a factor of sqrt(2) of 1."""
    shifted = lax.bitcast_convert_type(x, np.int32) - _SQRT_HALF_BITS
    rest = lax.bitcast_convert_type((shifted & 0x7FFFFF) + _SQRT_HALF_BITS, np.float32) - 1
    return (shifted >> 23).astype(np.float32), rest


def sinc_series(angle: Array) -> Array:
    return polynomial(_SINC, angle * angle)


def polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Lowest power first."""
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def matmul(left: Array, right: Array) -> Array:
    """A matrix product at full precision; GPUs and TPUs default to less."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left @ right
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` as it is rounded, and the exact remainder (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)
