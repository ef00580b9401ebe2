"""Whether rounding has changed a target, measured where its chains or particles stand."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxsample._core.numerics.float64 import can_turn_to_float64, widened, widening
from jaxsample._core.numerics.namespace import namespace_of, on_host
from jaxsample._core.numerics.rounding import imprecise, spacing
from jaxsample._core.numerics.sensitivity import is_real, roughness
from jaxsample._core.platform import is_eager
from jaxsample._core.report.names import Label, leaves_of, map_named, named_leaves
from jaxsample._core.report.problems import Problem
from jaxsample._core.tracing.functions import TracedFunction, evaluate
from jaxsample._core.trees import any_of
from jaxsample._core.xla.tuned_jit import numpy_or_jit, tuned_jit
from jaxsample.targets._target import Target

# In nats. An error that varies this much over the draws moves no mean by more sds than that.
_MOST_ERROR = 0.05
# Noise has no direction, so it does less harm than an error of its size may.
_MOST_NOISE = 0.1
_FEWEST_COMPARED, _MOST_COMPARED = 8, 32
_NUM_LINES = 8
_MOST_AT_BOUND, _FEWEST_VISITS, _MOST_HELD_BACK = 0.002, 8, 256
# A value is where floats end if it is past this power of the smallest or the largest, or
# among this many at the end of a pile.
_FAR_POWER, _LAST_FLOATS = 0.9, 4
# Of a bounded variable's sd. Its skew makes it less forgiving than a position.
_COARSEST_VALUE = 0.03
# Smaller steps are the rounding of a sum that should be constant, such as that of shares.
_HARMLESS_STEP, _FEWEST_STEPS = 0.01, 20


class Sample(NamedTuple):
    """What is measured.

    Attributes:
        positions, others: independent draws of positions, which end in their axis.
        log_density: at `positions`, as the sampler found it.
        draws: more draws of the user's values, chain x draw x ....
        gives_evidence: whether an error that is the same at every draw matters too.
    """

    positions: PyTree
    log_density: Float[Array, " chain"]
    others: PyTree
    draws: PyTree
    gives_evidence: bool = False


def rounding_problems(target: Target, sample: Sample) -> tuple[Problem, ...]:
    return (*_density_problems(target, sample), *_bound_problems(target, sample))


def coarse_quantities(ranges: Float[Array, "quantity 5"], draws: PyTree) -> Problem:
    """Large values, such as a derived time stamp, whose `ranges` span only a few floats.

    One that is constant may be meant so, and counts only if float64 can settle that.
    """
    xp, leaves = np if is_eager() else jnp, jax.tree.leaves(draws)
    are_real = np.concatenate([np.full(math.prod(x.shape[2:]), is_real(x)) for x in leaves])
    least, *_, most = xp.asarray(ranges).T
    with np.errstate(all="ignore"):
        step, span = np.finfo(ranges.dtype).eps * abs(most), most - least
        may_vary = (span > 0) | ((step > 1) & can_turn_to_float64())
        is_coarse = are_real & may_vary & (step > _HARMLESS_STEP) & (span < _FEWEST_STEPS * step)
    return _few_values(is_coarse.any(), Label(is_coarse.argmax(), leaves_of(draws)))


def _few_values(occurred: Any, name: Label) -> Problem:
    return imprecise(
        occurred,
        "{name} takes only a few floating-point values.",
        "Write the model for its distance from a bound or from a typical value",
        name=name,
    )


def precompile_rounding(target: Target, sample: Sample) -> None:
    """For `precompile`: call the programs that `rounding_problems` always needs."""
    _measure(target, sample)
    if bounded := _bounded(target, sample.draws):
        _near_bounds(bounded)


def is_finite_in_float64(target: Target) -> bool:
    """At the centre."""
    if not _can_compare(target.precise):
        return False
    with widening():
        return bool(np.isfinite(evaluate(target.precise, widened(target.centre))))


def in_float64_at(target: Target, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log densities and gradients at flat positions, which are columns; NaN with no float64."""
    if not _can_compare(target.precise):
        return np.full(points.shape[1], np.nan), np.full(points.shape, np.nan)
    with widening():
        return on_host(_values_and_gradients(target.precise, widened(target.centre), points))


