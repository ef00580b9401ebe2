"""Maps between unconstrained space and the support of a variable, given as NumPyro's constraint."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsample import random

Kind = Literal["real", "bounded", "simplex", "circle", "other"]

# An angle is the direction of a point in the plane, whose log distance from zero has this sd.
_RING_WIDTH = 0.2


def kind_of(support: Any) -> Kind:
    """Intervals and half-lines are "bounded"."""
    from numpyro.distributions import constraints

    while isinstance(support, constraints.independent):
        support = support.base_constraint
    kinds: dict[type, Kind] = {
        type(None): "real",
        type(constraints.real): "real",
        type(constraints.simplex): "simplex",
        type(constraints.circular): "circle",
    }
    has_bound = hasattr(support, "lower_bound") or hasattr(support, "upper_bound")
    return kinds.get(type(support), "bounded" if has_bound else "other")


def origin(support: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The middle of the unconstrained space of values of `shape`."""
    dtype = jnp.result_type(float)
    if kind_of(support) == "circle":
        return np.full((*shape, 2), [1, 0], dtype)
    return np.zeros(_transform(support).inverse_shape(shape), dtype)


def constrain(support: Any, free: Array) -> tuple[Array, Array]:
    """The value, and the log of the factor by which its density becomes that of `free`."""
    kind = kind_of(support)
    if kind == "circle":
        log_radius = jnp.log(jnp.sum(free**2, -1)) / 2
        radial = jax.scipy.stats.norm.logpdf(log_radius, 0, _RING_WIDTH) - 2 * log_radius
        return jnp.arctan2(free[..., 1], free[..., 0]), radial
    if kind == "simplex":
        # NumPyro's map clips the shares but not their Jacobian, which then grows without end.
        logs = log_shares(free)
        value = jnp.exp(logs)
        return value, jnp.where(value > 0, logs, -jnp.inf).sum(-1)
    transform = _transform(support)
    value = transform(free)
    log_det = transform.log_abs_det_jacobian(free, value)
    if kind != "bounded":
        return value, log_det
    # Far out, rounding lands on the bound, where the density may be infinite.
    is_inside = _is_off_bounds(support, value).all(range(jnp.ndim(log_det), value.ndim))
    return value, jnp.where(is_inside, log_det, -jnp.inf)


def unconstrain(support: Any, value: Array) -> Array:
    """NaN unless all of `value` lies strictly inside the support."""
    kind = kind_of(support)
    if kind == "circle":
        return jnp.stack([jnp.cos(value), jnp.sin(value)], -1)
    is_inside = jnp.all(support(value)) & jnp.all(_is_off_bounds(support, value))
    if kind != "simplex":
        return jnp.where(is_inside, _transform(support).inv(value), jnp.nan)
    # From sums of the later shares, as 1 less the earlier ones would lose the small ones.
    later = jax.lax.cumsum(value, value.ndim - 1, reverse=True)[..., 1:]
    free = jnp.log(value[..., :-1]) - jnp.log(later) + _stick_offsets(later)
    return jnp.where(is_inside, free, jnp.nan)


def off_zero(value: Array) -> Array:
    """A draw that has underflowed or overflowed, as the nearest number that has a logarithm."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    limits = np.finfo(value.dtype)
    return jnp.where(value == 0, limits.tiny, jnp.minimum(value, limits.max))


def with_random_radius(key: Array, points: Array) -> Array:
    """The points of angles, from `unconstrain`, as they are distributed in the plane."""
    noise = random.normal(key, (*points.shape[:-1], 1), points.dtype)
    return points * jnp.exp(_RING_WIDTH * noise)


def cut_open(support: Any) -> Any:
    """A circle as an interval; any other support as it is."""
    from numpyro.distributions import constraints

    return constraints.interval(-math.pi, math.pi) if kind_of(support) == "circle" else support


def wrapped(angles: Any, centre: Any = 0.0) -> Any:
    """Within half a turn of `centre`."""
    return centre + (angles - centre + math.pi) % (2 * math.pi) - math.pi


def log_shares(free: Array) -> Array:
    """The logs of a simplex's shares, by breaking a stick."""
    logits = free - _stick_offsets(free)
    zero = jnp.zeros((*free.shape[:-1], 1), free.dtype)
    left = jnp.concatenate([zero, jnp.cumsum(jax.nn.log_sigmoid(-logits), -1)], -1)
    return left + jnp.concatenate([jax.nn.log_sigmoid(logits), zero], -1)


def _stick_offsets(like: Array) -> Array:
    """With these, zero stands for equal shares."""
    offsets = np.log(np.arange(like.shape[-1], 0, -1)).astype(like.dtype)
    return jnp.broadcast_to(offsets, like.shape)


def _is_off_bounds(support: Any, value: Array) -> Array:
    """NumPyro's intervals include their ends."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    lower = getattr(support, "lower_bound", -np.inf)
    return (value > lower) & (value < getattr(support, "upper_bound", np.inf))


def _transform(support: Any) -> Any:
    from numpyro.distributions.transforms import biject_to

    return biject_to(support)
