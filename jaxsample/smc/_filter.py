"""One step of the particle filter (Chopin and Papaspiliopoulos, 2020, chapter 10)."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_count, as_key, as_setting, working_dtype
from jaxsample._core.memory import require_room
from jaxsample._core.parallel.devices import Devices, MeshLike, as_devices
from jaxsample._core.report.problems import blank_if
from jaxsample._core.series import as_data
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import cast_like, num_bytes, one_of
from jaxsample._core.xla.fast_functions import with_fast_functions
from jaxsample._core.xla.fusion import skip_unneeded_rows
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.random._shared import draw_batch
from jaxsample.smc._cloud import Weighing, ancestors_of, particles_first, pick_across
from jaxsample.smc._evidence import Evidence
from jaxsample.smc._faults import Faulty, fault_of
from jaxsample.smc._lag import Lag
from jaxsample.smc._model import StateSpaceModel, Steps, require_model, trace_initial, trace_steps
from jaxsample.smc._stuck import is_clumped
from jaxsample.weights._shared import MOST_SLOTS

# Copies of the particles, and single numbers for each, that a step holds at once.
_WORKING_COPIES, _WORKING_NUMBERS = 4, 12
USUAL_THRESHOLD = 0.5


class FilterState(Struct):
    """The weighted particles after `time` steps. The leaves of `cloud` end in the particle axis."""

    cloud: PyTree
    raw_log_weights: Array
    log_total: Array
    ess: Array
    evidence: Evidence
    time: Array
    devices: Devices
    lag: Lag = None  # type: ignore[assignment]
    # Whether it ended a series that ran in float64.
    needs_float64: bool = static(default=False)

    @property
    def particles(self) -> PyTree:
        """Like one state, with the particle axis before each leaf's own."""
        return particles_first(self.cloud, self.time.ndim)

    @property
    def log_weights(self) -> Array:
        """Normalised."""
        return self.raw_log_weights - self.log_total[..., None]

    @property
    def log_evidence(self) -> Array:
        """Of the observations so far. Its exponential is unbiased."""
        return self.evidence.total

    def placed(self) -> "FilterState":
        """With what belongs to each particle split over the devices."""
        return self.devices.split_where(len(self.raw_log_weights), self)


class FilterInfo(Faulty):
    """What one step reports.

    Attributes:
        mean, variance: like one state, given the observations so far.
        log_likelihood: of this observation, given those before.
        resampled: whether the step began by resampling.
    """

    _COLUMNS: ClassVar = ("ess", "log_likelihood", "resampled")
    mean: PyTree
    variance: PyTree
    ess: Array
    log_likelihood: Array
    resampled: Array


class ParticleFilter(Struct):
    """A filter for observations that arrive one at a time. `particle_filter` runs a whole series.

    Attributes:
        resample_below: resample when the ESS is below this share of the particles.
        mesh: a `jax.sharding.Mesh` or a list of devices, over which the particles are split.
    """

    model: StateSpaceModel
    num_particles: int = static()
    resample_below: ArrayLike = USUAL_THRESHOLD
    _: dataclasses.KW_ONLY
    mesh: MeshLike = static(default=None)

    def __post_init__(self) -> None:
        require_model(self.model)
        vars(self).update(
            num_particles=as_count("num_particles", self.num_particles, maximum=MOST_SLOTS),
            resample_below=as_setting("resample_below", self.resample_below, most=1),
            mesh=as_devices(self.mesh).mesh,
        )
        as_devices(self.mesh).share_of("num_particles", self.num_particles)

    def init(self, key: Array) -> FilterState:
        """Particles from the model's `initial`, which the first step weighs without moving."""
        initial = trace_initial(self.model)
        size = _WORKING_COPIES * num_bytes(initial.output) + 4 * _WORKING_NUMBERS
        devices = as_devices(self.mesh)
        require_room("The particles", self.num_particles * size, "Use fewer.", devices.free_memory)
        key, initial = devices.replicate((as_key(key), initial))
        return _init(key, initial, self.num_particles, devices)

    def step(
        self, key: Array, observation: PyTree, state: FilterState, *, input: PyTree = None
    ) -> tuple[FilterState, FilterInfo]:
        """Take in one observation. It never raises on values: read `ok` in what it reports."""
        if not isinstance(state, FilterState):
            raise TypeError(
                "state must come from init or step; the order is step(key, observation, state). "
                f"Got {type(state).__name__}."
            )
        if state.needs_float64 and not jax.enable_x64.value:
            raise ValueError(
                "state comes from a run that needed float64. Go on from it inside "
                "`with jax.enable_x64():`."
            )
        y, u = as_data("observation", observation), as_data("input", input)
        steps = trace_steps(self.model, one_of(state.cloud), y, u)
        key, steps, share, y, u = state.devices.replicate(
            (as_key(key), steps, self.resample_below, y, u)
        )
        return _step(key, steps, share, state, y, u)


