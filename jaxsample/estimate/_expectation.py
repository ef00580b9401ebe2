"""The mean of a function under a distribution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_key
from jaxsample._core.distributions import as_pair
from jaxsample._core.numerics.float64 import turns_to_float64
from jaxsample._core.numerics.moments import RunningMoments
from jaxsample._core.parallel.devices import MeshLike, as_devices
from jaxsample._core.parallel.mesh_calls import takes_mesh
from jaxsample._core.report.problems import Problem
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample.estimate._average import Average, BlockPlan
from jaxsample.estimate._integrand import as_integrand
from jaxsample.estimate._result import Estimate
from jaxsample.estimate._stream import Tolerance, as_num_samples, block_width, run, widest_block
from jaxsample.estimate._watch import with_rounding_checked
from jaxsample.random._shared import draw_batch, trace_sampler


class _Draws(Struct):
    sample: TracedFunction
    volume = 1.0
    resolution = 0.0

    def points(self, key: Array, plan: BlockPlan, block: Array) -> PyTree:
        draws = draw_batch(self.sample, random.fold_in(key, block), plan.width)
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), draws)

    def problems(self, moments: RunningMoments, stderr: Array) -> tuple[Problem, ...]:
        return ()


@takes_mesh
@turns_to_float64
def expectation(
    key: Array,
    f: Callable[[Any], PyTree],
    distribution: Any,
    num_samples: int,
    *,
    tolerance: ArrayLike | None = None,
    relative_tolerance: ArrayLike | None = None,
    mesh: MeshLike = None,
    progress: bool | None = None,
) -> Estimate:
    """The mean of `f` over independent draws. The keywords are those of `integrate`.

    Args:
        f: a function of one draw, which returns an array or a pytree of them.
        distribution: a distribution, or just a function `sample(key)`.
    """
    count = as_num_samples(num_samples, minimum=4)
    sample = trace_sampler("distribution's sample", as_sampler("distribution", distribution))
    integrand = as_integrand(f, sample.output)
    devices = as_devices(mesh)
    plan = BlockPlan(
        1, count, block_width(count, widest_block(count, devices, sample, integrand.function))
    )
    limit = Tolerance.checked(tolerance, relative_tolerance)
    estimator = Average(as_key(key), integrand, _Draws(sample), plan, limit)
    return with_rounding_checked(*run(estimator, devices, progress))


def as_sampler(name: str, value: Any) -> Callable[[Array], PyTree]:
    return value if callable(value) and not hasattr(value, "sample") else as_pair(name, value)[0]
