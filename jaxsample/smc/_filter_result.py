"""What `particle_filter` returns."""

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.float64 import float64_note
from jaxsample._core.report.names import named_leaves
from jaxsample._core.report.problems import Checked
from jaxsample._core.report.tables import format_elements
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample.smc._cloud import particles_first
from jaxsample.smc._filter import FilterState


class History(Struct):
    """Every step's cloud, with what `smooth` needs.

    Attributes:
        log_weights: step x particle, normalised.
        ancestors: step x particle; the index of each particle's parent in the step before.
    """

    clouds: PyTree
    log_weights: Array
    ancestors: Array
    inputs: PyTree
    log_transition: TracedFunction | None

    @property
    def particles(self) -> PyTree:
        """Like one state, with every leaf step x particle x ...."""
        return particles_first(self.clouds, self.ancestors.ndim - 1)


class FilterResult(Checked):
    """Summaries with one row for each step, and a verdict in `ok`, `problems` and `check()`.

    Attributes:
        mean, variance: like one state, given the observations up to that step.
        ess: of the weights, before any resampling.
        log_likelihoods: of each observation, given those before; 0 for a missing one.
        log_evidence: their sum. Its exponential is unbiased.
        log_evidence_stderr: its Monte Carlo error, judged from this run alone. It includes the
            bias of the logarithm, which matters once it nears 1.
        state: the last particles, from which `ParticleFilter.step` can go on.
        history: None unless `keep_particles` was set.
        float64_reason: why the run turned to float64, or None. Its arrays are then NumPy's.
    """

    mean: PyTree
    variance: PyTree
    ess: Array
    log_likelihoods: Array
    resampled: Array
    log_evidence: Array
    log_evidence_stderr: Array
    state: FilterState
    history: History | None
    num_particles: int = static()
    float64_reason: str | None = static(default=None)

    def _facts(self) -> str:
        return (
            (
                f"{self.num_particles:,} particles x {len(self.ess):,} steps; log evidence "
                f"{self.log_evidence:.3f} +- {self.log_evidence_stderr:.2g}; least ESS "
                f"{np.asarray(self.ess).min():,.0f}\n"
            )
            + table_of_step("last", self.mean, self.variance, -1)
            + float64_note(self.float64_reason)
        )


def table_of_step(name: str, mean: PyTree, variance: PyTree, step: int) -> str:
    means, variances = jax.tree.map(lambda leaf: np.asarray(leaf)[step], (mean, variance))
    sds = jax.tree.map(np.sqrt, variances)
    columns = {f"{name} mean": (named_leaves(means), ".5g"), "sd": (named_leaves(sds), ".3g")}
    return format_elements(columns)
