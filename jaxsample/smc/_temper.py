"""From a prior to its posterior by sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.arguments import as_count, as_key, as_setting, require
from jaxsample._core.batches import memory_batch_size
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.memory import require_room
from jaxsample._core.numerics.float64 import float64_note, with_enough_precision
from jaxsample._core.numerics.namespace import on_host
from jaxsample._core.numerics.rounding import coarse_density, coarse_positions
from jaxsample._core.parallel.devices import Devices, MeshLike, as_devices, is_readable
from jaxsample._core.parallel.mesh_calls import takes_mesh
from jaxsample._core.platform import is_eager
from jaxsample._core.report.names import named_leaves
from jaxsample._core.report.problems import (
    Checked,
    Problem,
    announce,
    blank_if,
    doubtful,
    invalid,
    is_invalid,
    raise_if_invalid,
)
from jaxsample._core.report.tables import format_elements
from jaxsample._core.struct import static
from jaxsample._core.tracing.functions import TracedFunction, traced_functions
from jaxsample._core.trees import dimension_of, num_bytes
from jaxsample._core.xla.batch_last import suits_plain_loops
from jaxsample._core.xla.precompile import precompile
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc import HMC, Kernel
from jaxsample.mcmc._shared import BatchedTarget, Transition, require_nestable, unwrapped
from jaxsample.smc._cloud import USUAL_PARTICLES
from jaxsample.smc._posterior import as_posterior, undeclared_simplex
from jaxsample.smc._reweigh import Particles, search, with_missed_modes
from jaxsample.smc._stages import MOST_STAGES, Annealing, Population
from jaxsample.targets import Target
from jaxsample.targets._shared import Sample, off_mesh, rounding_problems, stray_indices
from jaxsample.weights._shared import MOST_SLOTS

_WORKING_COPIES = 16
_FEWEST_PARTICLES = 32
_LARGEST_STDERR, _STUCK_CORRELATION = 0.5, 0.9
# Particles that lag start again with this many times the moves.
_PATIENCE = 32
# The drifts that show a lag: after last moves that settled, and after those that left more than
# this correlation. Starting again raises no alarm, so less calls for it than for a report.
_DRIFTS_TO_RESTART, _UNSETTLED_CORRELATION = (4.5, 3.0), 0.2
_DRIFTS_TO_REPORT, _TRACED_DRIFTS_TO_REPORT = (4.5, 4.0), (6.0, 4.0)
_FEWEST_SURVIVORS = 50
_MOST_MEASURED = 256


class Tempering(Checked):
    """Equally weighted `samples`, with the particles on the first axis of each leaf.

    Attributes:
        log_evidence_stderr: from the particles' family trees.
        betas: the likelihood's power at each of the `num_stages` stages, then NaN.
        num_moves: the kernel's steps, over all stages.
        num_reweighed_modes: those that the stages missed or gave the wrong share, and whose samples
            and mass come from importance sampling instead.
        angles: the variables that were sampled on the circle.
        float64_reason: why the run was made in float64, if the library chose that.
    """

    samples: PyTree
    log_evidence: Array
    log_evidence_stderr: Array
    betas: Array
    num_stages: Array
    num_moves: Array
    num_reweighed_modes: Array
    num_particles: int = static()
    angles: tuple[str, ...] = static(default=())
    float64_reason: str | None = static(default=None)

    def _facts(self) -> str:
        facts = (
            f"log evidence {self.log_evidence:.4f} +- {self.log_evidence_stderr:.2g}, from "
            f"{self.num_particles:,} particles, {self.num_stages} stages and {self.num_moves} moves"
        )
        if self.num_reweighed_modes:
            facts += f"; modes reweighed by importance sampling: {self.num_reweighed_modes}"
        facts += float64_note(self.float64_reason)
        if not is_readable(self.samples):
            return facts
        chain = jax.tree.map(lambda leaf: leaf[None], jax.device_get(self.samples))
        samples = {name: x[0] for name, x in named_leaves(unwrapped(chain, self.angles)).items()}
        columns = {
            "mean": ({name: leaf.mean(0, float) for name, leaf in samples.items()}, ".5g"),
            "sd": ({name: leaf.std(0, float) for name, leaf in samples.items()}, ".3g"),
        }
        return f"{facts}\n{format_elements(columns)}"


@takes_mesh
def temper(
    key: Array,
    prior: Any,
    log_likelihood: Callable[[PyTree], Array] | None = None,
    *,
    num_particles: int | None = None,
    kernel: Kernel | None = None,
    constraints: PyTree = None,
    ess_share: ArrayLike = 0.9,
    max_moves: int | None = None,
    batch_size: int | None = None,
    mesh: MeshLike = None,
    progress: bool | None = None,
) -> Tempering:
    """Posterior samples and the log evidence, by raising the likelihood's power from 0 to 1.

    Each stage raises the power, resamples, and moves the particles until their log likelihoods
    have mostly forgotten the stage's start. The stages can pass by a narrow mode, so a search for
    peaks follows, and those that lack their share of the particles are given it. If the particles
    lag behind the power, a call outside `jit` starts again with many more moves.

    Args:
        prior: a normalised distribution, or a pytree of them. A `from_numpyro` target may stand
            for both it and `log_likelihood`.
        num_particles: 10,000 unless given, rounded up so that the devices have as many each.
        kernel: `js.mcmc.HMC()` unless given. It is tuned as the power rises.
        constraints: NumPyro constraints, in place of the supports of NumPyro priors.
        ess_share: each stage's weights keep this share of the ESS.
        max_moves: in one stage; by default a sixteenth of the kernel's usual warm-up, and all
            of it after starting again.
        batch_size, mesh: as for `js.mcmc.sample`, with particles for chains.
        progress: True or False; by default a bar appears after two seconds.

    Raises:
        SamplingError: the result is invalid. Under `jit` or `vmap` it is NaN instead.

    Warns:
        SamplingWarning: the result is doubtful, and `ok` is false.
    """
    key, kernel = as_key(key), HMC() if kernel is None else kernel
    require_nestable("kernel", kernel, is_tempered=True)
    devices = as_devices(mesh)
    size = devices.round_up(USUAL_PARTICLES) if num_particles is None else num_particles
    size = as_count("num_particles", size, _FEWEST_PARTICLES, MOST_SLOTS)
    share = devices.share_of("num_particles", size)
    ess_share = as_setting("ess_share", ess_share, positive=True)
    require(ess_share < 1, "ess_share must be below 1.")
    if mesh is not None:
        prior, log_likelihood = off_mesh(prior), off_mesh(log_likelihood)

    def run() -> Tempering:
        posterior = as_posterior(prior, log_likelihood, constraints)
        position = posterior.prior.sample.output
        held = _WORKING_COPIES * size * num_bytes(position)
        require_room("The particles", held, "Use fewer.", devices.free_memory)
        own = kernel.with_constraints(posterior.target).prepare(posterior.log_likelihood, position)
        part = memory_batch_size(batch_size, share, posterior.log_likelihood)
        transition = Transition(own, BatchedTarget.of(posterior.log_likelihood, part), devices)
        transition.num_groups(dimension := dimension_of(position), size)
        warmup = own.default_warmup(dimension, size)
        most = warmup // 16 if max_moves is None else max_moves
        most = as_count("max_moves", most, maximum=2**20)
        job = Annealing(key, posterior.prior, transition, ess_share, np.int32(most), np.int32(1))
        most_again = warmup if max_moves is None else most
        return _run(devices.replicate(job), posterior.target, size, most_again, progress)

    result = with_enough_precision(run)
    announce(result)
    return result


def _run(
    job: Annealing, target: Target, size: int, most_again: int, progress: bool | None
) -> Tempering:
    if is_eager() and job.devices.mesh is None:
        precompile(lambda: _call_programs(job, size), job, size)
    population, checks = _begin(job, size)
    raise_if_invalid(checks)
    maxima = search(job, population)
    population = _anneal("Tempering", job, population, progress)
    if is_eager() and _has_lagged(population, _DRIFTS_TO_RESTART):
        job = job.replace(max_moves=np.int32(most_again), patience=np.int32(_PATIENCE))
        job = job.devices.replicate(job)
        population = _anneal("Tempering again", job, _begin(job, size)[0], progress)
    particles = with_missed_modes(job, population, maxima)
    to_values = job.devices.replicate(target.to_values)
    drifts = _DRIFTS_TO_REPORT if is_eager() else _TRACED_DRIFTS_TO_REPORT
    result, sample = _finish(population, particles, to_values, checks, drifts, job.devices)
    checks = (*result.checks, *rounding_problems(target, sample._replace(gives_evidence=True)))
    return result.replace(checks=checks, angles=target.names_of("circle"))


def _has_lagged(at: Population, limits: tuple[float, float]) -> Any:
    figures = at.largest_drift, at.correlation
    drift, correlation = on_host(figures) if is_eager() else figures
    return (drift > limits[0]) | ((drift > limits[1]) & (correlation > _UNSETTLED_CORRELATION))


def _anneal(name: str, job: Annealing, population: Population, progress: bool | None) -> Population:
    if not is_eager():
        return _advance_to_end(job, population)
    with ChunkedLoop(progress, job.devices) as loop:
        while not population.is_done:
            loop.plan(1)
            population = loop.run(
                name, lambda at, *_: _advance(job, job.refitted(at)), population, 1
            )
    return population


def _call_programs(job: Annealing, size: int) -> None:
    """Call each of the larger programs once."""
    population, _ = _begin(job, size)
    _advance(job, population)
    search(job, population)


@tuned_jit(static_argnums=1)
def _begin(job: Annealing, size: int) -> tuple[Population, tuple[Problem, ...]]:
    population, checks = job.begin(size)
    survivors = (population.log_likelihoods > -jnp.inf).sum()
    first = jax.tree.map(lambda leaf: leaf[..., 0], population.state.position)
    likelihood = traced_functions(job.on_likelihood.target)[0]
    return population, (
        *stray_indices(likelihood, first),
        invalid(
            survivors == 0,
            "The likelihood is zero or NaN at every draw of the prior. Look for NaN in the data; "
            "else use more particles, or a prior nearer to the data.",
        ),
        doubtful(
            (survivors > 0) & (survivors < min(_FEWEST_SURVIVORS, size / 2)),
            "Only {count} draws of the prior have a likelihood above zero. Use more particles.",
            count=survivors,
        ),
        undeclared_simplex(population.state.position),
        *checks,
    )


def _suits_plain_loops(job: Annealing, population: Population) -> bool:
    return suits_plain_loops(job, len(population.log_likelihoods) // job.devices.count)


@tuned_jit(plain_loops=_suits_plain_loops)
def _advance(job: Annealing, population: Population) -> Population:
    return job.advance(population)


@tuned_jit()
def _advance_to_end(job: Annealing, population: Population) -> Population:
    return lax.while_loop(
        lambda at: ~at.is_done, lambda at: job.advance(job.refitted(at)), population
    )


@tuned_jit()
def _finish(
    at: Population,
    particles: Particles,
    to_values: TracedFunction,
    checks: tuple[Problem, ...],
    allowed_drifts: tuple[float, float],
    devices: Devices,
) -> tuple[Tempering, Sample]:
    size, positions, stderr = len(at.log_likelihoods), particles.positions, particles.stderr
    has_pole = (at.log_likelihoods == jnp.inf).any()
    checks = (
        *checks,
        invalid(has_pole, "The log likelihood is +inf somewhere. Look for a division by zero."),
        invalid(
            (at.beta < 1) & ~has_pole & (at.log_likelihoods > -jnp.inf).any(),
            f"The power was only {{beta:.3g}} after {MOST_STAGES:,} stages. Lower ess_share, or "
            "check that the posterior is proper.",
            beta=at.beta,
        ),
        doubtful(
            stderr > _LARGEST_STDERR,
            "The log evidence's standard error is {stderr:.2g}, and may be more, as few "
            "particles' descendants are left. Raise num_particles or max_moves.",
            stderr=stderr,
        ),
        doubtful(
            jnp.maximum(at.correlation, at.total_correlation / at.num_stages) > _STUCK_CORRELATION,
            "The moves hardly changed the particles' likelihoods, so the samples "
            "and the evidence may be off. Raise max_moves, or use another kernel. Rule values "
            "out with -inf, not with a large penalty.",
        ),
        doubtful(
            _has_lagged(at, allowed_drifts),
            "The particles lagged behind the rising power: the moves kept shifting their mean log "
            "likelihood, by {drift:.0f} standard errors. They may have missed a narrow part, such "
            "as a funnel's neck, and the evidence may be off by more than its stderr. Write the "
            "model in a non-centred form, or use HMC outside jit, with a larger max_moves.",
            drift=at.largest_drift,
        ),
        *particles.checks,
        *stray_indices(to_values, jax.tree.map(lambda leaf: leaf[..., 0], positions)),
        coarse_density(at.log_likelihoods),
        coarse_positions(positions),
    )
    outputs = blank_if(
        is_invalid(checks), (jax.vmap(to_values, -1)(positions), particles.log_evidence, stderr)
    )
    samples, *evidence = outputs
    rest = devices.replicate(
        (*evidence, at.betas, at.num_stages, at.num_moves, particles.num_reweighed_modes)
    )
    result = Tempering(checks, devices.split(samples, 0), *rest, size)  # type: ignore[call-arg]
    # Neighbours may be copies of one particle.
    few, others = np.linspace(0, size - 1, 2 * min(size // 2, _MOST_MEASURED), dtype=int).reshape(
        2, -1
    )
    ends, densities = jax.tree.map(
        lambda leaf: leaf[..., few], (at.state.position, at.state.log_density)
    )
    other_ends = jax.tree.map(lambda leaf: leaf[..., others], at.state.position)
    draws = jax.tree.map(lambda leaf: leaf[:, None], result.samples)
    return result, Sample(ends, densities, other_ends, draws)
