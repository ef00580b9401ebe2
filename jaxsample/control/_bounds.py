"""Bounds on what is searched, and how widely to search at first."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_real, is_finite, require, shape_for
from jaxsample._core.struct import Struct
from jaxsample._core.xla.jitted import broadcasting


class Box(Struct):
    """Bounds, and the sd of the first draws, which is None to follow the bounds."""

    lower: Array
    upper: Array
    noise: Array | None

    @classmethod
    @broadcasting
    def checked(
        cls, lower: ArrayLike | None, upper: ArrayLike | None, noise: ArrayLike | None
    ) -> "Box":
        low = as_real("lower", -np.inf if lower is None else lower)
        high = as_real("upper", np.inf if upper is None else upper)
        sd = None if noise is None else as_real("noise", noise)
        shape_for("lower, upper and noise", None, *_shapes(low, high, sd))
        require(
            (low <= high) & (low < np.inf) & (high > -np.inf),
            "lower must be at most upper, with finite numbers between them.",
        )
        if sd is not None:
            require((sd >= 0) & is_finite(sd), "noise must be a finite sd, 0 or more.")
            require((sd > 0).any(), "noise is 0 everywhere, so nothing new would be tried.")
        return cls(low, high, sd)

    def require_fits(self, shape: tuple[int, ...]) -> None:
        shape_for("lower, upper and noise", shape, *_shapes(self.lower, self.upper, self.noise))

    @broadcasting
    def spread_over(self, like: Array) -> tuple[Array, Array, Array]:
        """Lower, upper and sd for each element. Traced values that are not valid give NaN."""
        width = self.upper - self.lower
        noise = jnp.where(width < np.inf, width / 4, 1) if self.noise is None else self.noise
        parts = (self.lower, self.upper, noise)
        is_valid = (width >= 0) & (noise >= 0)
        lower, upper, noise = (
            jnp.broadcast_to(jnp.where(is_valid, part, jnp.nan), like.shape).astype(like.dtype)
            for part in parts
        )
        return lower, upper, noise


def _shapes(*parts: Array | None) -> list[tuple[int, ...]]:
    return [part.shape for part in parts if part is not None]
