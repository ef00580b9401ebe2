"""A sampling engine on JAX: one call, self-tuning, with a verdict on its answer."""

from jaxsample import decoding, diagnostics, mcmc, random, targets
from jaxsample._core.problems import SamplingError, SamplingWarning
from jaxsample._core.struct import Struct, static
from jaxsample.targets import from_numpyro

__all__ = [
    "SamplingError",
    "SamplingWarning",
    "Struct",
    "decoding",
    "diagnostics",
    "from_numpyro",
    "mcmc",
    "random",
    "static",
    "targets",
]
