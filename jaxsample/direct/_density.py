"""Numerical inversion of a one-dimensional density."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsample import random
from jaxsample._core.arguments import (
    Shape,
    as_count,
    as_key,
    as_real,
    as_shape,
    is_finite,
    require,
)
from jaxsample._core.distributions import as_pair, is_distribution
from jaxsample._core.numerics.float64 import float64_note, kept_wide, precision_of, turns_to_float64
from jaxsample._core.numerics.namespace import namespace_of, on_device, on_host
from jaxsample._core.numerics.rounding import USE_FLOAT64, coarse_density
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import Checked, any_occurred, doubtful, invalid
from jaxsample._core.struct import static
from jaxsample._core.tracing.functions import TracedFunction, require_scalar, trace_function
from jaxsample._core.trees import take
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import numpy_or_jit, tuned_jit
from jaxsample.direct._alias import AliasTable, build_table
from jaxsample.direct._cells import REACH, cut_into_cells
from jaxsample.weights._shared import Shares

_SLOTS = 2**24
# Up to this many, NumPy ends sooner than compiling would.
_MOST_CELLS_ON_HOST = 2**20


class DensitySampler(Checked):
    """A density as a table of cells, in each of which it is a straight line.

    Attributes:
        error: an estimate of the largest error in the CDF, apart from the rounding of x itself.
        log_normalizer: the log of the density's integral.
        float64_reason: why it was built in float64, or None. Outside `jit`, its draws are then
            NumPy's float64 arrays.
    """

    error: Array
    log_normalizer: Array
    left: Array
    right: Array
    tilt: Array
    cdf_at_right: Shares
    table: AliasTable
    float64_reason: str | None = static(default=None)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draws, each in constant time. They come from an alias table, not from `quantile`."""
        with precision_of(reason := self._wide_reason):
            draws = _sample(self.replace(checks=()), as_key(key), as_shape(shape))
        return kept_wide(draws) if reason else draws

    def quantile(self, u: ArrayLike) -> Array:
        """The inverse CDF, elementwise. A traced u outside [0, 1] gives NaN."""
        with precision_of(reason := self._wide_reason):
            u = as_real("u", u)
            require((u >= 0) & (u <= 1), "u must be a probability, from 0 to 1.")
            values = _quantile(self.replace(checks=()), u)
        return kept_wide(values) if reason else values

    @property
    def _wide_reason(self) -> str | None:
        """Under a trace, the table is rounded to float32, which only rounds the draws."""
        return self.float64_reason if is_eager() else None

    def _facts(self) -> str:
        facts = f"error {self.error:.1e} in probability, log normalizer {self.log_normalizer:.6g}"
        return facts + float64_note(self.float64_reason)


@turns_to_float64
def from_density(
    log_density: Callable[[Array], ArrayLike],
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    *,
    tolerance: float = 1e-5,
    near: ArrayLike | Sequence[float] = (),
    num_cells: int = 2**16,
) -> DensitySampler:
    """Build a sampler for an unnormalised density on a range. NaN counts as zero density.

    The whole range is scanned, so modes need no hints, unless one is narrower than the scan's
    steps and stands on a broader density: 1/65,536 of a finite range, or 0.04% of its distance
    from zero. The sampler is not differentiable in the density's parameters.

    Args:
        log_density: a function of one number, or a distribution.
        tolerance: the error in probability above which the sampler is reported as doubtful.
        near: places to scan around closely.
        num_cells: the table's size, all of which is used to make the error small.
    """
    lower, upper, near = as_real("lower", lower), as_real("upper", upper), as_real("near", near)
    if lower.ndim or upper.ndim:
        raise ValueError("lower and upper must be single numbers; from_density has one dimension.")
    require(lower < upper, "lower must be less than upper; got {a} and {b}.", a=lower, b=upper)
    with np.errstate(over="ignore"):
        is_too_wide = is_finite(lower) & is_finite(upper) & ~is_finite(upper - lower)
    require(~is_too_wide, "upper - lower overflows. For the whole line, leave both out.")
    require(is_finite(near), "near must hold finite numbers.")
    require(tolerance > 0, "tolerance must be positive; got {given}.", given=tolerance)
    count = as_count("num_cells", num_cells, minimum=2**10, maximum=2**22)
    x = jax.ShapeDtypeStruct((), jnp.result_type(lower, upper))
    if is_distribution(log_density):
        _, log_density = as_pair("log_density", log_density)
    traced = trace_function("log_density", log_density, x)
    require_scalar("log_density", traced)
    lower, upper, near = (value.astype(x.dtype) for value in (lower, upper, near.ravel()))
    if is_eager() and count <= _MOST_CELLS_ON_HOST:
        sampler = _build(on_host((lower, upper, near)), traced, tolerance, count)
        return on_device(sampler, lower, upper, near, *traced.captured)
    places, traced = lax.stop_gradient(jax.device_put(((lower, upper, near), traced)))
    return _build(places, traced, tolerance, count)


