"""One stage of tempering: raise the likelihood's power, resample and move."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random, weights
from jaxsample._core.distributions import Distribution
from jaxsample._core.numerics.namespace import namespace_of, on_host
from jaxsample._core.numerics.rounding import spacing
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import Problem
from jaxsample._core.struct import Struct
from jaxsample._core.trees import cast_like
from jaxsample._core.xla.fusion import materialize, short_loop
from jaxsample.mcmc import log_densities
from jaxsample.mcmc._shared import BatchedTarget, Transition
from jaxsample.random._shared import draw_batch
from jaxsample.smc._cloud import ancestors_of, pick_across
from jaxsample.smc._evidence import Evidence

MOST_STAGES = 1000
# The rise in power is sought among this many powers of two, so that no prior is too wide.
_OCTAVES, _BISECTIONS = 120, 14
# Moves go on while the log likelihoods keep this correlation with those before them.
_CORRELATION, _LAST_CORRELATION = 0.5, 0.05
# A kernel adapts as it would at this share of warm-up: still refitting, but with one step size
# for all. A particle's own would depend on its past, and bias the evidence.
_PROGRESS = 0.66
# Likelihoods are read back from the kernel's state, which magnifies its rounding as the power
# grows. Past this factor in one stage they are evaluated afresh.
_MOST_GROWTH = 4
# The share of its drift that a stage hands on to the next.
_DRIFT_KEPT = 0.7


class Population(Struct):
    """Equally weighted particles at the power `beta`.

    Attributes:
        state: the kernel's, at that power.
        correlation, total_correlation: what the last stage's moves left, and the sum over stages.
        drift, largest_drift: how far the recent stages' moves raised the mean log likelihood, in
            standard errors, and the most so far. Moves leave it alone unless the particles lag.
    """

    state: Any
    log_likelihoods: Array
    tuning: Any
    evidence: Evidence
    beta: Array
    betas: Array
    num_stages: Array
    num_moves: Array
    correlation: Array
    total_correlation: Array
    drift: Array
    largest_drift: Array
    is_done: Array


class Annealing(Struct):
    """A stage makes `patience` times the moves that lower its correlation, up to `max_moves`.

    Attributes:
        on_likelihood: the transition whose target is the log likelihood alone.
    """

    key: Array
    prior: Distribution
    on_likelihood: Transition
    ess_share: ArrayLike
    max_moves: ArrayLike
    patience: ArrayLike

    @property
    def devices(self) -> Devices:
        return self.on_likelihood.devices

    @property
    def posterior(self) -> Any:
        return self._at(jnp.float32(1)).target

    def begin(self, size: int) -> tuple[Population, tuple[Problem, ...]]:
        positions = draw_batch(self.prior.sample, random.fold_in(self.key, 0), size, axis=-1)
        positions = self.devices.split(positions)
        log_likelihoods = self._log_likelihoods(positions)
        zero, count = jnp.zeros((), log_likelihoods.dtype), jnp.zeros((), np.int32)
        state = self._at(zero + 1).init(positions)
        population = Population(
            state=state,
            log_likelihoods=log_likelihoods,
            tuning=self._first_tuning(state),
            evidence=Evidence.start(size, zero.dtype),
            beta=zero,
            betas=jnp.full(MOST_STAGES, np.nan, zero.dtype),
            num_stages=count,
            num_moves=count,
            correlation=zero,
            total_correlation=zero,
            drift=zero,
            largest_drift=zero,
            is_done=~jnp.isfinite(log_likelihoods.max()),
        )
        return self.devices.split_where(size, population), self.on_likelihood.check(state)

    def refitted(self, at: Population) -> Population:
        """Before each stage. Outside `jit` it runs on NumPy, as it would compile for seconds."""
        if not self.on_likelihood.can_refit_on_host:
            return at
        tuning = self.on_likelihood.kernel.refresh(on_host(at.tuning) if is_eager() else at.tuning)
        with np.errstate(all="ignore"):
            tuning = tuning.refit_if_due(namespace_of(tuning.next_refit).float32(_PROGRESS))
        return at.replace(tuning=cast_like(tuning, at.tuning))

    def advance(self, at: Population) -> Population:
        resample_key, move_key = random.split(random.fold_in(self.key, at.num_stages + 1))
        beta, log_likelihoods, state = self._raised(at)
        rise, top = beta - at.beta, log_likelihoods.max()
        # Each device chooses all the ancestors, from all the weights.
        log_weights, lineage = self.devices.replicate((rise * (log_likelihoods - top), at.evidence))
        ancestors = self.devices.replicate(
            ancestors_of(resample_key, log_weights, len(log_weights))
        )
        banked, families = self.devices.replicate(lineage.lineage(log_weights, ancestors))
        evidence = at.evidence.plus(rise * top + weights.log_mean(log_weights))
        state, before = materialize(pick_across(self.devices, (state, log_likelihoods), ancestors))
        state, after, tuning, count, correlation = self._moved(
            move_key, beta, state, before, at.tuning
        )
        drift = _DRIFT_KEPT * at.drift + (1 - _DRIFT_KEPT**2) ** 0.5 * _drift(before, after)
        population = Population(
            state=state,
            log_likelihoods=after,
            tuning=tuning,
            evidence=evidence.replace(banked_variance=banked, families=families),
            beta=beta,
            betas=at.betas.at[at.num_stages].set(beta),
            num_stages=at.num_stages + 1,
            num_moves=at.num_moves + count,
            correlation=correlation,
            total_correlation=at.total_correlation + correlation,
            drift=drift,
            largest_drift=jnp.maximum(at.largest_drift, abs(drift)),
            is_done=~(beta < 1) | (at.num_stages + 1 >= MOST_STAGES) | (after == jnp.inf).any(),
        )
        return self.devices.split_where(len(after), population)

    def _first_tuning(self, state: Any) -> Any:
        kernel = self.on_likelihood.kernel
        tuning = kernel.init_tuning(state)
        if not self.on_likelihood.can_refit_on_host:
            return tuning
        # The first stage's metric is fitted to the prior.
        gradient = kernel.init(self.prior.log_prob, state.position).gradient
        gradient = jnp.nan_to_num(gradient, posinf=0, neginf=0)
        return tuning.replace(history=tuning.history.record(state.flat, gradient))

    def _at(self, beta: Array) -> Transition:
        target = BatchedTarget.of(self.on_likelihood.target).tempered(beta, self.prior.log_prob)
        return self.on_likelihood.replace(target=target)

    def _log_likelihoods(self, positions: PyTree) -> Array:
        # Rounding may put a draw on a bound, where it has no position.
        is_inside = log_densities(self.prior.log_prob, positions) > -jnp.inf
        found = self.devices.shard_map(log_densities, self.on_likelihood.target, positions)
        return jnp.where(is_inside, found, -jnp.inf)

    def _raised(self, at: Population) -> tuple[Array, Array, Any]:
        """The next power, the log likelihoods, and the kernel's state at that power."""
        beta = self._next_beta(at.log_likelihoods, at.beta)

        def rescaled() -> tuple[Array, Array, Any]:
            state = self._at(beta).rescale(at.state, self.prior.log_prob, beta / at.beta)
            return beta, at.log_likelihoods, state

        def afresh() -> tuple[Array, Array, Any]:
            exact = self._log_likelihoods(at.state.position)
            beta = self._next_beta(exact, at.beta)
            return beta, exact, self._at(beta).init(at.state.position)

        return lax.cond(beta <= _MOST_GROWTH * at.beta, rescaled, afresh)

    def _next_beta(self, log_likelihoods: Array, beta: Array) -> Array:
        """Particles with no likelihood are lost at any rise, so they do not count."""
        # One exchange between devices, where each turn below would take several.
        log_likelihoods = self.devices.replicate(log_likelihoods)
        relative = log_likelihoods - log_likelihoods.max()
        wanted, room = self.ess_share * (relative > -jnp.inf).sum(), 1 - beta

        def is_allowed(octave: Array) -> Array:
            return weights.ess(room * jnp.exp2(octave) * relative) >= wanted

        def bisect(turn: Array, octave: Array) -> Array:
            change = _OCTAVES / 4 * jnp.exp2(-turn.astype(octave.dtype))
            return octave + jnp.where(is_allowed(octave), change, -change)

        octave = short_loop(_BISECTIONS, bisect, jnp.full_like(beta, -_OCTAVES / 2))
        risen = jnp.maximum(beta + room * jnp.exp2(octave), jnp.nextafter(beta, 1))
        return jnp.where(is_allowed(jnp.zeros_like(beta)), 1, risen)

    def _moved(
        self, key: Array, beta: Array, state: Any, before: Array, tuning: Any
    ) -> tuple[Any, ...]:
        transition = self._at(beta)
        kernel: Any = transition.kernel
        adapt = kernel.learn if transition.can_refit_on_host else transition.adapt
        allowed = jnp.where(beta < 1, _CORRELATION, _LAST_CORRELATION)

        def move(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, _, tuning, count, _, due = carry
            noise = transition.noise(random.fold_in(key, count), state)
            state, info = transition.move(noise, state, tuning)
            tuning = adapt(tuning, state, info, jnp.float32(_PROGRESS))
            gains = state.log_density - log_densities(self.prior.log_prob, state.position)
            after = (gains / beta).astype(before.dtype)
            count, correlation = count + 1, _correlation(before, after, info.acceptance)
            due = jnp.where(correlation > allowed, due, jnp.minimum(due, self.patience * count))
            return state, after, tuning, count, correlation, due

        tuning, due = kernel.refresh(tuning), jnp.int32(self.max_moves)
        start = state, before, tuning, jnp.int32(0), jnp.ones_like(beta), due
        return lax.while_loop(lambda carry: carry[3] < carry[-1], move, start)[:-1]


def _drift(before: Array, after: Array) -> Array:
    """The mean change in log likelihood over its standard error. Rounding counts as noise."""
    changes = lax.stop_gradient(after - before)
    rounding = 4 * spacing(abs(lax.stop_gradient(before)).mean())
    drift = changes.mean() / jnp.hypot(changes.std() / len(changes) ** 0.5, rounding)
    return jnp.where(jnp.isfinite(drift), drift, 0)


def _correlation(before: Array, after: Array, acceptance: Array) -> Array:
    """Of log likelihoods, squashed against outliers. If they are flat, the share that stayed."""
    centre = before.mean()
    scale = abs(before - centre).mean()
    first, second = (jnp.tanh((values - centre) / (3 * scale)) for values in (before, after))
    first, second = first - first.mean(), second - second.mean()
    correlation = (first * second).sum() * lax.rsqrt((first**2).sum() * (second**2).sum())
    return jnp.where(jnp.isfinite(correlation), correlation, 1 - acceptance.mean()).astype(
        before.dtype
    )
