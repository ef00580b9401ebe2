"""A density on unconstrained space, with the maps to and from the user's own variables."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.functions import TracedFunction
from jaxsample._core.struct import Struct


class Source(Struct):
    """What a target was made from. It knows the user's own variables."""

    # Whether one variable's bounds can depend on another.
    BOUNDS_MAY_MOVE: ClassVar = False

    def latent(self, values: PyTree) -> PyTree:
        """Without the values that are derived from others."""
        return values

    def log_jacobian(self, position: PyTree) -> Array | float:
        raise NotImplementedError

    def prior(self, name: str) -> Any:
        """As a pair of functions of the latent values."""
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
    """

    log_density: TracedFunction
    to_values: TracedFunction
    centre: PyTree
    source: Any

    def __call__(self, position: PyTree) -> Array:
        return self.log_density(self._checked(position))

    @property
    def constrain(self) -> Callable[[PyTree], PyTree]:
        """From one position to the values that users see. It is a pytree, as the target is."""
        return jax.tree_util.Partial(Target._constrained, self)

    def _constrained(self, position: PyTree) -> PyTree:
        return self.to_values(self._checked(position))

    def _checked(self, position: PyTree) -> PyTree:
        # A traced function sees only leaves, so other names would silently swap the values.
        given, wanted = (jax.tree.map(np.shape, tree) for tree in (position, self.centre))
        structure: Any = jax.tree.structure(position)
        if structure != jax.tree.structure(self.centre) or given != wanted:
            raise ValueError(
                f"A position must have the names and shapes of target.centre, {wanted}; got "
                f"{given}. Its values are unconstrained, but keep their own names."
            )
        return position
