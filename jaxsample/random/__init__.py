"""Fast noise with full tails, from any JAX key."""

from jaxsample.random._bits import bits, fold_in, split
from jaxsample.random._continuous import exponential, gumbel, normal, uniform
from jaxsample.random._discrete import bernoulli, integers
from jaxsample.random._transforms import bits_to_normal, bits_to_uniform

__all__ = [
    "bernoulli",
    "bits",
    "bits_to_normal",
    "bits_to_uniform",
    "exponential",
    "fold_in",
    "gumbel",
    "integers",
    "normal",
    "split",
    "uniform",
]