@numpy_or_jit(static_argnums=3)
def _build(
    places: tuple[Array, Array, Array], log_density: TracedFunction, tolerance: float, count: int
) -> DensitySampler:
    (lower, upper, near), xp = places, namespace_of(*places)
    cells = cut_into_cells(log_density, lower, upper, near, count)
    # Two shifts, so that a large constant in the log density rounds nothing away.
    top = cells.log_scale.max()
    log_masses = (cells.log_scale - top) + xp.log(cells.mass)
    heaviest = xp.argmax(log_masses)
    log_total = log_masses[heaviest] + xp.log(xp.exp(log_masses - log_masses[heaviest]).sum())

    def as_probability(values: Array) -> Array:
        return xp.sign(values) * xp.exp((cells.log_scale - top) + xp.log(abs(values)) - log_total)

    mass_errors, shape_errors = as_probability(cells.mass_error), as_probability(cells.shape_error)
    hidden = xp.exp(cells.log_hidden_mass - top - log_total).sum()
    error = abs(mass_errors.sum()) + xp.linalg.norm(mass_errors) + shape_errors.max() + hidden
    error += np.finfo(np.float32).eps
    is_remote = (xp.isinf(lower) & (cells.left < -REACH / 10)) | (
        xp.isinf(upper) & (cells.right > REACH / 10)
    )
    remote = xp.sum(as_probability(cells.mass), where=is_remote)

    fatal = (
        invalid(~(lower < upper), "lower must be less than upper."),
        invalid(
            (lower < upper) & ~xp.isfinite(log_total),
            "The density is zero or NaN at every point scanned. If its support is narrow, give "
            "closer bounds, or a point inside it as near=.",
        ),
        invalid(cells.is_infinite.any(), "The log density is +inf over a stretch of the range."),
        invalid(
            remote > tolerance,
            f"A share {{share:.1e}} of the mass lies beyond {REACH / 10:g}, so the density may "
            "have no finite integral. Check it, or give finite bounds.",
            share=remote,
        ),
    )
    too_rough = doubtful(
        error > tolerance,
        "The CDF's error is about {error:.1e}, above the tolerance, and is largest at x = {x:.7g}. "
        "If that is far from the mass, give closer bounds. If the density has much detail, raise "
        f"num_cells. If it has a pole there, move the pole to zero, {USE_FLOAT64}",
        error=error,
        x=cells.left[xp.argmax(abs(mass_errors) + shape_errors)],
    ).replace(rounding="The CDF's error is about {error:.1e}, above the tolerance.")
    blank = xp.where(any_occurred(fatal), np.nan, xp.zeros_like(error))
    return DensitySampler(
        (*fatal, too_rough, coarse_density(cells.log_scale[heaviest])),
        error + blank,
        top + log_total + blank,
        cells.left + blank,
        cells.right,
        cells.tilt,
        Shares.of(log_masses, _SLOTS)[0].running_sum(),
        build_table(log_masses),
    )


@tuned_jit(static_argnums=2)
def _sample(sampler: DensitySampler, key: Array, shape: Shape) -> Array:
    cell_key, place_key = random.split(key)
    words = random.bits(cell_key, (2, *shape), np.float32)
    # Stored, or XLA may look it up again for each table that it reads.
    cell = materialize(jnp.maximum(sampler.table.look_up(*words), 0))
    return _place(sampler, cell, random.uniform(place_key, shape, sampler.left.dtype))


@tuned_jit()
def _quantile(sampler: DensitySampler, u: Array) -> Array:
    ends = sampler.cdf_at_right
    scaled = jnp.clip(u, 0, 1) * _SLOTS
    whole = jnp.floor(scaled)
    point = Shares(whole.astype(np.int32), ((scaled - whole) * 2.0**32).astype(np.uint32))
    last = jnp.argmax((ends.whole == ends.whole[-1]) & (ends.fraction == ends.fraction[-1]))
    cell = jnp.minimum(ends.count_up_to(point), last)
    start = jax.tree.map(lambda word: jnp.where(cell > 0, word[cell - 1], 0), ends)
    end = jax.tree.map(lambda word: word[cell], ends)
    share = jnp.clip(point.less(start, u.dtype) / end.less(start, u.dtype), 0, 1)
    return jnp.where((u >= 0) & (u <= 1), _place(sampler, cell, share), np.nan)


def _place(sampler: DensitySampler, cell: Array, share: Array) -> Array:
    """The point of each cell with that share of the cell's mass below it."""
    left, right, tilt = (
        take(values, cell) for values in (sampler.left, sampler.right, sampler.tilt)
    )
    root = jnp.sqrt(jnp.maximum((1 + tilt) ** 2 - 4 * tilt * share, 0))
    along = jnp.where(share > 0, 2 * share / (1 + tilt + root), 0)
    return jnp.minimum(left + along * (right - left), right)
