"""Walker's alias method, with the table built by running sums rather than by a loop.

Each index has a slot. A light index, with less than a slot's worth of weight, gives the rest of
its slot to a heavy one. Laying the deficits end to end against the surpluses says to which
(Hübschle-Schneider and Sanders, 2019).
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxsample._core.arguments import Shape, as_key, as_shape
from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.struct import Struct
from jaxsample._core.trees import take
from jaxsample._core.xla.tuned_jit import numpy_or_jit, tuned_jit
from jaxsample.direct._discrete import as_logits
from jaxsample.random._shared import words
from jaxsample.weights._shared import Shares


class AliasTable(Struct):
    """Slot i gives i with probability `thresholds[i] / 2**32`, and otherwise `aliases[i]`."""

    thresholds: Array
    aliases: Array

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Indices, each in constant time."""
        return _sample(self, as_key(key), as_shape(shape))

    def look_up(self, first: Array, second: Array) -> Array:
        """The index for two random words. The number of slots is a power of two."""
        slot = (first & np.uint32(len(self.aliases) - 1)).astype(np.int32)
        return jnp.where(second < take(self.thresholds, slot), slot, take(self.aliases, slot))


def alias_table(logits: ArrayLike) -> AliasTable:
    """A table for many draws in proportion to exp(logits). Bad traced logits give draws of -1."""
    logits = as_logits(logits)
    if logits.ndim != 1:
        raise ValueError(f"logits must have one axis; got shape {logits.shape}. Use jax.vmap.")
    return build_table(jax.device_put(lax.stop_gradient(logits)))


@numpy_or_jit()
def build_table(logits: Float[Array, " k"]) -> AliasTable:
    xp = namespace_of(logits)
    size = 1 << (len(logits) - 1).bit_length()
    logits = xp.pad(logits, (0, size - len(logits)), constant_values=-np.inf)
    shares, is_valid = Shares.of(logits, size)
    is_light = shares.whole == 0
    is_empty = is_light & (shares.fraction == 0)
    deficits = Shares(is_empty.astype(np.int32), xp.where(is_light, -shares.fraction, 0))
    surpluses = Shares(xp.maximum(shares.whole - 1, 0), xp.where(is_light, 0, shares.fraction))
    needed, offered = deficits.running_sum(), surpluses.running_sum()

    # A heavy index serves each deficit that starts within its surplus. It may overdraw on the
    # last, and the next heavy index makes that up.
    starts = Shares(*(xp.pad(word[:-1], (1, 0)) for word in (needed.whole, needed.fraction)))
    served_by = offered.count_up_to(
        Shares(
            xp.where(is_light, starts.whole, offered.whole),
            xp.where(is_light, starts.fraction, offered.fraction),
        )
    )
    last_served = needed.count_up_to(offered)
    is_served, last_served = last_served < size, xp.minimum(last_served, size - 1)
    is_cut = is_served & (
        (starts.whole[last_served] != offered.whole)
        | (starts.fraction[last_served] != offered.fraction)
    )
    is_overdrawn = is_cut & ((surpluses.whole > 0) | (surpluses.fraction > 0))
    kept = xp.where(is_light, shares.fraction, offered.fraction - needed.fraction[last_served])

    # What rounding leaves unserved goes to the likeliest index.
    served_by = xp.where(served_by < size, served_by, logits.argmax().astype(np.int32))
    aliases = xp.where(is_light | is_overdrawn, served_by, xp.arange(size, dtype=np.int32))
    return AliasTable(xp.where(is_valid, kept, 0), xp.where(is_valid, aliases, -1))


@tuned_jit(static_argnums=2)
def _sample(table: AliasTable, key: Array, shape: Shape) -> Array:
    return table.look_up(*words(key, shape))