def advance(
    key: Array, steps: Steps, resample_below: Any, state: FilterState, y: PyTree, u: PyTree
) -> tuple[FilterState, FilterInfo, Array]:
    """Resample, move and weigh. It also gives each particle's ancestor."""
    resample_key, move_key = random.split(key)
    steps, size = with_fast_functions(steps), len(state.raw_log_weights)
    is_due = (state.ess < resample_below * size) | ((resample_below >= 1) & (state.time > 0))
    state, ancestors, has_clumps = _resampled_if(is_due, resample_key, state)
    is_missing = _is_missing(y)
    cloud, log_ratios = _moved(move_key, steps, state, y, u, is_missing)
    cloud = state.devices.split(cloud)

    def weighed() -> Array:
        log_likelihoods = jax.vmap(steps.log_likelihood, (None, -1, None))(y, cloud, u)
        gained = state.log_weights + (log_ratios + log_likelihoods).astype(state.ess.dtype)
        return jnp.where(state.raw_log_weights == -jnp.inf, -jnp.inf, gained)

    weighing = Weighing.of(lax.cond(is_missing, lambda: state.log_weights, weighed))
    mean, variance = weighing.moments(cloud)
    is_valid = jnp.isfinite(weighing.log_total)
    lag = state.lag.weighed(state.log_weights, weighing, is_missing)
    fault = fault_of(weighing, mean, jnp.isfinite(state.log_total), lag.is_behind, has_clumps)
    log_likelihood = jnp.where(is_missing, 0, weighing.log_total)
    mean, variance, ess, log_likelihood = blank_if(
        ~is_valid, (mean, variance, weighing.ess, log_likelihood)
    )
    evidence = state.evidence.plus(log_likelihood)
    state = FilterState(
        cloud,
        weighing.log_weights,
        weighing.log_total,
        ess,
        evidence,
        state.time + 1,
        state.devices,
        lag,
    )
    info = FilterInfo(fault == 0, fault, mean, variance, ess, log_likelihood, is_due)
    return state.placed(), state.devices.replicate(info), ancestors


