"""A particle filter over a whole series."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_flag, as_key
from jaxsample._core.memory import require_room
from jaxsample._core.numerics.float64 import turns_to_float64
from jaxsample._core.parallel.devices import MeshLike, as_devices
from jaxsample._core.parallel.mesh_calls import takes_mesh
from jaxsample._core.report.problems import Problem, fault_if, first_fault
from jaxsample._core.scan import scan_steps
from jaxsample._core.series import as_series, require_exact_as_floats
from jaxsample._core.struct import Struct, static
from jaxsample._core.trees import num_bytes, one_of, one_step, read_row
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.smc._cloud import USUAL_PARTICLES
from jaxsample.smc._faults import BEHIND, problems_of
from jaxsample.smc._filter import USUAL_THRESHOLD, FilterInfo, FilterState, ParticleFilter, advance
from jaxsample.smc._filter_result import FilterResult, History
from jaxsample.smc._model import StateSpaceModel, Steps, trace_log_transition, trace_steps
from jaxsample.smc._precision import coarse_evidence, rough_likelihood
from jaxsample.smc._stuck import stuck_problems


@takes_mesh
@turns_to_float64
def particle_filter(
    key: Array,
    model: StateSpaceModel,
    observations: PyTree,
    inputs: PyTree = None,
    *,
    num_particles: int | None = None,
    resample_below: ArrayLike = USUAL_THRESHOLD,
    keep_particles: bool = False,
    mesh: MeshLike = None,
    progress: bool | None = None,
) -> FilterResult:
    """Follow a model's hidden state through a series, and estimate the series' likelihood.

    It equals `ParticleFilter.init` with `fold_in(key, 0)`, then `step` t with
    `fold_in(key, t + 1)`.

    Args:
        observations: a pytree with one row for each step. Where all of a row is NaN, the
            particles move and are not weighed.
        inputs: the same. Row t drives the move into step t, and is passed to its likelihood.
        num_particles: 10,000 unless given, rounded up so that the devices have as many each.
        resample_below: resample when the ESS is below this share of the particles.
        keep_particles: keep every step's particles in `history`, as `smooth` needs.
        mesh: a `jax.sharding.Mesh` or a list of devices, over which the particles are split.
        progress: True or False; by default a bar appears after two seconds.

    Raises:
        SamplingError: a step left no valid weights. Under `jit` or `vmap`, the evidence and the
            summaries from that step on are NaN instead.

    Warns:
        SamplingWarning: the result is doubtful, and `ok` is false.
    """
    key, devices = as_key(key), as_devices(mesh)
    keep_particles = as_flag("keep_particles", keep_particles)
    size = devices.round_up(USUAL_PARTICLES) if num_particles is None else num_particles
    online = ParticleFilter(model, size, resample_below, mesh=mesh)
    require_exact_as_floats(observations=observations, inputs=inputs)
    observations, num_steps = as_series("observations", observations)
    inputs, _ = as_series("inputs", inputs, num_steps)
    state = first = online.init(random.fold_in(key, 0))
    x, u = one_of(state.cloud), one_step(inputs)
    steps = trace_steps(model, x, one_step(observations), u)
    if keep_particles:
        held = num_steps * num_bytes((state.cloud, state.raw_log_weights, state.evidence.families))
        advice = "Use fewer particles, or do not keep them."
        require_room("The history", held, advice, devices.free_memory)
        log_transition = trace_log_transition(model, x, u)

    series = _Series(key, steps, online.resample_below, observations, inputs, keep_particles)
    series = devices.replicate(series)
    state, (info, kept) = scan_steps("Filtering", series, state, num_steps, progress, devices)
    history = None
    if keep_particles:
        clouds, log_weights, ancestors = kept
        history = History(clouds, log_weights, ancestors, inputs, log_transition)
    checks, stderr = _judge(info.fault, state)
    trial_key = random.fold_in(key, num_steps + 1)
    stuck = stuck_problems(trial_key, steps.transition, first.cloud, state.cloud, inputs)
    rough = rough_likelihood(steps.log_likelihood, observations, inputs, info, state.cloud)
    return FilterResult(
        checks=(*checks, *stuck, rough),
        mean=info.mean,
        variance=info.variance,
        ess=info.ess,
        log_likelihoods=info.log_likelihood,
        resampled=info.resampled,
        log_evidence=state.log_evidence,
        log_evidence_stderr=stderr,
        state=state.replace(needs_float64=jax.enable_x64.value),
        history=history,
        num_particles=online.num_particles,
    )


class _Series(Struct):
    key: Array
    steps: Steps
    resample_below: ArrayLike
    observations: PyTree
    inputs: PyTree
    keep_particles: bool = static()

    def __call__(
        self, state: FilterState, t: Array
    ) -> tuple[FilterState, tuple[FilterInfo, PyTree]]:
        y, u = read_row((self.observations, self.inputs), t)
        key = random.fold_in(self.key, t + 1)
        state, info, ancestors = advance(key, self.steps, self.resample_below, state, y, u)
        kept = (state.cloud, state.log_weights, ancestors) if self.keep_particles else None
        return state, (info, kept)


@tuned_jit()
def _judge(faults: Array, state: FilterState) -> tuple[tuple[Problem, ...], Array]:
    evidence = state.evidence
    variance = evidence.banked_variance + evidence.variance_of_families(state.log_weights)
    # The last round has not ended in a resampling.
    lag = state.lag.after_round(state.ess, variance)
    faults = faults.at[-1].set(first_fault(faults[-1], fault_if(lag.is_behind, BEHIND)))
    stderr = jnp.hypot(evidence.error_of_log(variance, lag.num_rounds), lag.error)
    stderr = jnp.where(jnp.isnan(state.log_evidence), jnp.nan, stderr)
    return state.devices.replicate(
        ((*problems_of(faults), coarse_evidence(evidence.total, stderr)), stderr)
    )
