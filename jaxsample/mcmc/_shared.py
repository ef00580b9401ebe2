"""What other packages may use, beside the public names."""

from jaxsample.mcmc._batched import BatchedTarget
from jaxsample.mcmc._driver.job import Job, Quantities, Store, set_up
from jaxsample.mcmc._driver.lengths import FIXED_FACTOR, MOST_STEPS
from jaxsample.mcmc._driver.pilot import run_pilot
from jaxsample.mcmc._driver.run import Driver, RunPlan
from jaxsample.mcmc._driver.transition import Transition
from jaxsample.mcmc._flat import Layout, flatten
from jaxsample.mcmc._kernel import require_nestable
from jaxsample.mcmc._modes.climb import FlatDensity
from jaxsample.mcmc._modes.peaks import FEWEST_DRAWS, Mixture, Peaks
from jaxsample.mcmc._modes.search import NUM_DRAWS, Maxima, find_maxima
from jaxsample.mcmc._tables import unwrapped
