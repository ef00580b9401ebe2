"""A few chains stuck far from the rest, which barely move R-hat."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jaxsample.diagnostics._quantities import Chains, as_draws, for_each_quantity
from jaxsample.diagnostics._ranks import pilot_quartiles

# Tukey's far fence, in interquartile ranges: 4.7 sd for a normal.
_FENCE = 3.0


def outlying_chains(draws: PyTree) -> PyTree:
    """Which chains lie wholly where the others hardly go, shaped chain x ....

    A chain is outlying if all its draws are over three interquartile ranges beyond a quartile,
    and such chains hold most of the draws out there. A heavy tail that many chains visit is not.
    """
    return for_each_quantity(_outlying_chains, as_draws(draws, minimum=2))


def beyond_fences(chains: Chains, quartiles: tuple[Array, Array, Array]) -> Bool[Array, " chain"]:
    lower, _, upper = quartiles
    reach = _FENCE * (upper - lower)
    visits = jnp.sum((chains < lower - reach) | (chains > upper + reach), axis=1)
    stuck = visits == chains.shape[1]
    return stuck & (2 * jnp.sum(visits * stuck) > jnp.sum(visits))


def _outlying_chains(chains: Chains) -> Bool[Array, " chain"]:
    return beyond_fences(chains, pilot_quartiles(chains))
