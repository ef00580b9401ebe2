"""Points in the unit cube that are more even than independent ones, and each still uniform."""

from jaxsample.qmc._sobol import sobol
from jaxsample.qmc._strata import latin_hypercube, stratified

__all__ = ["latin_hypercube", "sobol", "stratified"]
