"""Indices in proportion to exp(logits)."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsample import random
from jaxsample._core.arguments import Shape, as_count, as_key, require, shape_for
from jaxsample._core.numerics.elementary import two_sum
from jaxsample._core.platform import noise_block_size
from jaxsample._core.xla.fusion import top_k
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.weights._shared import Shares, as_log_weights, shifted

# With 32 more bits for the fraction, probabilities are held to 2**-56.
_SLOTS = 2**24


def categorical(key: Array, logits: ArrayLike, shape: int | Sequence[int] | None = None) -> Array:
    """Indices into the last axis of `logits`, by inverse CDF. Each takes log K steps.

    The other axes of `logits` broadcast to `shape`, which defaults to them. A traced row with a
    NaN, a +inf, or no finite logit gives -1.
    """
    logits = as_logits(logits)
    return _by_rows(
        _invert, as_key(key), logits, shape_for("logits' batch", shape, logits.shape[:-1])
    )


def gumbel_max(key: Array, logits: ArrayLike, shape: int | Sequence[int] | None = None) -> Array:
    """As `categorical`, but as the argmax of logits plus Gumbel noise. Each takes K steps.

    With one key, a small change in the logits changes few of the draws.
    """
    logits = as_logits(logits)
    return _by_rows(
        _race, as_key(key), logits, shape_for("logits' batch", shape, logits.shape[:-1])
    )


def without_replacement(key: Array, logits: ArrayLike, num_samples: int) -> Array:
    """Distinct indices, shaped (..., num_samples), each drawn from those that are left.

    This is the Gumbel top-k trick (Kool, van Hoof and Welling, 2019). A traced row that is bad,
    or has too few finite logits, gives -1.
    """
    logits = as_logits(logits)
    count = as_count("num_samples", num_samples, maximum=logits.shape[-1])
    require(
        (logits > -np.inf).sum(-1) >= count,
        f"num_samples is {count}, but fewer logits than that are above -inf.",
    )
    return _without_replacement(as_key(key), logits, count)


def as_logits(logits: ArrayLike) -> Array:
    array = as_log_weights("logits", logits)
    require(_is_valid(array), "logits must hold no NaN or +inf, and some finite value in each row.")
    return array


@tuned_jit()
def _is_valid(logits: Float[Array, "*batch k"]) -> Bool[Array, "*batch"]:
    return (logits < np.inf).all(-1) & (logits > -np.inf).any(-1)


@tuned_jit(static_argnums=(0, 3))
def _by_rows(
    draw: Callable[[Array, Array, int], Array], key: Array, logits: Array, shape: Shape
) -> Array:
    """`draw(key, row, count)` once for each row, with as many draws as broadcast from it."""
    batch = (1,) * (len(shape) + 1 - logits.ndim) + logits.shape[:-1]
    own = [axis for axis, size in enumerate(batch) if size != 1]
    order = own + [axis for axis in range(len(shape)) if axis not in own]
    rows = lax.stop_gradient(logits).reshape(-1, logits.shape[-1])
    count = math.prod(shape[axis] for axis in order[len(own) :])
    draws = jax.vmap(lambda key, row: draw(key, row, count))(random.split(key, len(rows)), rows)
    draws = jnp.where(_is_valid(rows)[:, None], draws, -1)
    return draws.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _invert(key: Array, logits: Array, count: int) -> Array:
    return Shares.of(logits, _SLOTS)[0].draw(key, (count,), _SLOTS)


def _race(key: Array, logits: Array, count: int) -> Array:
    size = max(1, min(count, noise_block_size() // len(logits)))

    def draw_block(key: Array) -> Array:
        noise = random.gumbel(key, (size, len(logits)), logits.dtype)
        return lax.argmax(shifted(logits) + noise, 1, np.int32)

    return lax.map(draw_block, random.split(key, math.ceil(count / size))).ravel()[:count]


@tuned_jit(static_argnums=2)
def _without_replacement(key: Array, logits: Array, count: int) -> Array:
    logits = lax.stop_gradient(logits)
    noise = random.gumbel(key, logits.shape, logits.dtype)
    # Measured from the last logit that could be chosen, no contested one rounds its noise away.
    last = top_k(logits, count)[0][..., -1:]
    _, chosen = top_k(logits - last + noise, count)
    high, low = two_sum(*(jnp.take_along_axis(terms, chosen, -1) for terms in (logits, noise)))
    *_, in_order = lax.sort((-high, -low, chosen), num_keys=2)
    return jnp.where(_is_valid(logits)[..., None] & (last > -np.inf), in_order, -1)
