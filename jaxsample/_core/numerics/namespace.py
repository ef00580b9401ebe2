"""One body for NumPy's arrays and for JAX's. On NumPy's there is nothing to compile."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def namespace_of(array: Any) -> Any:
    """`numpy` for its arrays and scalars, and otherwise `jax.numpy`."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp
