"""A normalised distribution from which a path of densities leads to a target."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.distributions import Distribution, as_distribution, as_joint_pair
from jaxsample._core.functions import require_like
from jaxsample._core.struct import Struct
from jaxsample._core.trees import cast_like, shapes_as_text
from jaxsample.random._draws import as_fast_distribution
from jaxsample.targets._target import Target


class Tempered(Struct):
    """The log density `reference_power * reference(x) + power * other(x)`."""

    reference: Callable[[PyTree], Array]
    other: Callable[[PyTree], Array]
    reference_power: Array | float
    power: Array

    def __call__(self, position: PyTree) -> Array:
        base, other = self.reference(position), self.other(position)
        base = jnp.where(self.reference_power == 0, 0, self.reference_power * base)
        return (base + self.power * other).astype(other.dtype)


def as_reference(name: str, value: Any, target: Target) -> Distribution:
    """A distribution of the target's own values, or its prior, moved to unconstrained space.

    A draw outside the target's constraints is NaN.
    """
    source = target.source
    own = as_fast_distribution(name, source.prior(name) if value is None else as_joint_pair(value))
    _require_like_position(name, own, source.latent(target.to_values.output))

    def sample(own: Distribution, target: Target, key: Array) -> PyTree:
        return target.source.unconstrain(target, own.sample(key), name)

    def log_prob(own: Distribution, target: Target, position: PyTree) -> Array:
        values = cast_like(source.latent(target.to_values(position)), own.sample.output)
        return own.log_prob(values) + target.source.log_jacobian(position)

    return as_distribution(name, (Partial(sample, own, target), Partial(log_prob, own, target)))


def as_free_reference(name: str, value: Any, position: PyTree) -> Distribution:
    """A distribution of positions themselves."""
    reference = (
        value
        if isinstance(value, Distribution)
        else as_fast_distribution(name, as_joint_pair(value))
    )
    _require_like_position(name, reference, position)
    return reference


def _require_like_position(name: str, distribution: Distribution, position: PyTree) -> None:
    try:
        require_like(name, distribution.sample.output, "position", position)
    except ValueError:
        drawn, wanted = shapes_as_text((distribution.sample.output, position))
        raise ValueError(
            f"{name} draws {drawn}, but a position is {wanted}. For a vector, use "
            ".expand(shape).to_event(1); for a dict, a dict of distributions."
        ) from None
