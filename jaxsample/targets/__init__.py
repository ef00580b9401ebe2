"""What to sample: log densities, with or without constraints, and NumPyro models."""

from jaxsample.targets._numpyro import from_numpyro
from jaxsample.targets._target import Target

__all__ = ["Target", "from_numpyro"]
