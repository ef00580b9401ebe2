"""A prior and a likelihood, as functions of one unconstrained position."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.distributions import Distribution, as_joint_pair, is_distribution
from jaxsample._core.functions import TracedFunction, require_scalar, trace_function
from jaxsample.random._draws import as_fast_distribution
from jaxsample.targets import Target
from jaxsample.targets._density import evaluate, from_density
from jaxsample.targets._reference import as_reference


class Posterior(NamedTuple):
    prior: Distribution
    log_likelihood: TracedFunction
    constrain: TracedFunction


def as_posterior(prior: Any, log_likelihood: Callable[[PyTree], Array] | None) -> Posterior:
    if isinstance(prior, Target) != (log_likelihood is None):
        raise TypeError("Give a prior and a log_likelihood, or a from_numpyro target alone.")
    if log_likelihood is None:
        reference = as_reference("prior", None, prior)
        ratio = Partial(
            lambda whole, own, x: whole(x) - own(x), prior.log_density, reference.log_prob
        )
        return Posterior(
            reference, trace_function("the model", ratio, prior.centre), prior.constrain
        )
    joint = as_fast_distribution("prior", as_joint_pair(prior))
    example = evaluate(joint.sample, jax.random.key(0, impl="threefry2x32"))
    supports = jax.tree.map(_continuous_support, prior, is_leaf=is_distribution)
    is_bounded = bool(jax.tree.leaves(supports, is_leaf=lambda node: hasattr(node, "is_discrete")))
    target = from_density(joint.log_prob, example, supports if is_bounded else None)
    own = trace_function("log_likelihood", log_likelihood, example)
    require_scalar("log_likelihood", own)
    if own.output.dtype.itemsize < 4:
        raise TypeError(f"log_likelihood returns {own.output.dtype}. Compute it in float32.")
    free = Partial(lambda own, constrain, x: own(constrain(x)), own, target.constrain)
    return Posterior(
        as_reference("prior", joint, target),
        trace_function("log_likelihood", free, target.centre),
        target.constrain,
    )


def _continuous_support(distribution: Any) -> Any:
    support = getattr(distribution, "support", None)
    return None if getattr(support, "is_discrete", True) else support
