"""A sampling engine on JAX: one call, self-tuning, with a verdict on its answer."""

from jaxsample import decoding, diagnostics, direct, estimate, mcmc, qmc, random, targets, weights
from jaxsample._core.problems import SamplingError, SamplingWarning
from jaxsample._core.struct import Struct, static
from jaxsample.targets import from_numpyro

__all__ = [
    "SamplingError",
    "SamplingWarning",
    "Struct",
    "decoding",
    "diagnostics",
    "direct",
    "estimate",
    "from_numpyro",
    "mcmc",
    "qmc",
    "random",
    "static",
    "targets",
    "weights",
]
