"""A target over many chains: in parts, or differing from chain to chain as a block's does."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxsample._core.struct import Struct, static
from jaxsample._core.xla.batch_last import over_last_axis
from jaxsample._core.xla.fast_functions import with_fast_logaddexp
from jaxsample.targets._reference import Tempered


class InParts(Struct):
    """A function of one position, which `over_chains` gives `batch_size` chains at a time."""

    function: Callable[[PyTree], Any]
    batch_size: int = static()

    def __call__(self, position: PyTree) -> Any:
        return self.function(position)


class Conditional(Struct):
    """`function(position, given)`, where the leaves of `given` end in the chain axis."""

    function: Callable[[PyTree, PyTree], Array]
    given: PyTree
    batch_size: int | None = static(default=None)

    def __call__(self, position: PyTree) -> NoReturn:
        raise TypeError(
            "Inside Gibbs, each chain has a target of its own. Evaluate it with "
            "js.mcmc.log_densities(target, positions), or the kernel's init."
        )


class _Unconditional(Struct):
    target: Callable[[PyTree], Array]

    def __call__(self, position: PyTree, given: None) -> Array:
        return self.target(position)


def in_parts(function: Callable[[PyTree], Any], batch_size: int | None) -> Callable[[PyTree], Any]:
    return function if batch_size is None else InParts(function, batch_size)


def as_conditional(target: Any) -> Conditional:
    if isinstance(target, Conditional):
        return target
    costly = target.other if isinstance(target, Tempered) else target
    batch_size = costly.batch_size if isinstance(costly, InParts) else None
    return Conditional(_Unconditional(target), None, batch_size)


def for_chains(target: Any, chains: slice) -> Conditional:
    """The target of only some of the chains."""
    whole = as_conditional(target)
    return whole.replace(given=jax.tree.map(lambda leaf: leaf[..., chains], whole.given))


def over_chains(
    target: Any, positions: PyTree, transform: Callable[..., Any] = lambda function: function
) -> PyTree:
    """The target, or a `transform` of it such as its gradient, at each chain's position."""
    whole = as_conditional(target)
    function = transform(with_fast_logaddexp(whole.function))
    if whole.batch_size is None:
        return over_last_axis(function, positions, whole.given)
    rows = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), (positions, whole.given))
    outputs = jax.lax.map(lambda row: function(*row), rows, batch_size=whole.batch_size)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), outputs)
