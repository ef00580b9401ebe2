"""Metropolis-Hastings with a user's proposal."""

from collections.abc import Callable
from typing import Self

import jax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.distributions import example_key
from jaxsample._core.tracing.functions import (
    TracedFunction,
    as_pytree_function,
    require_like,
    require_scalar,
    trace_function,
)
from jaxsample._core.trees import cast_like
from jaxsample.mcmc._checks.balance import Flows, trial_flows
from jaxsample.mcmc._kernel import Info, Kernel, LogDensity, Report, State, accept_or_reject

# A trial costs as much as a step, and steps in a row say much the same.
_SHARE_TESTED = 1 / 16


class MetropolisInfo(Info):
    flows: Flows


class MetropolisHastings(Kernel):
    """Any proposal, with the Hastings (1970) correction, on pytrees of reals or integers.

    Where there are constraints, proposals are made in the unconstrained space. A wrong
    correction shows in the draws, which are tested against the target.

    Attributes:
        propose: `propose(key, x)` gives one new position.
        log_proposal: `log_proposal(to, from_)` is its log density. None means that it is symmetric.
    """

    propose: Callable[[Array, PyTree], PyTree]
    log_proposal: Callable[[PyTree, PyTree], Array] | None = None

    def __post_init__(self) -> None:
        vars(self)["propose"] = as_pytree_function("propose", self.propose)
        if self.log_proposal is not None:
            vars(self)["log_proposal"] = as_pytree_function("log_proposal", self.log_proposal)

    def prepare(self, target: TracedFunction, position: PyTree) -> Self:
        propose = trace_function("propose", self.propose, example_key(), position)
        require_like("propose", propose.output, "position", position)
        if self.log_proposal is None:
            return self.replace(propose=propose)
        log_proposal = trace_function("log_proposal", self.log_proposal, position, position)
        require_scalar("log_proposal", log_proposal)
        return self.replace(propose=propose, log_proposal=log_proposal)

    def noise(self, key: Array, state: State) -> tuple[Array, ...]:
        propose_key, accept_key, trial_key = random.split(key, 3)
        size, dtype = len(state.log_density), state.log_density.dtype
        uniforms = random.uniform(accept_key, size + 1, dtype)
        return random.split(propose_key, size), uniforms[1:], trial_key, uniforms[0] < _SHARE_TESTED

    def move(
        self, noise: tuple[Array, ...], target: LogDensity, state: State, tuning: None
    ) -> tuple[State, Info]:
        keys, uniform, trial_key, is_tested = noise
        old = state.position
        new = jax.vmap(self.propose, in_axes=(0, -1), out_axes=-1)(keys, old)
        proposal = self.init(target, cast_like(new, old))
        log_ratio = proposal.log_density - state.log_density
        if self.log_proposal is not None:
            log_proposal = jax.vmap(self.log_proposal, in_axes=-1)
            log_ratio += log_proposal(old, proposal.position) - log_proposal(proposal.position, old)
        state, acceptance = accept_or_reject(uniform, log_ratio, proposal, state)
        flows = trial_flows(trial_key, target, state, is_tested)
        return state, MetropolisInfo(acceptance.astype(uniform.dtype), None, flows)

    def tally(self, state: State, info: MetropolisInfo) -> Flows:
        return info.flows

    def report(self, tuning: None, totals: Flows) -> Report:
        advice = (
            "Unless the chains have not mixed, log_proposal(to, from_) is not the density of "
            "propose, or is left out though the proposal is not symmetric."
        )
        return Report({}, (totals.imbalance(advice),))