@tuned_jit()
def _values_and_gradients(density: TracedFunction, like: PyTree, points: Any) -> Any:
    unravel = ravel_pytree(like)[1]
    return jax.vmap(jax.value_and_grad(lambda x: density(unravel(x))), 1, (0, 1))(points)


def _can_compare(precise: TracedFunction | None) -> TypeGuard[TracedFunction]:
    """A target that has come out of `jit` has lost its float64 data."""
    if precise is None or not can_turn_to_float64():
        return False
    inputs: list[Any] = precise.program.jaxpr.invars
    return all(x.dtype == var.aval.dtype for x, var in zip(precise.captured, inputs, strict=False))


def error_of(
    precise: Callable[[PyTree], Array], positions: PyTree, log_density: Array, is_whole: Any = False
) -> Array:
    """A float32 log density's error, with what the data have lost: the whole, or how it varies."""
    positions, log_density = jax.tree.map(
        lambda leaf: leaf[..., :_MOST_COMPARED], (positions, log_density)
    )
    rows = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), widened(positions))
    exact = jax.lax.map(precise, rows)
    errors = jnp.where(jnp.isfinite(exact) | jnp.isfinite(log_density), exact - log_density, 0)
    # By quantiles, as a chain that is far out may have a large error and no mass.
    sizes = jnp.nan_to_num(
        abs(errors - jnp.where(is_whole, 0, _order_statistic(errors, 0.5))), nan=np.inf
    )
    return _order_statistic(sizes, 0.75).astype(np.float32)


def changed_density(size: Any, limit: float = _MOST_ERROR) -> Problem:
    return imprecise(
        size > limit,
        "Rounding to float32 changes the log density by about {size:.2g}.",
        "Centre large data, keep large terms from cancelling",
        size=size,
    )


def _density_problems(target: Target, sample: Sample) -> tuple[Problem, ...]:
    if (measured := _measure(target, sample)) is None:
        return ()
    return (changed_density(*_on_host(measured)),)


def _measure(target: Target, sample: Sample) -> tuple[Array, float] | None:
    if target.log_density.output.dtype != np.float32:
        return None
    if _can_compare(target.precise) and sample.log_density.size >= _FEWEST_COMPARED:
        with widening():
            ends = sample.positions, sample.log_density
            return _error(target.precise, *ends, np.bool_(sample.gives_evidence)), _MOST_ERROR
    return _noise(target.log_density, sample.positions, sample.others), _MOST_NOISE


def _bound_problems(target: Target, sample: Sample) -> tuple[Problem, ...]:
    if not (bounded := _bounded(target, sample.draws)):
        return ()
    at_bound, coarseness, is_constant = _on_host(_near_bounds(bounded))
    leaves, in_logs = leaves_of(bounded), target.names_of("log space")

    def are_in(names: tuple[str, ...]) -> np.ndarray:
        return np.concatenate([np.full(math.prod(shape), name in names) for name, shape in leaves])

    # Such as the diagonal of a correlation matrix.
    is_free = ~(are_in(target.names_of("other")) & is_constant)
    at_bound, coarseness, is_in_logs = at_bound * is_free, coarseness * is_free, are_in(in_logs)
    is_felt: Any = False
    if is_in_logs.any() and (not is_eager() or at_bound[is_in_logs].max() > _MOST_AT_BOUND):
        functions = target.log_density, target.to_values, target.held_back
        is_felt = _on_host(_feels_bounds(*functions, sample.positions, sampled=in_logs))
    at_bound *= is_felt | ~is_in_logs
    return (
        imprecise(
            at_bound.max() > _MOST_AT_BOUND,
            "{name} has mass nearer to a bound than floating point can hold.",
            "Write the density for its logarithm or its logit, use a less vague prior",
            name=Label(at_bound.argmax(), leaves),
        ),
        _few_values(coarseness.max() > _COARSEST_VALUE, Label(coarseness.argmax(), leaves)),
    )


