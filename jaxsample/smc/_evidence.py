"""The running log evidence, and its variance from the particles' family trees.

The descendants of one particle are a family. Families evolve almost independently, so the spread
of their total weights measures the estimate's variance (Chan and Lai, 2013). Once few are left,
that variance is banked and each particle founds a new family.
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsample._core.numerics.elementary import two_sum
from jaxsample._core.struct import Struct
from jaxsample._core.trees import take

_FEWEST_FAMILIES = 8
_HIDDEN_VARIANCE = 100


class Evidence(Struct):
    """`total + remainder` is the sum of the steps' log likelihoods."""

    total: Float[Array, ""]
    remainder: Float[Array, ""]
    banked_variance: Float[Array, ""]
    families: Int[Array, " n"]

    @classmethod
    def start(cls, size: int, dtype: np.dtype) -> Self:
        zero = jnp.zeros((), dtype)
        return cls(zero, zero, zero, lax.iota(np.int32, size))

    def plus(self, log_likelihood: Array) -> "Evidence":
        total, remainder = two_sum(self.total, log_likelihood + self.remainder)
        return self.replace(total=total, remainder=remainder)

    def lineage(self, log_weights: Array, ancestors: Int[Array, " n"]) -> tuple[Array, Array]:
        """The banked variance and the families after resampling."""
        return self.regrouped(self.variance_of_families(log_weights), ancestors)

    def regrouped(self, variance: Array, ancestors: Int[Array, " n"]) -> tuple[Array, Array]:
        """`lineage`, from the variance of the families."""
        is_spent = variance > 1 / _FEWEST_FAMILIES
        founders = lax.iota(np.int32, len(ancestors))
        return (
            self.banked_variance + jnp.where(is_spent, variance, 0),
            jnp.where(is_spent, founders, take(self.families, ancestors)),
        )

    def stderr(self, log_weights: Float[Array, " n"]) -> Float[Array, ""]:
        return jnp.sqrt(self.banked_variance + self.variance_of_families(log_weights))

    def error_of_log(self, variance: Array, num_rounds: Array) -> Array:
        """The root mean square error of the log evidence, from all the families' variance.

        New families start out related, which hides more variance the sooner they are founded; the
        factor was fitted against Kalman filters. The log of an unbiased estimate is also too low,
        by half its variance.
        """
        banked = self.banked_variance
        variance += banked * jnp.sqrt(_HIDDEN_VARIANCE * banked / jnp.maximum(num_rounds, 1))
        return jnp.sqrt(variance + variance**2 / 4)

    def variance_of_families(self, log_weights: Float[Array, " n"]) -> Float[Array, ""]:
        weights = jnp.exp(lax.stop_gradient(log_weights))
        totals = (
            jnp.zeros_like(weights)
            .at[self.families]
            .add(weights, mode="promise_in_bounds", wrap_negative_indices=False)
        )
        return ((totals / totals.sum() - 1 / len(totals)) ** 2).sum()