def _resampled_if(
    is_due: Array, key: Array, state: FilterState
) -> tuple[FilterState, Array, Array]:
    """The state, each particle's ancestor, and whether resampling met a clumped cloud."""
    size, devices = len(state.raw_log_weights), state.devices

    def choose(key: Array, log_weights: Array, ess: Array, evidence: Evidence, lag: Lag) -> Any:
        ancestors = ancestors_of(key, log_weights, size)
        variance = evidence.variance_of_families(log_weights)
        lag = lag.after_round(ess, evidence.banked_variance + variance)
        lineage = evidence.regrouped(variance, ancestors)
        return ancestors, *lineage, lag.resampled(log_weights, ess, ancestors)

    def resampled() -> tuple[Any, ...]:
        # Each device chooses all the ancestors, from all the weights.
        weighed = key, state.log_weights, state.ess, state.evidence, state.lag
        weighed = devices.replicate(lax.stop_gradient(weighed))
        ancestors, *lineage = devices.replicate(skip_unneeded_rows(is_due, choose, *weighed))
        equal = _zero_with_tangent(pick_across(devices, state.log_weights, ancestors))
        log_total = jnp.full_like(state.log_total, np.log(size))
        cloud = pick_across(devices, state.cloud, ancestors)
        has_clumps = is_clumped(state.cloud)
        return devices.split_where(size, (cloud, equal, log_total, *lineage, ancestors, has_clumps))

    evidence = state.evidence
    weighted = (state.cloud, state.raw_log_weights, state.log_total)
    lineage = (evidence.banked_variance, evidence.families, state.lag, lax.iota(np.int32, size))
    cloud, log_weights, log_total, banked, families, lag, ancestors, has_clumps = lax.cond(
        is_due, resampled, lambda: (*weighted, *lineage, jnp.array(False))
    )
    evidence = evidence.replace(banked_variance=banked, families=families)
    changes = {"cloud": cloud, "raw_log_weights": log_weights, "log_total": log_total}
    return state.replace(**changes, evidence=evidence, lag=lag).placed(), ancestors, has_clumps


@jax.custom_jvp
def _zero_with_tangent(log_weights: Array) -> Array:
    """Without their ancestors' tangents, gradients would be biased (Ścibior and Wood, 2021)."""
    return jnp.zeros_like(log_weights)


_zero_with_tangent.defjvps(lambda tangent, *_: tangent)


def _moved(
    key: Array, steps: Steps, state: FilterState, y: PyTree, u: PyTree, is_missing: Array
) -> tuple[PyTree, Array]:
    """The new particles, and the log ratio of their model's density to their proposal's."""
    dtype, size = state.ess.dtype, len(state.raw_log_weights)
    is_guided = steps.guided is not None or steps.guided_initial is not None
    unit = jnp.zeros(size if is_guided else (), dtype)

    def by_model() -> tuple[PyTree, Array]:
        draw = lambda key, x: steps.transition(key, x, u)  # noqa: E731
        return cast_like(draw_batch(draw, key, size, state.cloud, axis=-1), state.cloud), unit

    def by_proposal(guided: TracedFunction) -> tuple[PyTree, Array]:
        cloud, log_ratios = draw_batch(
            lambda key, x: guided(key, x, y, u), key, size, state.cloud, axis=-1
        )
        return cloud, log_ratios.astype(dtype)

    moves = [lambda: (state.cloud, unit), by_model]
    choices = []
    for plain, guided in enumerate((steps.guided_initial, steps.guided)):
        choices.append(plain if guided is None else jnp.where(is_missing, plain, len(moves)))
        moves += [] if guided is None else [functools.partial(by_proposal, guided)]
    return lax.switch(jnp.where(state.time == 0, *choices), moves)


def _is_missing(y: PyTree) -> Array:
    return jnp.array([jnp.isnan(leaf).all() for leaf in jax.tree.leaves(y)]).all()


@tuned_jit(static_argnums=2)
def _init(key: Array, initial: TracedFunction, size: int, devices: Devices) -> FilterState:
    dtype = working_dtype(float)
    return FilterState(
        cloud=draw_batch(initial, key, size, axis=-1),
        raw_log_weights=jnp.zeros(size, dtype),
        log_total=jnp.array(np.log(size), dtype),
        ess=jnp.array(size, dtype),
        evidence=Evidence.start(size, dtype),
        time=jnp.zeros((), np.int32),
        devices=devices,
        lag=Lag.start(size, dtype, devices),
    ).placed()


@tuned_jit()
def _step(
    key: Array, steps: Steps, resample_below: Any, state: FilterState, y: PyTree, u: PyTree
) -> tuple[FilterState, FilterInfo]:
    return advance(key, steps, resample_below, state, y, u)[:2]
