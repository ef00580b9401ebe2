"""Sequential Monte Carlo: particle filters and smoothers for state-space models."""

from jaxsample.smc._filter import FilterInfo, FilterState, ParticleFilter
from jaxsample.smc._model import StateSpaceModel
from jaxsample.smc._result import FilterResult, History
from jaxsample.smc._run import particle_filter
from jaxsample.smc._smooth import Smoothing, smooth

__all__ = [
    "FilterInfo",
    "FilterResult",
    "FilterState",
    "History",
    "ParticleFilter",
    "Smoothing",
    "StateSpaceModel",
    "particle_filter",
    "smooth",
]
