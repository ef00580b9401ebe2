"""A normalised distribution from which a path of densities leads to a target."""

from collections.abc import Callable
from typing import Any

from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.distributions import Distribution, as_distribution, as_joint_pair
from jaxsample._core.numerics.float64 import widened
from jaxsample._core.report.names import Name, map_named
from jaxsample._core.tracing.functions import TracedFunction, require_like
from jaxsample._core.trees import cast_like, shapes_as_text
from jaxsample.random._shared import as_fast_distribution, trace_sampler
from jaxsample.targets._supports import off_zero, with_random_radius
from jaxsample.targets._target import Target


def as_reference(
    name: str, value: Any, target: Target, log_prob: Callable[[PyTree], Array] | None = None
) -> Distribution:
    """A distribution of the target's own values, or its prior, moved to unconstrained space.

    A draw outside the target's constraints is NaN. `log_prob`, of a position, may be known already.
    """
    source = target.source
    if value is None:
        sample, log_prob = source.prior(name)
        draw = trace_sampler(f"{name}'s sample", sample)
    else:
        own = as_fast_distribution(name, as_joint_pair(widened(value)))
        draw, log_prob = own.sample, log_prob or Partial(_moved_log_prob, own, target)
    _require_like_position(name, draw, source.latent(target.to_values.output))
    return as_distribution(name, (Partial(_moved_draw, Name(name), draw, target), log_prob))


def _moved_draw(name: Name, draw: TracedFunction, target: Target, key: Array) -> PyTree:
    if circles := target.names_of("circle"):
        key, *radius_keys = random.split(key, 1 + len(circles))
    values = map_named(off_zero, target.names_of("log space"), draw(key))
    position = target.source.unconstrain(target, values, name.text)
    return map_named(
        lambda points: with_random_radius(radius_keys.pop(), points), circles, position
    )


def _moved_log_prob(own: Distribution, target: Target, position: PyTree) -> Array:
    values = cast_like(target.source.latent(target.to_values(position)), own.sample.output)
    return own.log_prob(values) + target.source.log_jacobian(position)


def as_free_reference(name: str, value: Any, position: PyTree) -> Distribution:
    """A distribution of positions themselves."""
    reference = (
        value
        if isinstance(value, Distribution)
        else as_fast_distribution(name, as_joint_pair(value))
    )
    _require_like_position(name, reference.sample, position)
    return reference


def _require_like_position(name: str, draw: TracedFunction, position: PyTree) -> None:
    try:
        require_like(name, draw.output, "position", position)
    except ValueError:
        drawn, wanted = shapes_as_text((draw.output, position))
        raise ValueError(
            f"{name} draws {drawn}, but a position is {wanted}. For a vector, use "
            ".expand(shape).to_event(1); for a dict, a dict of distributions."
        ) from None
