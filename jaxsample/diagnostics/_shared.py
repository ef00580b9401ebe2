"""What other packages may use, beside the public names."""

from jaxsample.diagnostics._dependence import design_effect
from jaxsample.diagnostics._ess import mean_ess
from jaxsample.diagnostics._pareto import FEWEST_WEIGHTS, fit_tail, smooth, tail_length
from jaxsample.diagnostics._quantities import map_stacked, stack
from jaxsample.diagnostics._ranks import pilot_quartiles, quantile
from jaxsample.diagnostics._rhat import cyclic_membership, superchain_variances
from jaxsample.diagnostics._screen import (
    SCREENED_DRAWS,
    Effect,
    Screen,
    screen,
    screened_per_chain,
    screening_stride,
)
