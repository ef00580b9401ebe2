"""Exact draws of small discrete variables, from the target alone."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_count, is_concrete, require
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import read_row, write_row
from jaxsample.mcmc._flat import Layout, flatten
from jaxsample.mcmc._kernel import Info, Kernel, LogDensity, State, log_densities

_MOST_VALUES = 4096
_WARMUP = 200
# Early in warm-up the values are drawn evenly, then held while other blocks follow them. Chains
# that all kept to `init` would agree, whatever other modes there are.
_EXACT, _SCATTER, _HOLD = np.int8(0), np.int8(1), np.int8(2)
_SCATTER_SHARE, _HOLD_SHARE = 0.02, 0.1


class Enumeration(Kernel):
    """Draws each element of an integer position in turn, by trying every value in the target.

    A step costs one density for each value of each element. For many elements that are independent
    given the rest, write one `draw` for them all.

    Attributes:
        values: the integers that an element can be, or their number K for 0 to K - 1.
    """

    values: ArrayLike

    def __post_init__(self) -> None:
        values = np.asarray(self.values) if is_concrete(self.values) else jnp.asarray(self.values)
        if values.dtype.kind not in "iub" or values.ndim > 1:
            raise TypeError(f"values must be a count, or a row of integers; got {self.values!r}.")
        as_count("The number of values", len(values) if values.ndim else values, 1, _MOST_VALUES)
        values = values if values.ndim else np.arange(int(values))
        if is_concrete(values):
            require(len(np.unique(values)) == len(values), "values must be distinct.")
        vars(self)["values"] = values

    def prepare(self, target: TracedFunction, position: PyTree) -> Self:
        for leaf in jax.tree.leaves(position):
            if jnp.issubdtype(leaf.dtype, jnp.floating):
                raise TypeError(
                    f"Enumeration draws integers, but init holds {leaf.dtype}. Write 0 for 0.0."
                )
            if is_concrete(self.values):
                values = np.asarray(self.values)
                require(values.astype(leaf.dtype) == values, f"values must fit in {leaf.dtype}.")
        return self

    def default_warmup(self, dimension: int, num_chains: int) -> int:
        return _WARMUP

    def check(self, state: State) -> tuple[Problem, ...]:
        flat = flatten(state.position).ravel()
        is_listed = jnp.isin(flat, jnp.asarray(self.values).astype(flat.dtype))
        message = "A start, or a draw of the prior, is {value}, which Enumeration does not list."
        return (invalid(~is_listed.all(), message, value=flat[is_listed.argmin()]),)

    def init_tuning(self, state: State) -> Array:
        return jnp.asarray(_EXACT)

    def adapt(self, tuning: Array, state: State, info: Info, progress: Array) -> Array:
        early = jnp.where(progress < _SCATTER_SHARE, _SCATTER, _HOLD)
        return jnp.where(progress < _HOLD_SHARE, early, _EXACT)

    def noise(self, key: Array, state: State) -> Array:
        return key

    def move(
        self, noise: Array, target: LogDensity, state: State, tuning: Array
    ) -> tuple[State, Info]:
        layout, flat = Layout.of(state.position), flatten(state.position)
        values = jnp.asarray(self.values).astype(flat.dtype)

        def draw_element(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            flat, log_density = carry

            def with_value(value: Array) -> Array:
                tried = write_row(flat, index, jnp.broadcast_to(value, flat.shape[1:]))
                return log_densities(target, layout.unflatten(tried))

            scores = lax.map(with_value, values)
            gumbels = random.gumbel(random.fold_in(noise, index), scores.shape, scores.dtype)
            top = scores.max(0)
            is_even = (scores == top) | ((tuning == _SCATTER) & (scores > -jnp.inf))
            best = (jnp.where(is_even, 0, scores - top) + gumbels).argmax(0)
            # A reference may give a value that is not listed. No move leads there, so none leaves.
            old = read_row(flat, index)
            is_possible = (top > -jnp.inf) & (old == values[:, None]).any(0) & (tuning != _HOLD)
            row = jnp.where(is_possible, values[best], old)
            chosen = jnp.take_along_axis(scores, best[None], 0)[0]
            return write_row(flat, index, row), jnp.where(is_possible, chosen, log_density)

        flat, log_density = lax.fori_loop(0, len(flat), draw_element, (flat, state.log_density))
        return State(layout.unflatten(flat), log_density), Info(jnp.ones_like(log_density), None)
