"""What other packages may use, beside the public names."""

from jaxsample.targets._call import is_pandas
from jaxsample.targets._density import Density, with_priors
from jaxsample.targets._indices import stray_indices
from jaxsample.targets._numpyro import Model, rescaling_only
from jaxsample.targets._reference import as_free_reference, as_reference
from jaxsample.targets._rescaling import Frame, Rescaling, StandIn, family_of
from jaxsample.targets._resolve import (
    as_starts,
    as_target,
    example_draw,
    in_working_precision,
    off_mesh,
    reading_in_order,
    unconstrain_starts,
    without_circles,
)
from jaxsample.targets._rounding import (
    Sample,
    changed_density,
    coarse_quantities,
    error_of,
    in_float64_at,
    is_finite_in_float64,
    precompile_rounding,
    rounding_problems,
)
from jaxsample.targets._supports import wrapped
from jaxsample.targets._target import trace_precisely
