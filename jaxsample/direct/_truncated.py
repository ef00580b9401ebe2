"""The truncated normal, by inversion that keeps its precision in the tails and on thin ranges."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc, erfcx, ndtri
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import Shape, as_key, is_positive, require, shape_for
from jaxsample._core.xla.jitted import broadcasting
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.direct._inversion import as_location_and_scale
from jaxsample.random._shared import fused_bits, signed_tail

# From this many standard deviations out, a draw is found as its distance from the bound.
_TAIL = 3.0
_SQRT_HALF = 0.5**0.5


class _Draw(NamedTuple):
    """A draw, and its derivatives in the two bounds and the scale."""

    value: Array
    by_lower: Array
    by_upper: Array
    by_scale: Array


@broadcasting
def truncated_normal(
    key: Array,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: int | Sequence[int] | None = None,
    *,
    loc: ArrayLike = 0.0,
    scale: ArrayLike = 1.0,
) -> Array:
    """Draws from N(loc, scale²) between `lower` and `upper`, either of which may be infinite.

    The bounds are in the draws' own units, unlike SciPy's. Draws are differentiable in all four
    parameters, which broadcast to `shape`. A bad traced parameter gives NaN.
    """
    loc, scale, lower, upper = as_location_and_scale(loc, scale, lower=lower, upper=upper)
    parameters = lower, upper, loc, scale
    shape = shape_for("The parameters", shape, *(parameter.shape for parameter in parameters))
    require(lower < upper, "lower must be less than upper; got {a} and {b}.", a=lower, b=upper)
    return _truncated_normal(as_key(key), parameters, shape)


@tuned_jit(static_argnums=2)
def _truncated_normal(key: Array, parameters: tuple[Array, ...], shape: Shape) -> Array:
    lower, upper, loc, scale = parameters
    draws = _quantile(signed_tail(fused_bits(key, shape, loc.dtype)), *parameters)
    return jnp.where((lower < upper) & jnp.isfinite(loc) & is_positive(scale), draws, np.nan)


@jax.custom_jvp
def _quantile(signed: Array, lower: Array, upper: Array, loc: Array, scale: Array) -> Array:
    return _solve(signed, lower, upper, loc, scale).value


@_quantile.defjvp
@broadcasting
def _quantile_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """By the implicit function theorem (Figurnov, Mohamed and Mnih, 2018)."""
    value, by_lower, by_upper, by_scale = _solve(*primals)
    _, lower, upper, loc, scale = tangents
    return value, by_lower * lower + by_upper * upper + (
        1 - by_lower - by_upper
    ) * loc + by_scale * scale


def _solve(signed: Array, lower: Array, upper: Array, loc: Array, scale: Array) -> _Draw:
    # Mirrored if need be, so that the range [a, b] has more of its mass at a.
    is_mirrored = upper - loc < loc - lower
    sign = jnp.where(is_mirrored, -1, jnp.ones_like(loc))
    near, far = jnp.where(is_mirrored, upper, lower), jnp.where(is_mirrored, lower, upper)
    a, b, width = sign * (near - loc) / scale, sign * (far - loc) / scale, (upper - lower) / scale
    tail = jnp.abs(signed) / 2
    is_low = (signed < 0) != is_mirrored
    below, above = jnp.where(is_low, tail, 1 - tail), jnp.where(is_low, 1 - tail, tail)

    # Below this width, ignoring the density's curvature errs less than subtracting CDFs does.
    is_thin = width < 4 * float(np.finfo(a.dtype).eps) ** (1 / 3)
    is_offset = is_thin | (a > _TAIL)
    offset = jnp.where(
        is_thin, _thin_offset(below, above, a, width), _tail_offset(below, above, a, width)
    )
    central = _central(below, above, a, b)
    z = jnp.where(is_offset, a + offset, central)
    offset = jnp.where(is_offset, offset, central - a)
    value = jnp.where(is_offset, near + sign * scale * offset, loc + sign * scale * z)

    by_near = jnp.where(jnp.isinf(a), 0, above * jnp.exp(offset * (z + a) / 2))
    to_far = jnp.where(is_offset, width - offset, b - z)
    by_far = jnp.where(jnp.isinf(b), 0, below * jnp.exp(-to_far * (z + b) / 2))
    by_scale = z - jnp.where(by_near > 0, a * by_near, 0) - jnp.where(by_far > 0, b * by_far, 0)
    return _Draw(
        jnp.clip(value, lower, upper),
        jnp.where(is_mirrored, by_far, by_near),
        jnp.where(is_mirrored, by_near, by_far),
        sign * by_scale,
    )


def _central(below: Array, above: Array, a: Array, b: Array) -> Array:
    """Invert whichever of the two tail probabilities is smaller."""
    left = above * erfc(-a * _SQRT_HALF) + below * erfc(-b * _SQRT_HALF)
    right = above * erfc(a * _SQRT_HALF) + below * erfc(b * _SQRT_HALF)
    return jnp.copysign(ndtri(jnp.minimum(left, right) / 2), left - right)


def _tail_offset(below: Array, above: Array, a: Array, width: Array) -> Array:
    """The t at which the log of the tail probability has fallen far enough from a."""
    a = jnp.maximum(a, _TAIL)
    start = erfcx(a * _SQRT_HALF)

    def fall(t: Array) -> tuple[Array, Array]:
        scaled_tail = erfcx((a + t) * _SQRT_HALF)
        return t * (a + t / 2) - jnp.log(scaled_tail / start), (2 / np.pi) ** 0.5 / scaled_tail

    goal = _exponential_quantile(below, above, fall(width)[0])
    # The fall is nearly quadratic, so Newton's method starts within a percent or two.
    slope = fall(jnp.zeros_like(a))[1]
    t = 2 * goal / slope / (1 + jnp.sqrt(1 + 2 * goal / slope / slope))
    for _ in range(a.dtype.itemsize // 2):
        fallen, slope = fall(t)
        t = t - (fallen - goal) / slope
    return t


def _thin_offset(below: Array, above: Array, a: Array, width: Array) -> Array:
    rate = jnp.maximum(a + width / 2, np.finfo(a.dtype).eps)
    is_flat = rate * width < np.finfo(a.dtype).eps
    return jnp.where(
        is_flat, below * width, _exponential_quantile(below, above, rate * width) / rate
    )


def _exponential_quantile(below: Array, above: Array, end: Array) -> Array:
    """Of the standard exponential cut at `end`, from the probabilities on both sides."""
    lost = below * -jnp.expm1(-end)
    return -jnp.where(lost < 0.5, jnp.log1p(-lost), jnp.log(above + below * jnp.exp(-end)))
