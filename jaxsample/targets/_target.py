"""A density on unconstrained space, with the maps to and from the user's own variables."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.numerics.float64 import (
    can_turn_to_float64,
    is_widening,
    kept_wide,
    precision_of,
    reason_for_widening,
    widened,
    widening,
)
from jaxsample._core.numerics.narrowing import NeedsFloat64
from jaxsample._core.platform import is_eager
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.fingerprint import operations_of
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample._core.trees import shapes_of
from jaxsample.targets._rescaling import Rescaling, StandIn
from jaxsample.targets._supports import Kind

# A variable in "log space" has bounds, and a density that does not need its value. One that is
# "drawn in" is real, but its heavy-tailed coordinates are sampled by their arcsinh. One that is
# "rescaled" is real, and sampled by its standard score.
Treatment = Kind | Literal["log space", "drawn in", "rescaled"]

_RANDOM = "random_bits"


class Source(Struct):
    """What a target was made from. It knows the user's own variables."""

    # Whether one variable's bounds can depend on another.
    BOUNDS_MAY_MOVE: ClassVar = False

    def latent(self, values: PyTree) -> PyTree:
        """Without the values that are derived from others."""
        return values

    def in_own_order(self, values: PyTree) -> PyTree:
        """With dicts in the order in which the user gave them."""
        return values

    def log_jacobian(self, position: PyTree) -> Array | float:
        raise NotImplementedError

    def prior(self, name: str) -> tuple[Callable[[Array], PyTree], Callable[[PyTree], Array]]:
        """A draw of the latent values, and the log density of a position."""
        raise TypeError(
            f"{name} is needed: a normalised distribution that covers the target. Only a NumPyro "
            "model brings its own."
        )

    def unconstrain(self, target: "Target", values: PyTree, name: str) -> PyTree:
        """The unconstrained position for `values`, with NaN where they are out of bounds."""
        raise NotImplementedError

    def blame(self, target: "Target") -> str:
        """A hint at why the density is not finite, if there is one."""
        return ""


class Target(Struct):
    """A log density of one unconstrained position; call it to evaluate it.

    Attributes:
        log_density: of a position, with the Jacobians of all constraints.
        to_values: `constrain` without its check of the position.
        centre: the position around which chains start.
        precise: `log_density` in float64, against which its rounding is measured.
        held_back: the log density and the values, with those in log space kept further from
            their bounds. If they are the same, it is harmless that floats end there.
        rescaled: the same posterior without its funnels, if the model has any. That target has a
            `rescaling`, and other positions.
        treatments: how each of the user's variables is sampled, by its name.
        has_density: false for the flat stand-in of a `Gibbs` of exact draws.
        float64_reason: why the target is in float64, if the library chose that.
    """

    log_density: TracedFunction
    to_values: TracedFunction
    centre: PyTree
    source: Any
    precise: TracedFunction | None = None
    held_back: TracedFunction | None = None
    rescaled: "Target | None" = None
    rescaling: Rescaling | None = None
    treatments: tuple[tuple[str, Treatment], ...] = static(default=())
    has_density: bool = static(default=True)
    float64_reason: str | None = static(default=None)

    def __call__(self, position: PyTree) -> Array:
        return self._evaluate(self.log_density, position)

    @property
    def constrain(self) -> Callable[[PyTree], PyTree]:
        """From one position to the values that users see. It is a pytree, as the target is."""
        return jax.tree_util.Partial(Target._constrained, self)

    @property
    def stand_ins(self) -> dict[str, StandIn]:
        return {} if self.rescaling is None else self.rescaling.stand_ins

    def with_stand_ins(self, stand_ins: dict[str, StandIn]) -> "Target":
        """The same programs, with another change of variables."""
        if self.rescaling is None:
            return self
        log_density = self.log_density.with_other_first(stand_ins)
        precise = None
        if self.precise is not None and is_concrete(stand_ins):
            precise = self.precise.with_other_first(as_float64(stand_ins))
        return self.replace(
            log_density=log_density,
            to_values=self.to_values.with_other_first(stand_ins),
            precise=precise,
            held_back=self.held_back and self.held_back.with_other_first(stand_ins),
            rescaling=Rescaling(
                stand_ins, self.rescaling.frames.with_other_first(stand_ins), log_density
            ),
        )

    def through(self, change: Callable[[PyTree], tuple[PyTree, Array]]) -> "Target":
        """In new variables. The pytree `change` gives the old position and the log Jacobian."""

        def traced(compose: Callable[..., Any], function: TracedFunction) -> TracedFunction:
            composed = jax.tree_util.Partial(compose, change, function)
            return trace_function("target", composed, self.centre)

        def values(change: Any, function: TracedFunction, position: PyTree) -> PyTree:
            return function(change(position)[0])

        def log_density(change: Any, function: TracedFunction, position: PyTree) -> Array:
            original, log_det = change(position)
            return (function(original) + log_det).astype(function.output.dtype)

        def held_back(change: Any, function: TracedFunction, position: PyTree) -> PyTree:
            original, log_det = change(position)
            density, draw = function(original)
            return density + log_det, draw

        return self.replace(
            log_density=traced(log_density, self.log_density),
            to_values=traced(values, self.to_values),
            held_back=self.held_back and traced(held_back, self.held_back),
            precise=None,
        )

    def names_of(self, *treatments: Treatment) -> tuple[str, ...]:
        return tuple(name for name, treatment in self.treatments if treatment in treatments)

    def _constrained(self, position: PyTree) -> PyTree:
        return self._evaluate(self.to_values, position)

    def _evaluate(self, function: TracedFunction, position: PyTree) -> Any:
        # A traced function sees only leaves, so other names would silently swap the values.
        given, wanted = (jax.tree.map(np.shape, tree) for tree in (position, self.centre))
        structure: Any = jax.tree.structure(position)
        if structure != jax.tree.structure(self.centre) or given != wanted:
            raise ValueError(
                f"A position must have the names and shapes of target.centre, {wanted}; got "
                f"{given}. Its values are unconstrained, but keep their own names."
            )
        if self.float64_reason is None or jax.enable_x64.value:
            return function(position)
        if not is_eager():
            raise NeedsFloat64(self.float64_reason)
        with precision_of(self.float64_reason):
            return kept_wide(function(widened(position)))


def as_float64(stand_ins: dict[str, StandIn]) -> dict[str, StandIn]:
    """For `Target.precise`."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), stand_ins)


def trace_precisely(
    log_density: Callable[[PyTree], Array], centre: PyTree
) -> TracedFunction | None:
    """For `Target.precise`. It is None where float64 is on already, or is not to be had."""
    if not can_turn_to_float64():
        return None
    # The user's code may work in float32 alone.
    with widening(), contextlib.suppress(Exception):
        precise = trace_function("target", widened(log_density), widened(shapes_of(centre)))
        operations = operations_of(precise.program.jaxpr)
        # A callback has declared its dtypes, and may be costly.
        if not any(name == _RANDOM or name.endswith("callback") for name in operations):
            return kept_wide(precise)
    return None


def require_same_in_float64(log_density: TracedFunction) -> None:
    """Where the library has turned to float64, random numbers would make it another target."""
    if is_widening() and _RANDOM in operations_of(log_density.program.jaxpr):
        raise ValueError(
            f"{reason_for_widening()} That needs float64, in which the random numbers that the "
            "target draws would be others. Draw them outside, and pass them in as data."
        )
