"""Targets that differ from chain to chain, as a block's does given the other blocks."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jaxtyping import Array, PyTree

from jaxsample._core.struct import Struct


class Conditional(Struct):
    """`function(position, given)`, where the leaves of `given` end in the chain axis."""

    function: Callable[[PyTree, PyTree], Array]
    given: PyTree

    def __call__(self, position: PyTree) -> NoReturn:
        raise TypeError(
            "Inside Gibbs, each chain has a target of its own. Evaluate it with "
            "js.mcmc.log_densities(target, positions), or the kernel's init."
        )


class _Unconditional(Struct):
    target: Callable[[PyTree], Array]

    def __call__(self, position: PyTree, given: None) -> Array:
        return self.target(position)


def as_conditional(target: Any) -> Conditional:
    return target if isinstance(target, Conditional) else Conditional(_Unconditional(target), None)


def for_chains(target: Any, chains: slice) -> Conditional:
    """The target of only some of the chains."""
    whole = as_conditional(target)
    return whole.replace(given=jax.tree.map(lambda leaf: leaf[..., chains], whole.given))


def over_chains(
    target: Any, positions: PyTree, transform: Callable[..., Any] = lambda function: function
) -> PyTree:
    """The target, or a `transform` of it such as its gradient, at each chain's position."""
    whole = as_conditional(target)
    return jax.vmap(transform(whole.function), -1, -1)(positions, whole.given)
