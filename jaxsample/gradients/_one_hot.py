"""A categorical distribution whose draws a relaxation can stand in for."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import Shape, is_concrete, require
from jaxsample._core.struct import Struct
from jaxsample.gradients._arguments import BAD_LOGITS, as_classes
from jaxsample.gradients._relaxed import gumbel_softmax
from jaxsample.weights._shared import log_softmax


class OneHot(Struct):
    """One-hot vectors along the last axis of `logits`. Its other axes are independent draws."""

    logits: ArrayLike

    def __post_init__(self) -> None:
        array, _ = as_classes(self.logits, -1)
        if is_concrete(array):
            require(np.isfinite(np.asarray(array).max(-1)), BAD_LOGITS)
        is_float = hasattr(self.logits, "dtype") and jnp.issubdtype(self.logits.dtype, jnp.floating)
        vars(self)["logits"] = self.logits if is_float else array

    @property
    def batch_shape(self) -> Shape:
        return np.shape(self.logits)[:-1]

    @property
    def event_shape(self) -> Shape:
        return np.shape(self.logits)[-1:]

    def sample(self, key: Array) -> Array:
        return gumbel_softmax(key, self.logits, 0.0)

    def log_prob(self, x: Array) -> Array:
        return jnp.where(x == 1, log_softmax(*as_classes(self.logits, -1)), 0).sum(-1)

    def support(self, x: Array) -> Array:
        return ((x == 0) | (x == 1)).all(-1) & (x.sum(-1) == 1)
