"""Markov chain Monte Carlo: many chains in lock step, tuned together and judged together."""

from jaxsample._core.report.problems import doubtful, invalid
from jaxsample.mcmc._checks.cross_check import CrossCheck, cross_check
from jaxsample.mcmc._driver.moments import Moments
from jaxsample.mcmc._driver.saved_draws import read_draws
from jaxsample.mcmc._kernel import Info, Kernel, Report, State, accept_or_reject, log_densities
from jaxsample.mcmc._kernels.enumeration import Enumeration
from jaxsample.mcmc._kernels.gibbs import Gibbs
from jaxsample.mcmc._kernels.hmc import HMC
from jaxsample.mcmc._kernels.metropolis import MetropolisHastings
from jaxsample.mcmc._kernels.random_walk import RandomWalk
from jaxsample.mcmc._kernels.stretch import Stretch
from jaxsample.mcmc._kernels.tempering import ParallelTempering
from jaxsample.mcmc._result import Result
from jaxsample.mcmc._sample import sample

__all__ = [
    "HMC",
    "CrossCheck",
    "Enumeration",
    "Gibbs",
    "Info",
    "Kernel",
    "MetropolisHastings",
    "Moments",
    "ParallelTempering",
    "RandomWalk",
    "Report",
    "Result",
    "State",
    "Stretch",
    "accept_or_reject",
    "cross_check",
    "doubtful",
    "invalid",
    "log_densities",
    "read_draws",
    "sample",
]
