"""From costs to weights. A cost that is not finite gets none; if none is finite, all are NaN."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_count, as_real, as_setting
from jaxsample._core.xla.fusion import short_loop, top_k
from jaxsample._core.xla.tuned_jit import tuned_jit

# The temperature is sought among this many powers of two, from below the least gap to the best.
_OCTAVES, _BISECTIONS = 64, 9
ELITE_SHARE = 0.1


def mppi_weights(costs: ArrayLike, temperature: ArrayLike | None = None) -> Array:
    """Probabilities in proportion to exp(-cost / temperature).

    Without a temperature, it takes the one at which the ESS is a tenth of the number of finite
    costs, whatever their scale.

    >>> [round(weight, 3) for weight in mppi_weights([200, 201, 205, jnp.nan], 1.0).tolist()]
    [0.727, 0.268, 0.005, 0.0]
    """
    if temperature is not None:
        temperature = as_setting("temperature", temperature, positive=True)
    return _mppi_weights(_as_costs(costs), temperature)


def elite_weights(costs: ArrayLike, num_elites: int) -> Array:
    """Equal probabilities for the `num_elites` lowest costs; ties go to the first."""
    costs = _as_costs(costs)
    return _elite_weights(costs, as_count("num_elites", num_elites, maximum=len(costs)))


def ranked_last(costs: Array) -> Array:
    """Costs that are not finite, as +inf."""
    return jnp.where(jnp.isfinite(costs), costs, jnp.inf)


def _as_costs(costs: ArrayLike) -> Array:
    values = as_real("costs", costs)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"costs must have one axis, not empty; got shape {values.shape}.")
    return values


@tuned_jit()
def _mppi_weights(costs: Array, temperature: Array | None) -> Array:
    costs = ranked_last(costs)
    excess = costs - lax.stop_gradient(costs.min())
    is_finite = costs < jnp.inf
    if temperature is None:
        temperature = _temperature_for(lax.stop_gradient(excess), ELITE_SHARE * is_finite.sum())
    weights = jnp.where(is_finite, jnp.exp(-jnp.where(is_finite, excess, 0) / temperature), 0)
    return (weights / jnp.where(temperature > 0, weights.sum(), jnp.nan)).astype(costs.dtype)


def _temperature_for(excess: Array, ess: Array) -> Array:
    # Measured from the best costs, the bracket holds however large a penalty the worst paid.
    least = jnp.where(excess > 0, excess, jnp.inf).min()
    least = jnp.where(least < jnp.inf, jnp.maximum(least, 2.0**-100), 1)

    def bisect(turn: Array, octave: Array) -> Array:
        weights = jnp.exp(-(excess / least) * jnp.exp2(-octave))
        is_sharp = weights.sum() ** 2 < ess * (weights**2).sum()
        change = _OCTAVES / 4 * jnp.exp2(-turn.astype(octave.dtype))
        return octave + jnp.where(is_sharp, change, -change)

    middle = jnp.array(_OCTAVES / 2 - 4, excess.dtype)
    return least * jnp.exp2(short_loop(_BISECTIONS, bisect, middle))


@tuned_jit(static_argnums=1)
def _elite_weights(costs: Array, num_elites: int) -> Array:
    gains, places = top_k(-ranked_last(lax.stop_gradient(costs)), num_elites)
    counted = (gains > -np.inf).astype(costs.dtype)
    return jnp.zeros_like(costs).at[places].set(counted) / counted.sum()
