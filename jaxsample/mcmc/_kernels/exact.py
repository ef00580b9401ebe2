"""A user's exact draw of one block of a position."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_arrays
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction, as_pytree_function, require_like
from jaxsample._core.trees import all_finite, cast_like, tree_where
from jaxsample._core.xla.batch_last import vmap_last
from jaxsample._core.xla.fast_functions import with_fast_functions
from jaxsample._core.xla.fusion import materialize
from jaxsample.random._shared import neighbouring_keys, trace_sampler
from jaxsample.targets import Target

Names = Hashable | tuple[Hashable, ...]


def part_of(position: PyTree, names: Names) -> PyTree:
    return {name: position[name] for name in names} if isinstance(names, tuple) else position[names]


def with_part(position: PyTree, names: Names, part: PyTree) -> PyTree:
    return position | (part if isinstance(names, tuple) else {names: part})


class ExactDraw(Struct):
    """`draw(key, position)` gives the new position, whole, and whether the draw was kept."""

    draw: Callable[[Array, PyTree], PyTree]
    own: Callable[[Array, PyTree], PyTree] | None
    names: Names = static()

    @classmethod
    def of(cls, draw: Callable[[Array, PyTree], PyTree], names: Names) -> Self:
        own = as_pytree_function(f"The draw of {names!r}", draw)
        return cls(Partial(_replaced, _Block(own, names)), own, names)

    def constrained(self, target: Target) -> Self:
        return self.replace(draw=Partial(_constrained, _Block(self.own, self.names), target))

    def traced(self, position: PyTree) -> Self:
        if isinstance(self.draw, TracedFunction):
            return self
        draw = trace_sampler(f"the draw of {self.names!r}", self.draw, position)
        return self.replace(draw=draw, own=None)

    def apply(self, key: Array, positions: PyTree) -> tuple[PyTree, Array]:
        keys = neighbouring_keys(key, jax.tree.leaves(positions)[0].shape[-1])
        assert isinstance(self.draw, TracedFunction), "Call prepare first."
        return materialize(vmap_last(with_fast_functions(self.draw), (True, True), keys, positions))


class _Block(Struct):
    draw: Any
    names: Names = static()

    def __call__(self, key: Array, values: PyTree) -> PyTree:
        name, old = f"The draw of {self.names!r}", part_of(values, self.names)
        new = as_arrays(name, self.draw(key, dict(values)))
        require_like(name, new, "value", old)
        return cast_like(new, old)


def _replaced(block: _Block, key: Array, position: PyTree) -> tuple[PyTree, Array]:
    return with_part(position, block.names, block(key, position)), jnp.array(True)


def _constrained(
    block: _Block, target: Target, key: Array, position: PyTree
) -> tuple[PyTree, Array]:
    if not target.to_values.program.jaxpr.eqns:
        return _replaced(block, key, position)
    values, names = target.to_values(position), block.names

    def position_with(part: PyTree) -> PyTree:
        free = target.source.unconstrain(target, with_part(values, names, part), "The draw")
        if target.source.BOUNDS_MAY_MOVE:
            return free
        return with_part(position, names, part_of(free, names))

    drawn = block(key, values)
    # Rounding may put a draw on its bound, which has no unconstrained value.
    inside = position_with(jax.tree.map(_nudged, drawn, part_of(values, names)))
    free = position_with(drawn)
    free = tree_where(all_finite(free), free, inside)
    # Rejecting what is beyond the bound is a Metropolis step. A NaN is kept, to be reported.
    is_kept = all_finite(free) | ~all_finite(drawn)
    return tree_where(is_kept, free, position), is_kept


def _nudged(value: Array, toward: Array) -> Array:
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    limits = np.finfo(value.dtype)
    reach = jnp.maximum(2 * limits.eps * abs(value), limits.tiny / limits.eps)
    return value + jnp.clip(toward - value, -reach, reach)
