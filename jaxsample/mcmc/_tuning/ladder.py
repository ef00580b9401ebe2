"""The inverse temperatures of parallel tempering, and the evidence along them.

Pair k is rungs k and k + 1. Rung 0 is the reference, at 0, and the last is the target, at 1.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsample._core.struct import Struct

Ratios = Float[Array, "rung chain"]

_FIRST_LOWEST, _LOWEST = 1e-3, 1e-30
# The ladder stands still from this share of warm-up, so that the inner kernel can settle.
_FROZEN_SHARE = 0.65


class Ladder(Struct):
    """It moves until all pairs reject swaps equally often (Syed et al., 2022).

    Attributes:
        log_gaps: the log of each inverse temperature over the one below, but for rung 0.
        centres: rough logs of each pair's ratio of normalising constants.
    """

    log_gaps: Float[Array, " gap"]
    centres: Float[Array, " pair"]

    @classmethod
    def initial(cls, num_rungs: int, dtype: np.dtype) -> Self:
        gaps = jnp.full(num_rungs - 2, -math.log(_FIRST_LOWEST) / (num_rungs - 2), dtype)
        return cls(gaps, jnp.zeros(num_rungs - 1, dtype))

    @property
    def betas(self) -> Float[Array, " rung"]:
        return jnp.pad(jnp.exp(-jnp.cumsum(self.log_gaps[::-1])[::-1]), 1, constant_values=(0, 1))

    def swap_chances(self, log_ratios: Ratios) -> Float[Array, "pair chain"]:
        """From each rung's log ratio of the target's density to the reference's."""
        below, above = self._gains(log_ratios)
        return jnp.nan_to_num(jnp.exp(jnp.minimum(below - above, 0)))

    def adapt(self, log_ratios: Ratios, progress: Array) -> Self:
        # No ladder helps a draw of the reference that the target rules out.
        counts = jnp.isfinite(log_ratios[:-1])
        rejected = ((1 - self.swap_chances(log_ratios)) * counts).sum(1) / counts.sum(1)
        usual = jnp.nanmean(rejected[1:])
        change = jnp.nan_to_num(usual - rejected[1:]) + 0.3 * jnp.nan_to_num(rejected[0] - usual)
        rate = min(0.03 * log_ratios.shape[1] ** 0.5, 0.2) * jnp.maximum(
            1 - progress / _FROZEN_SHARE, 0
        )
        gaps = jnp.maximum(self.log_gaps * jnp.exp(rate * change), 1e-3)
        gaps *= jnp.minimum(-math.log(_LOWEST) / gaps.sum(), 1)

        below, _ = self._gains(log_ratios)
        seen = jax.nn.logsumexp(below, 1) - math.log(below.shape[1])
        centres = self.centres + jnp.where(progress < _FROZEN_SHARE, 0.5, 0.05) * (
            seen - self.centres
        )
        centres = jnp.where(jnp.isfinite(seen), centres, self.centres)
        return type(self)(gaps.astype(self.log_gaps.dtype), centres.astype(self.centres.dtype))

    def bridges(self, log_ratios: Ratios) -> Float[Array, "2 pair chain"]:
        """Terms from 0 to 1 whose means give each pair's ratio (Bennett, 1976)."""
        below, above = self._gains(log_ratios)
        return jax.nn.sigmoid(
            jnp.stack([below - self.centres[:, None], self.centres[:, None] - above])
        )

    def log_evidence(self, totals: Float[Array, "2 pair chain"]) -> tuple[Array, Array]:
        """From the totals of `bridges`, with a standard error from the independent chains."""
        means = totals.mean(-1, keepdims=True)
        influences = (totals[0] / means[0] - totals[1] / means[1]).sum(0)
        value = (self.centres + jnp.log(means[0, :, 0] / means[1, :, 0])).sum()
        return value, influences.std(ddof=1) / len(influences) ** 0.5

    def _gains(self, log_ratios: Ratios) -> tuple[Array, Array]:
        """Each pair's log ratio of its upper density to its lower, at its two states."""
        steps = jnp.diff(self.betas)[:, None]
        return steps * log_ratios[:-1], steps * log_ratios[1:]
