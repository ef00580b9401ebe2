"""A change of variables that removes the funnels of a model's location-scale sites.

Let exp(slope z - precision z² / 2) stand in for all the terms below a site z ~ Normal(loc, scale).
Given `loc` and `scale`, z is then normal, and chains move in its standard score. Element by
element, that is non-centred where the scale is small, and centred where the data are strong
(Kleppe, 2019). Any stand-in gives exact draws; a good one gives them sooner.
"""

import copy
import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, PyTree

from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample.targets._log_space import base_of

_JOINT = "MultivariateNormal"
_LIGHT, _HEAVY = ("Normal", "Laplace", "Logistic", "Gumbel", _JOINT), ("StudentT", "Cauchy")
# Beyond about this score, a heavy tail is crossed in the logarithm.
_CORE = 3.0
_VERY_WIDE = 1e6


class Frame(NamedTuple):
    """A site's unconstrained value is `loc + scale * standard`."""

    loc: Array
    scale: Array
    standard: Array

    @property
    def value(self) -> Array:
        return self.loc + self.scale * self.standard


class StandIn(Struct):
    """For one site, with each field shaped like its position.

    Attributes:
        width: of the normal that stands in for the site's own distribution, in units of its scale.
            A heavy tail holds an outlier only as loosely as a far wider normal would.
        nudge: zero, and added to the site's value. Its gradient is the slope of the terms below.
    """

    precision: Array
    slope: Array
    width: Array
    nudge: Array
    has_heavy_tails: bool = static()

    @classmethod
    def neutral(cls, like: Array, has_heavy_tails: bool) -> Self:
        """One that leaves a position as it is, so that `init` and `starts` keep their meaning."""
        zeros: Any = np.zeros(like.shape, like.dtype)
        return cls(zeros + 1, zeros, zeros + _VERY_WIDE, zeros, has_heavy_tails)

    def conditional(self, loc: Array, scale: Array) -> tuple[Array, Array]:
        """The mean and sd of `Frame.standard`, given all else."""
        prior_sd = self.width * scale
        sd = self.width * lax.rsqrt(1 + self.precision * prior_sd * prior_sd)
        return sd * scale * sd * (self.slope - self.precision * loc), sd

    def standardized(self, free: Array, loc: Array, scale: Array) -> tuple[Array, Array]:
        """`Frame.standard` at a position, and the log of its derivative."""
        mean, sd = self.conditional(loc, scale)
        log_det = jnp.log(sd)
        if self.has_heavy_tails:
            log_det += jnp.logaddexp(free / self._core, -free / self._core) - math.log(2)
            free = self._core * jnp.sinh(free / self._core)
        return mean + sd * free, log_det

    def position(self, frame: Frame) -> Array:
        """The inverse of `standardized`."""
        mean, sd = self.conditional(frame.loc, frame.scale)
        free = (frame.standard - mean) / sd
        return self._core * jnp.arcsinh(free / self._core) if self.has_heavy_tails else free

    @property
    def _core(self) -> Array:
        return _CORE * self.width


class Rescaling(Struct):
    """A rescaled model's stand-ins, and the functions of a position from which they are fitted."""

    stand_ins: dict[str, StandIn]
    frames: TracedFunction
    log_density: TracedFunction

    def nudged_log_density(self, nudges: dict[str, Array], position: PyTree) -> Array:
        nudged = {name: own.replace(nudge=nudges[name]) for name, own in self.stand_ins.items()}
        return self.log_density.with_other_first(nudged)(position)


def family_of(distribution: Any) -> Any:
    """The location-scale distribution of a site's unconstrained value, or None."""
    base = base_of(distribution)
    # By exact type, as a subclass may have another density.
    name = type(base).__name__ if type(base).__module__.startswith("numpyro.") else None
    return base.base_dist if name == "LogNormal" else base if name in _LIGHT + _HEAVY else None


def has_heavy_tails(family: Any) -> bool:
    return type(family).__name__ in _HEAVY


def scale_of(family: Any) -> Array:
    return family.scale_tril if type(family).__name__ == _JOINT else family.scale


def by_element(family: Any, stand_in: StandIn, free: Array) -> Any:
    """A multivariate normal as each element's normal given those before; any other as it is."""
    if type(family).__name__ != _JOINT:
        return family
    from numpyro.distributions import Normal

    scale, earlier = jnp.diagonal(family.scale_tril, 0, -2, -1), jnp.tril(family.scale_tril, -1)
    # An element's standard value is linear in its location, and that in the earlier ones.
    alone, log_sd = stand_in.standardized(free, family.loc, scale)
    response = jnp.exp(2 * log_sd) * scale * stand_in.precision
    standard = solve_triangular(
        response[..., None] * earlier, alone[..., None], lower=True, unit_diagonal=True
    )
    return Normal(family.loc + (earlier * standard.mT).sum(-1), scale, validate_args=False)


def standard_log_density(family: Any, standard: Array) -> Array:
    """Formed from the value, it would be lost in rounding wherever the scale is tiny."""
    unit = copy.copy(family)
    unit.loc, unit.scale = 0.0, 1.0
    return jnp.where(family.scale > 0, unit.log_prob(standard), -jnp.inf)
