"""Drawing by a race of exponential clocks.

A cumulative sum in float32 would round away tokens far lighter than the ones before them. A race
compares weights and never adds them to a larger one, so each keeps its own relative precision.
"""

import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsample._core.platform import on_cpu


def race(weights: Float[Array, " n"], clocks: Float[Array, " n"]) -> Int[Array, ""]:
    """An index in proportion to `weights`, from standard exponential `clocks`."""
    speeds = weights / clocks
    # A second use makes XLA store the speeds. A CPU does not vectorise noise inside an argmax.
    return lax.argmax(speeds - speeds.max() if on_cpu() else speeds, 0, np.int32)
