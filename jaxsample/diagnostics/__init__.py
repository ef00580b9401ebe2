"""Whether chains have converged, and how precise their averages are.

Each function takes draws shaped chain x draw x ..., or a pytree of such arrays; those for
importance sampling take log weights.
"""

from jaxsample.diagnostics._ess import (
    autocorrelation,
    ess_bulk,
    ess_mean,
    ess_tail,
    mcse_mean,
    mcse_sd,
)
from jaxsample.diagnostics._outliers import outlying_chains
from jaxsample.diagnostics._pareto import pareto_k, pareto_smooth
from jaxsample.diagnostics._rhat import nested_rhat, rhat
from jaxsample.diagnostics._summary import Summary, summary

__all__ = [
    "Summary",
    "autocorrelation",
    "ess_bulk",
    "ess_mean",
    "ess_tail",
    "mcse_mean",
    "mcse_sd",
    "nested_rhat",
    "outlying_chains",
    "pareto_k",
    "pareto_smooth",
    "rhat",
    "summary",
]
