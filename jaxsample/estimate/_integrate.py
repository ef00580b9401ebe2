"""The integral of a function over a box."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.arguments import (
    as_choice,
    as_count,
    as_key,
    as_real,
    is_concrete,
    require,
    shape_for,
)
from jaxsample._core.numerics.float64 import turns_to_float64
from jaxsample._core.numerics.moments import RunningMoments
from jaxsample._core.numerics.rounding import USE_FLOAT64, imprecise, spacing
from jaxsample._core.parallel.devices import MeshLike, as_devices
from jaxsample._core.parallel.mesh_calls import takes_mesh
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.struct import Struct, static
from jaxsample._core.xla.fusion import materialize
from jaxsample.estimate._average import Average, BlockPlan
from jaxsample.estimate._designs import DESIGNS, REPLICATES, plan_for
from jaxsample.estimate._integrand import as_integrand
from jaxsample.estimate._result import Estimate
from jaxsample.estimate._stream import Tolerance, as_num_samples, run, widest_block
from jaxsample.qmc._shared import MOST_DIMENSIONS

Method = Literal["plain", "antithetic", "stratified", "latin_hypercube", "sobol"]

_COARSEST = 0.01
# A value this many standard deviations out marks a pole or a peak.
_POLE = 8


class _Box(Struct):
    lower: Array
    widths: Array
    method: str = static()
    sample = None

    @property
    def volume(self) -> Array:
        return self.widths.prod()

    @property
    def resolution(self) -> Array:
        shares = jnp.where(self.widths > 0, jnp.abs(self.lower) / self.widths, 0)
        return np.finfo(shares.dtype).eps * lax.stop_gradient(shares.max())

    def points(self, key: Array, plan: BlockPlan, block: Array) -> Array:
        unit = DESIGNS[self.method](key, plan, block, self.lower.size, self.lower.dtype)
        if self.lower.size > 1:
            # Or the generator would run again for each coordinate that f reads.
            unit = materialize(unit)
        lower, widths = self.lower[..., None], self.widths[..., None]
        points = lower + widths * unit.reshape(*self.lower.shape, -1)
        # Rounding must not land on a bound, where f may have a singularity.
        fixed, start, stop = lax.stop_gradient((points, lower, lower + widths))
        inside = jnp.clip(
            fixed, *materialize((jnp.nextafter(start, stop), jnp.nextafter(stop, start)))
        )
        return inside + (points - fixed)

    def problems(self, moments: RunningMoments, stderr: Array) -> tuple[Problem, ...]:
        is_ordered = (self.widths >= 0).all()
        ends = jnp.maximum(abs(self.lower), abs(self.lower + self.widths))
        sliver = jnp.where(self.widths > 0, spacing(lax.stop_gradient(ends)) / self.widths, 0).max()
        # No point lies in the last sliver before a bound, where a pole has at least this much.
        unseen = sliver * moments.peak
        is_cut = (moments.peak > _POLE * moments.sd) & (unseen > 1e-4 * abs(moments.mean))
        return (
            invalid(~is_ordered, "lower must not be above upper."),
            invalid(
                is_ordered & ~jnp.isfinite(jnp.log(self.volume)) & (self.widths > 0).all(),
                f"The box's volume is outside the range of {self.widths.dtype}. Rescale the "
                f"variables, {USE_FLOAT64}",
            ).replace(rounding="The box's volume is outside the range of float32."),
            imprecise(
                self.resolution > _COARSEST,
                "The box is so narrow for its distance from zero that it holds few floating-point "
                "values.",
                "Shift the variables",
            ),
            imprecise(
                (is_cut & (self.volume * unseen > stderr / 2)).any(),
                "f has a pole or a peak that is too sharp for the floating-point values around it.",
                "Shift the variables to move it to zero",
            ),
        )


@takes_mesh
@turns_to_float64
def integrate(
    key: Array,
    f: Callable[[Array], PyTree],
    lower: ArrayLike,
    upper: ArrayLike,
    num_samples: int,
    method: Method = "plain",
    *,
    tolerance: ArrayLike | None = None,
    relative_tolerance: ArrayLike | None = None,
    mesh: MeshLike = None,
    progress: bool | None = None,
) -> Estimate:
    """The integral of `f` over a box, in memory that does not grow with `num_samples`.

    Without a tolerance, the value is differentiable in the bounds and in what `f` captures.

    Args:
        f: a function of one point shaped like the bounds, which returns an array or a pytree.
        num_samples: the most evaluations of `f`.
        method: all but "plain" take their error from 32 or more independent replicates, and
            use as many of the samples as divide evenly among those. "sobol" is the most precise
            for smooth functions.
        tolerance: stop once every standard error is below this plus `relative_tolerance` times
            the value. Running out of samples first makes the result doubtful.
        mesh: a `jax.sharding.Mesh` or a list of devices, over which the draws are split.
        progress: show a bar; by default, once the run has taken two seconds.
    """
    box = _as_box(lower, upper, as_choice("method", method, DESIGNS))
    count = as_num_samples(num_samples, minimum=4 if method == "plain" else 2 * REPLICATES)
    dim = as_count(
        "The box's dimension", box.lower.size, 1, MOST_DIMENSIONS if method == "sobol" else None
    )
    integrand = as_integrand(f, jax.ShapeDtypeStruct(box.lower.shape, box.lower.dtype))
    limit = Tolerance.checked(tolerance, relative_tolerance)
    devices = as_devices(mesh)
    widest = widest_block(count, devices, integrand.function)
    plan = plan_for(method, count, dim, widest, limit is not None)
    return run(Average(as_key(key), integrand, box, plan, limit), devices, progress)[0]


def _as_box(lower: ArrayLike, upper: ArrayLike, method: str) -> _Box:
    start, stop = as_real("lower", lower), as_real("upper", upper)
    shape = shape_for("lower and upper", None, start.shape, stop.shape)
    dtype = jnp.result_type(start, stop)
    widths = stop - start
    if is_concrete((lower, upper)):
        require(
            np.isfinite(np.asarray(lower, float)) & np.isfinite(np.asarray(upper, float)),
            "lower and upper must be finite. For an infinite range, use expectation or importance.",
        )
        # Subtracted before rounding, so that a narrow box far from zero keeps its width.
        widths = np.asarray(upper, float) - np.asarray(lower, float)
        require(widths >= 0, "lower must not be above upper; got {a} and {b}.", a=lower, b=upper)
    everywhere = np.zeros(shape, dtype)
    return _Box(start + everywhere, widths.astype(dtype) + everywhere, method)
