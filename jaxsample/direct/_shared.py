"""What other packages may use, beside the public names."""

from jaxsample.direct._proposals import (
    Pair,
    as_target_and_proposal,
    log_ratio,
    rough_target,
    support_problems,
)
from jaxsample.direct._rounded_draws import Watched, num_watched, rounding_problems
