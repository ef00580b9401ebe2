"""Cross-validation folds that keep the classes' proportions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsample import random
from jaxsample._core.arguments import as_count, as_key, require
from jaxsample._core.xla.tuned_jit import tuned_jit


def folds(key: Array, labels: ArrayLike, num_folds: int = 5) -> Array:
    """A random fold, from 0 to `num_folds - 1`, for each item.

    The folds' sizes differ by at most one, and so do their counts of each class. Labels may be
    numbers or strings.
    """
    labels = labels if isinstance(labels, jax.Array) else np.asarray(labels)
    require(
        labels.ndim == 1, f"labels must have one label for each item; got shape {labels.shape}."
    )
    require(labels == labels, "labels holds a NaN. Give the missing ones a class of their own.")
    count = as_count("num_folds", num_folds, minimum=2, maximum=len(labels))
    if isinstance(labels, np.ndarray):
        labels = np.unique(labels, return_inverse=True)[1].astype(np.int32)
    return _deal(as_key(key), labels, count)


@tuned_jit(static_argnums=2)
def _deal(key: Array, labels: ArrayLike, count: int) -> Array:
    """Shuffle within each class, and deal the classes out in turn."""
    order_key, fold_key = random.split(key)
    items = lax.iota(np.int32, np.size(labels))
    *_, order = lax.sort(
        (jnp.asarray(labels), *random.bits(order_key, (2, len(items)), np.float32), items),
        num_keys=3,
    )
    first = random.integers(fold_key, 0, count)
    return jnp.zeros_like(items).at[order].set((items + first) % count)
