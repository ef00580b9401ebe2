"""Densities that are worked out from the unconstrained value, in log space.

These distributions can hold mass nearer to a bound than any float: Beta(1, 0.1) has a fortieth of
it within 1e-16 of 1. Each function here includes the Jacobian, and never forms the value.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid
from jax.scipy.special import betaln, gammaln
from jaxtyping import Array

from jaxsample.targets._supports import constrain, kind_of, log_shares

# For `clipped`: all of a float's digits, and a share that shows whether the last ones matter.
ALL_DIGITS, FEWER_DIGITS = 1.0, 0.75


def is_in_log_space(distribution: Any) -> bool:
    return _formula(base_of(distribution)) is not None


def free_log_density(distribution: Any, free: Array) -> Array:
    """Shaped as the distribution's own `log_prob`."""
    base = base_of(distribution)
    formula = _formula(base)
    assert formula is not None
    return sum_last(formula(base, free), distribution.event_dim - base.event_dim)


def sum_last(terms: Array, num_axes: int) -> Array:
    return jnp.sum(terms, range(jnp.ndim(terms) - num_axes, jnp.ndim(terms)))


def clipped(distribution: Any, free: Array, digits: float) -> Array:
    """The value, no nearer to a bound than a share `digits` of a float's range allows."""
    limits, support = np.finfo(free.dtype), base_of(distribution).support
    lowest = float(digits * np.log(limits.tiny) + 1)
    if kind_of(support) == "simplex":
        return jnp.exp(jnp.maximum(log_shares(free), lowest))
    highest = float(-digits * np.log(limits.eps)) if hasattr(support, "upper_bound") else -lowest
    return constrain(support, jnp.clip(free, lowest, highest))[0]


def base_of(distribution: Any) -> Any:
    from numpyro.distributions import ExpandedDistribution, Independent

    while isinstance(distribution, ExpandedDistribution | Independent):
        distribution = distribution.base_dist
    return distribution


def _formula(distribution: Any) -> Callable[[Any, Array], Array] | None:
    """By exact type, as a subclass may have another density."""
    kind = type(distribution)
    return _FORMULAS.get(kind.__name__) if kind.__module__.startswith("numpyro.") else None


def _beta(own: Any, logit: Array) -> Array:
    a, b = own.concentration1, own.concentration0
    return a * log_sigmoid(logit) + b * log_sigmoid(-logit) - betaln(a, b)


def _kumaraswamy(own: Any, logit: Array) -> Array:
    a, b = own.concentration1, own.concentration0
    log_x, log_rest = log_sigmoid(logit), log_sigmoid(-logit)
    # Near 1, 1 - x^a is a (1 - x).
    last = float(-np.log(np.finfo(logit.dtype).eps))
    log_tail = jnp.log(-jnp.expm1(a * log_sigmoid(jnp.minimum(logit, last))))
    log_tail -= jax.nn.relu(logit - last)
    return a * log_x + log_rest + (b - 1) * log_tail + jnp.log(a * b)


def _dirichlet(own: Any, free: Array) -> Array:
    alpha = jnp.asarray(own.concentration)
    return (alpha * log_shares(free) - gammaln(alpha)).sum(-1) + gammaln(alpha.sum(-1))


def _gamma(own: Any, log_x: Array) -> Array:
    scaled = log_x + jnp.log(own.rate)
    return own.concentration * scaled - jnp.exp(scaled) - gammaln(own.concentration)


def _weibull(own: Any, log_x: Array) -> Array:
    scaled = own.concentration * (log_x - jnp.log(own.scale))
    return scaled - jnp.exp(scaled) + jnp.log(own.concentration)


_FORMULAS: dict[str, Callable[[Any, Array], Array]] = {
    "Beta": _beta,
    "BetaProportion": _beta,
    "Chi2": _gamma,
    "Dirichlet": _dirichlet,
    "Gamma": _gamma,
    "InverseGamma": lambda own, log_x: _gamma(own, -log_x),
    "Kumaraswamy": _kumaraswamy,
    "LogNormal": lambda own, log_x: own.base_dist.log_prob(log_x),
    "Weibull": _weibull,
}
