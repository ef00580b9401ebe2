"""Independent draws: by inversion, from tables of weights, and by rejection."""

from jaxsample.direct._alias import AliasTable, alias_table
from jaxsample.direct._density import DensitySampler, from_density
from jaxsample.direct._discrete import categorical, gumbel_max, without_replacement
from jaxsample.direct._inversion import cauchy, exponential, inverse_cdf
from jaxsample.direct._normal import box_muller, multivariate_normal
from jaxsample.direct._rejection import Rejection, rejection
from jaxsample.direct._truncated import truncated_normal

__all__ = [
    "AliasTable",
    "DensitySampler",
    "Rejection",
    "alias_table",
    "box_muller",
    "categorical",
    "cauchy",
    "exponential",
    "from_density",
    "gumbel_max",
    "inverse_cdf",
    "multivariate_normal",
    "rejection",
    "truncated_normal",
    "without_replacement",
]
