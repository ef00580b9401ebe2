"""A prior and a likelihood, as functions of one unconstrained position."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.distributions import Distribution, as_joint_pair, is_distribution, support_of
from jaxsample._core.numerics.float64 import widened
from jaxsample._core.ordered import map_in_order
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.tracing.functions import TracedFunction, require_scalar, trace_function
from jaxsample.random._shared import as_fast_distribution
from jaxsample.targets import Target
from jaxsample.targets._shared import (
    as_reference,
    example_draw,
    in_working_precision,
    reading_in_order,
    with_priors,
)


class Posterior(NamedTuple):
    """`target` is their product, with the constraints."""

    prior: Distribution
    log_likelihood: TracedFunction
    target: Target


def as_posterior(
    prior: Any, log_likelihood: Callable[[PyTree], Array] | None, constraints: PyTree
) -> Posterior:
    if isinstance(prior, Target) != (log_likelihood is None):
        raise TypeError("Give a prior and a log_likelihood, or a from_numpyro target alone.")
    if log_likelihood is None:
        if constraints is not None:
            raise TypeError("A model brings its own constraints; leave constraints out.")
        target = in_working_precision(prior)
        reference = as_reference("prior", None, target)
        ratio = Partial(
            lambda whole, own, x: whole(x) - own(x), target.log_density, reference.log_prob
        )
        return Posterior(reference, trace_function("the model", ratio, target.centre), target)
    prior = widened(prior)
    joint = as_fast_distribution("prior", as_joint_pair(prior))
    example = example_draw(joint.sample, jax.tree.map(support_of, prior, is_leaf=is_distribution))
    order = map_in_order(lambda _: 0, prior, is_leaf=is_distribution)
    log_likelihood = reading_in_order("log_likelihood", log_likelihood, order)
    own = trace_function("log_likelihood", log_likelihood, example)
    require_scalar("log_likelihood", own)
    if own.output.dtype.itemsize < 4:
        raise TypeError(f"log_likelihood returns {own.output.dtype}. Compute it in float32.")
    target = with_priors(prior, log_likelihood, example, constraints)
    log_prior = with_priors(prior, None, example, constraints).log_density
    free = Partial(lambda own, to_values, x: own(to_values(x)), own, target.to_values)
    return Posterior(
        as_reference("prior", joint, target, log_prior),
        trace_function("log_likelihood", free, target.centre),
        target,
    )


def undeclared_simplex(positions: PyTree) -> Problem:
    """Moves would leave the plane in which all the prior's draws lie."""
    vectors = [leaf for leaf in _real_leaves(positions) if leaf.ndim > 1 and leaf.shape[-2] > 1]
    is_planar = [(abs(leaf.sum(-2) - 1) < 1e-5).all(-1).any() for leaf in vectors]
    return invalid(
        jnp.any(jnp.array(is_planar, bool)),
        "The prior's draws sum to 1. Say so with constraints=, and NumPyro's constraints.simplex.",
    )


def _real_leaves(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype.kind == "f"]
