"""Elementary functions that a CPU vectorises. XLA's sine costs it ten times as much as `exp`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from jaxsample._core.numerics.elementary import half_normal_quantile, polynomial, sinc_series

# Parts of pi. The first two are short, so that their multiples are exact in float32.
_PI_PARTS = (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7)
_BULK = 4096
# atanh(s) / s in s**2, to 2e-8 for s up to a third.
_ATANH = tuple(1 / (2 * k + 1) for k in range(7))


@jax.custom_jvp
def sin(angle: Array) -> Array:
    """To within 1e-6 for angles up to 1e8, where float32 moves in steps of more than a turn."""
    if angle.dtype != np.float32:
        return jnp.sin(angle)
    return _shifted_sine(angle, 0)


@jax.custom_jvp
def cos(angle: Array) -> Array:
    if angle.dtype != np.float32:
        return jnp.cos(angle)
    return _shifted_sine(angle, 0.5)


sin.defjvps(lambda tangent, _, angle: tangent * cos(angle))
cos.defjvps(lambda tangent, _, angle: -tangent * sin(angle))


@jax.custom_jvp
def erf_inv(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    size = jnp.abs(x)
    at_the_edge = x * jnp.where(size == 1, jnp.inf, jnp.nan)
    return jnp.where(size < 1, half_normal_quantile(x * 0.5**0.5, 1 - size), at_the_edge)


erf_inv.defjvps(lambda tangent, value, _: tangent * (np.pi**0.5 / 2) * jnp.exp(value**2))


@jax.custom_jvp
def logaddexp(a: Float32[Array, "..."], b: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """With a derivative that needs no logarithm. log(1 + e) is 2 atanh(e / (2 + e))."""
    lesser = _lesser_odds(a, b)
    ratio = lesser / (2 + lesser)
    return jnp.maximum(a, b) + 2 * ratio * polynomial(_ATANH, ratio * ratio)


@logaddexp.defjvp
def _logaddexp_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    first, second = _shares(*primals)
    return logaddexp(*primals), first * tangents[0] + second * tangents[1]


@jax.custom_jvp
def _shares(a: Array, b: Array) -> tuple[Array, Array]:
    lesser = _lesser_odds(a, b)
    major = 1 / (1 + lesser)
    return jnp.where(a > b, 1, lesser) * major, jnp.where(a > b, lesser, 1) * major


@_shares.defjvp
def _shares_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[tuple, tuple]:
    """Derived from the branches above, it would be zero at a tie."""
    first, second = _shares(*primals)
    change = first * second * (tangents[0] - tangents[1])
    return (first, second), (change, -change)


def _lesser_odds(a: Array, b: Array) -> Array:
    return jnp.exp(-jnp.abs(jnp.where(a == b, 0, a - b)))


def _shifted_sine(angle: Array, shift: float) -> Array:
    """sin(angle + shift pi). Half turns come off in two stages, each with exact products."""
    first, second, rest = _PI_PARTS
    bulk = jnp.round(angle * (1 / (_BULK * np.pi))) * _BULK
    angle = angle - bulk * first - bulk * second
    half_turns = jnp.round((angle - bulk * rest) * (1 / np.pi) + shift)
    turned = half_turns - shift
    angle = angle - turned * first - turned * second - (bulk + turned) * rest
    angle = jnp.clip(angle, -1.6, 1.6)
    return jnp.clip(angle * sinc_series(angle), -1, 1) * _sign(half_turns)


def _sign(half_turns: Array) -> Array:
    return 1 - 2 * (half_turns - 2 * jnp.floor(half_turns * 0.5))
