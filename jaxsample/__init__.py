"""A sampling engine on JAX: one call, self-tuning, with a verdict on its answer."""

import importlib
from typing import TYPE_CHECKING, Any

import jax

from jaxsample._core.report.problems import SamplingError, SamplingWarning
from jaxsample._core.struct import Struct, static

if TYPE_CHECKING:
    from jaxsample import (
        control,
        decoding,
        diagnostics,
        diffusion,
        direct,
        estimate,
        experiments,
        gradients,
        mcmc,
        plot,
        qmc,
        random,
        robotics,
        smc,
        targets,
        weights,
    )
    from jaxsample.targets import from_numpyro

__all__ = [
    "SamplingError",
    "SamplingWarning",
    "Struct",
    "control",
    "decoding",
    "diagnostics",
    "diffusion",
    "direct",
    "estimate",
    "experiments",
    "from_numpyro",
    "gradients",
    "mcmc",
    "plot",
    "qmc",
    "random",
    "robotics",
    "smc",
    "static",
    "targets",
    "weights",
]


def __getattr__(name: str) -> Any:
    """Each family is imported on first use, which may be in the middle of a trace."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxsample' has no attribute {name!r}")
    if name == "from_numpyro":
        return __getattr__("targets").from_numpyro
    with jax.core.eval_context():
        return importlib.import_module(f"jaxsample.{name}")


def __dir__() -> list[str]:
    return __all__