def _on_host(figures: PyTree) -> Any:
    """Outside `jit`, each further operation of JAX's would be compiled on its own."""
    return on_host(figures) if is_eager() else figures


def _bounded(target: Target, draws: PyTree) -> dict[str, Array]:
    names, leaves = target.names_of("bounded", "simplex", "log space", "other"), named_leaves(draws)
    return {name: leaves[name] for name in sorted(names) if name in leaves and leaves[name].size}


_error = tuned_jit()(error_of)


@tuned_jit()
def _noise(log_density: TracedFunction, positions: PyTree, others: PyTree) -> Array:
    """The log density's rounding noise, at the median position."""

    def near(ends: tuple[PyTree, PyTree]) -> Array:
        spread = jax.tree.map(lambda a, b: abs(a - b) if is_real(a) else a, *ends)
        return roughness(log_density, ends[0], spread, jnp.zeros(()))[1]

    ends = jax.tree.map(lambda x: jnp.moveaxis(x[..., :_NUM_LINES], -1, 0), (positions, others))
    return _order_statistic(jax.lax.map(near, ends), 0.5)


@numpy_or_jit()
def _near_bounds(draws: dict[str, Array]) -> tuple[Array, Array, Array]:
    """Each quantity's share of draws where floats end, and their step over its spread.

    Then whether it is constant but for rounding.
    """
    xp = namespace_of(*draws.values())
    rows = xp.concatenate([x.reshape(*x.shape[:2], -1) for x in draws.values()], -1)
    limits, axes = np.finfo(rows.dtype), (0, 1)
    least, most = rows.min(axes), rows.max(axes)
    is_extreme = xp.minimum(rows - least, most - rows) <= _LAST_FLOATS * limits.eps * abs(rows)
    # Chains come back again and again to the last values, but not to a record that they set.
    visits = xp.sum(is_extreme[:, 1:] & ~is_extreme[:, :-1], axes) + is_extreme[:, 0].sum(0)
    pile = is_extreme.mean(axes)
    pile = xp.where((visits >= _FEWEST_VISITS) | (pile == 1), pile, 0)
    is_far = (abs(rows) < limits.tiny**_FAR_POWER) | (abs(rows) > limits.max**_FAR_POWER)
    offsets = rows - rows[0, 0]
    spread = abs(offsets - offsets.mean(axes)).mean(axes)
    coarseness = xp.where(spread > 0, spacing(abs(rows).mean(axes)) / spread, 0)
    is_constant = abs(offsets).max(axes) <= 4 * _LAST_FLOATS * limits.eps * abs(rows[0, 0])
    return xp.maximum(pile, is_far.mean(axes)), xp.nan_to_num(coarseness), is_constant


@tuned_jit(static_argnames="sampled")
def _feels_bounds(
    log_density: TracedFunction,
    to_values: TracedFunction,
    held_back: Any,
    positions: PyTree,
    sampled: tuple[str, ...],
) -> Array:
    """Whether the density or a derived value depends on the last digits before a bound."""
    rows = jax.tree.map(lambda leaf: jnp.moveaxis(leaf[..., :_MOST_HELD_BACK], -1, 0), positions)
    # So few positions may all be far from the bounds that the draws reach.
    further = map_named(lambda leaf: 2 * leaf, sampled, rows)
    rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), rows, further)
    (density, values), (other_density, other_values) = jax.lax.map(
        lambda x: ((log_density(x), to_values(x)), held_back(x)), rows
    )
    # The two are compiled apart, so a large density may round differently.
    allowed = _MOST_NOISE + 8 * spacing(abs(density))
    pairs = zip(named_leaves(values).items(), jax.tree.leaves(other_values), strict=True)
    changes = [
        abs(a - b) > 0.01 * abs(b).max(0)
        for (name, a), b in pairs
        if name not in sampled and a.dtype.kind == "f"
    ]
    return any_of([abs(density - other_density) > allowed, *changes])


def _order_statistic(values: Array, share: float) -> Array:
    return jnp.sort(values)[int(share * len(values))]
