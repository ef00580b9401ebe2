"""Steering by sampled rollouts, and minimising without gradients."""

from jaxsample.control._controllers import CEM, MPPI, Controller
from jaxsample.control._improve import Plan
from jaxsample.control._minimize import Minimum, minimize
from jaxsample.control._simulate import Trajectory, simulate
from jaxsample.control._weights import elite_weights, mppi_weights

__all__ = [
    "CEM",
    "MPPI",
    "Controller",
    "Minimum",
    "Plan",
    "Trajectory",
    "elite_weights",
    "minimize",
    "mppi_weights",
    "simulate",
]
