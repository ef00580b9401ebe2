"""Steering by sampled rollouts, and minimising without gradients."""

from jaxsample.control._controllers import CEM, MPPI, Controller, Plan
from jaxsample.control._minimize import Minimum, minimize
from jaxsample.control._weights import elite_weights, mppi_weights

__all__ = [
    "CEM",
    "MPPI",
    "Controller",
    "Minimum",
    "Plan",
    "elite_weights",
    "minimize",
    "mppi_weights",
]
