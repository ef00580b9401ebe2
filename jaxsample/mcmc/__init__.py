"""Markov chain Monte Carlo: many chains in lock step, tuned together and judged together."""

from jaxsample.mcmc._cross_check import CrossCheck, cross_check
from jaxsample.mcmc._hmc import HMC
from jaxsample.mcmc._kernel import Info, Kernel, State, accept_or_reject, log_densities
from jaxsample.mcmc._metropolis import MetropolisHastings
from jaxsample.mcmc._random_walk import RandomWalk
from jaxsample.mcmc._result import Result
from jaxsample.mcmc._sample import sample

__all__ = [
    "HMC",
    "CrossCheck",
    "Info",
    "Kernel",
    "MetropolisHastings",
    "RandomWalk",
    "Result",
    "State",
    "accept_or_reject",
    "cross_check",
    "log_densities",
    "sample",
]
