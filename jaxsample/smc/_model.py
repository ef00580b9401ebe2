"""A state-space model, as functions of one particle."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_arrays
from jaxsample._core.distributions import as_pair, as_pytree_distribution, is_distribution
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import (
    TracedFunction,
    as_pytree_function,
    require_like,
    require_scalar,
    trace_function,
)
from jaxsample._core.trees import cast_like
from jaxsample.random._shared import trace_sampler


class StateSpaceModel(Struct):
    """States `x`, observations `y` and inputs `u` are pytrees; with no inputs, `u` is None.

    Attributes:
        initial: `initial(key)` draws the state at the first observation. A distribution will do.
        transition: `transition(key, x, u)` draws the next state. `u` is that of the new step.
        log_likelihood: `log_likelihood(y, x, u)`, with its constants if the evidence matters.
        log_transition: `log_transition(to, from_, u)`. Smoothing and `proposal` need it.
        proposal: `proposal(x, y, u)` gives a distribution to draw the next state from, which
            may look at its observation.
        initial_proposal: `initial_proposal(y, u)` does so for the first state. It needs `initial`
            to be a distribution.
    """

    initial: Any
    transition: Callable[[Array, PyTree, PyTree], PyTree]
    log_likelihood: Callable[[PyTree, PyTree, PyTree], Array]
    log_transition: Callable[[PyTree, PyTree, PyTree], Array] | None = None
    proposal: Callable[[PyTree, PyTree, PyTree], Any] | None = None
    initial_proposal: Callable[[PyTree, PyTree], Any] | None = None

    def __post_init__(self) -> None:
        if self.proposal is not None and self.log_transition is None:
            raise ValueError("A model with a proposal needs log_transition, to weigh its draws.")
        if self.initial_proposal is not None and not is_distribution(self.initial):
            raise ValueError(
                "With an initial_proposal, initial must be a distribution or a pair "
                "(sample(key), log_prob(x)), to weigh the proposal's draws."
            )
        for name, value in vars(self).items():
            if name == "initial" and is_distribution(value):
                vars(self)[name] = as_pytree_distribution(name, value)
            elif value is not None or name in ("initial", "transition", "log_likelihood"):
                vars(self)[name] = as_pytree_function(name, value)


class Steps(Struct):
    """A model traced for one step. The guided draws also return their log weights."""

    transition: TracedFunction
    log_likelihood: TracedFunction
    guided: TracedFunction | None
    guided_initial: TracedFunction | None


def require_model(model: Any) -> None:
    if not isinstance(model, StateSpaceModel):
        raise TypeError(
            "model must be a js.smc.StateSpaceModel(initial, transition, log_likelihood); got "
            f"{type(model).__name__}."
        )


def trace_initial(model: StateSpaceModel) -> TracedFunction:
    def draw(initial: Any, key: Array) -> PyTree:
        sample = as_pair("initial", initial)[0] if is_distribution(initial) else initial
        return as_arrays("The state that initial returns", sample(key))

    traced = trace_sampler("initial", Partial(draw, model.initial))
    if not sum(leaf.size for leaf in jax.tree.leaves(traced.output)):
        raise ValueError("initial must return a state that holds at least one number.")
    return traced


def trace_steps(model: StateSpaceModel, x: PyTree, y: PyTree, u: PyTree) -> Steps:
    """For states, observations and inputs shaped like `x`, `y` and `u`."""
    transition = trace_sampler("transition", model.transition, x, u)
    require_like("transition", transition.output, "state", x)
    log_likelihood = trace_function("log_likelihood", model.log_likelihood, y, x, u)
    require_scalar("log_likelihood", log_likelihood)
    guided = guided_initial = None
    if model.proposal is not None:
        density = trace_log_transition(model, x, u)
        guided = trace_sampler("proposal", Partial(_guided, model.proposal, density), x, y, u)
    if model.initial_proposal is not None:
        draw = Partial(_guided_initial, model.initial_proposal, model.initial)
        guided_initial = trace_sampler("initial_proposal", draw, x, y, u)
    return Steps(transition, log_likelihood, guided, guided_initial)


def trace_log_transition(model: StateSpaceModel, x: PyTree, u: PyTree) -> TracedFunction | None:
    if model.log_transition is None:
        return None
    traced = trace_function("log_transition", model.log_transition, x, x, u)
    require_scalar("log_transition", traced)
    return traced


def _guided(
    proposal: Callable[..., Any], density: TracedFunction, key: Array, x: PyTree, y: PyTree, u: Any
) -> tuple[PyTree, Array]:
    drawn, log_proposal = _propose("proposal", proposal(x, y, u), key, x)
    return drawn, density(drawn, x, u) - log_proposal


def _guided_initial(
    proposal: Callable[..., Any], initial: Any, key: Array, x: PyTree, y: PyTree, u: PyTree
) -> tuple[PyTree, Array]:
    drawn, log_proposal = _propose("initial_proposal", proposal(y, u), key, x)
    return drawn, as_pair("initial", initial)[1](drawn) - log_proposal


def _propose(name: str, distribution: Any, key: Array, like: PyTree) -> tuple[PyTree, Array]:
    sample, log_prob = as_pair(f"What {name} returns", distribution)
    drawn = as_arrays(f"{name}'s draw", sample(key))
    require_like(name, drawn, "state", like)
    drawn = cast_like(drawn, like)
    log_density = jnp.asarray(log_prob(drawn))
    if log_density.shape:
        raise ValueError(f"{name}'s log_prob must be a scalar; got shape {log_density.shape}.")
    return drawn, log_density
