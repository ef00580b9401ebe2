"""What other packages may use, beside the public names."""

from jaxsample.qmc._sobol import (
    MOST_DIMENSIONS,
    digits_of,
    directions,
    scramble_seeds,
    scrambled_points,
)
from jaxsample.qmc._strata import grid_points, grid_within, hypercube_points
