"""What a sweep's data sets lose in float32, which its compiled fits cannot know."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.float64 import widened, widening
from jaxsample._core.report.problems import Problem
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import cast_like, one_of, one_step
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._shared import Job
from jaxsample.targets._shared import changed_density, error_of, trace_precisely


def rounding_of_data(
    job_of: Callable[[PyTree], Job], given: PyTree, example: PyTree, ends: tuple[PyTree, ...]
) -> tuple[Problem, ...]:
    """Each fit's log density at its `ends`, against that of its data set as it was `given`."""

    def log_density(arguments: tuple[PyTree, ...]) -> Array:
        dataset, stand_ins, position = arguments
        return job_of(dataset).target.with_stand_ins(stand_ins).log_density(position)

    precise = trace_precisely(log_density, (example, one_step(ends[2]), one_of(one_step(ends[0]))))
    if precise is None:
        return ()
    with widening():
        errors = _errors(precise, cast_like(given, widened(example)), ends)
    return (changed_density(np.asarray(errors)),)


@tuned_jit()
def _errors(precise: TracedFunction, datasets: PyTree, ends: tuple[PyTree, ...]) -> Array:
    def of_fit(row: tuple[PyTree, ...]) -> Array:
        dataset, positions, log_density, stand_ins = row
        return error_of(lambda x: precise((dataset, widened(stand_ins), x)), positions, log_density)

    return jax.lax.map(of_fit, (datasets, *ends))
