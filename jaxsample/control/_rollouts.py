"""The total cost of many sequences of controls from one state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction, require_like, trace_function
from jaxsample._core.trees import cast_like


class System(Struct):
    """A user's dynamics and costs, traced."""

    dynamics: TracedFunction
    cost: TracedFunction
    terminal_cost: TracedFunction | None

    def total_costs(self, x: PyTree, controls: Float[Array, "horizon *u n"]) -> Float[Array, " n"]:
        size, dtype = controls.shape[-1], controls.dtype

        def step(carry: tuple[PyTree, Array], row: tuple[Array, Array]) -> tuple[Any, None]:
            states, totals = carry
            costs = jax.vmap(self.cost, (-1, -1, None))(states, *row)
            moved = jax.vmap(self.dynamics, (-1, -1, None), -1)(states, *row)
            return (cast_like(moved, states), totals + costs.astype(dtype)), None

        starts = jax.tree.map(lambda leaf: jnp.repeat(leaf[..., None], size, -1), x)
        times = lax.iota(np.int32, len(controls))
        (ends, totals), _ = lax.scan(step, (starts, jnp.zeros(size, dtype)), (controls, times))
        if self.terminal_cost is None:
            return totals
        return totals + jax.vmap(self.terminal_cost, -1)(ends).astype(dtype)


def trace_system(
    dynamics: Callable[..., PyTree],
    cost: Callable[..., Array],
    terminal_cost: Callable[..., Array] | None,
    x: PyTree,
    u: jax.ShapeDtypeStruct,
) -> System:
    t = jax.ShapeDtypeStruct((), np.int32)
    moved = trace_function("dynamics", dynamics, x, u, t)
    require_like("dynamics", moved.output, "state", x)
    last = None if terminal_cost is None else trace_cost("terminal_cost", terminal_cost, x)
    return System(moved, trace_cost("cost", cost, x, u, t), last)


def trace_cost(name: str, cost: Callable[..., Array], *examples: PyTree) -> TracedFunction:
    traced = trace_function(name, cost, *examples)
    if getattr(traced.output, "shape", None) != ():
        raise ValueError(
            f"{name} must return one number, but returned {jax.tree.map(np.shape, traced.output)}. "
            "Add up its terms with jnp.sum; the library does the batching."
        )
    return traced
