"""One step of Monte Carlo localisation (Thrun, Burgard and Fox, 2005, chapter 8)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.numerics.elementary import wrap
from jaxsample._core.report.problems import blank_if, fault_if, first_fault
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.fast_functions import with_fast_functions
from jaxsample._core.xla.fusion import materialize
from jaxsample.robotics._belief import AMBIGUOUS, INVALID, LOST, MEMORY, UNSEEN, Belief, Fix
from jaxsample.robotics._clusters import densest_cluster
from jaxsample.robotics._poses import compose
from jaxsample.robotics._propagate import noisy_changes
from jaxsample.robotics._search import search
from jaxsample.robotics._sensor import Sensing
from jaxsample.robotics._update import log_likelihoods, thinned

_LOST_BELOW, _AMBIGUOUS_BELOW = 0.5, 0.9


class Steps(Struct):
    """A localiser with its models traced."""

    change: TracedFunction
    sensing: Sensing
    min_distance: Any
    min_turn: Any
    kidnap_probability: Any
    search_below: Any
    num_noises: int = static()
    num_candidates: int = static()

    def advance(
        self, key: Array, control: Array, observation: PyTree, state: Belief
    ) -> tuple[Belief, Fix]:
        move_key, update_key = random.split(key)
        state = self._moved(move_key, state, control.astype(state.cloud.dtype))
        has_readings = ~jnp.isnan(self.sensing.fit(observation, state.cloud[:, 0]))
        has_moved = (jnp.hypot(*state.travel[:2]) >= self.min_distance) | (
            jnp.abs(state.travel[2]) >= self.min_turn
        )
        updated = has_readings & (has_moved | (state.num_updates == 0))
        state, searched = lax.cond(
            updated,
            lambda: self._updated(update_key, state, observation),
            lambda: (state, jnp.array(False)),
        )
        place, probability, _ = densest_cluster(
            state.cloud, materialize(jnp.exp(state.log_weights)), state.cell_size
        )
        # The mean of an arc, as one landmark leaves, lies where the robot cannot be.
        distances = jnp.hypot(*(state.cloud[:2] - place.mean[:2, None]))
        is_hollow = distances.min() > state.cell_size / 2
        poses = jnp.stack([place.mean, state.cloud[:, state.log_weights.argmax()]])
        fit = jnp.maximum(*jax.vmap(self.sensing.fit, (None, 0))(observation, poses))
        fit = fit.astype(probability.dtype)
        rate = 1 / jnp.where(updated, jnp.minimum(state.num_updates, MEMORY), MEMORY)
        running_fit = state.running_fit + jnp.where(
            has_readings, rate * (fit - state.running_fit), 0
        )
        is_invalid = ~jnp.isfinite(place.mean).all()
        fault = first_fault(
            fault_if(is_invalid, INVALID),
            fault_if(state.elsewhere == 1, UNSEEN),
            fault_if(running_fit < _LOST_BELOW, LOST),
            fault_if((probability < _AMBIGUOUS_BELOW) | is_hollow, AMBIGUOUS),
        )
        pose, covariance, probability, fit = blank_if(
            is_invalid, (place.mean, place.covariance, probability, fit)
        )
        fix = Fix(fault == 0, fault, pose, covariance, probability, fit, updated, searched)
        return state.replace(running_fit=running_fit), fix

    def _moved(self, key: Array, state: Belief, control: Array) -> Belief:
        x, y, heading = state.cloud
        dx, dy, turn = noisy_changes(key, self.change, (x, y, heading), control, self.num_noises)
        silence = jnp.zeros(self.num_noises, control.dtype)
        own = self.change(state.cloud[:, 0], control, silence)
        # One particle's noiseless step, turned into its own frame.
        local = compose((0, 0, -heading[0]), own)
        travel = jnp.stack(compose(state.travel, (*local[:2], own[2])))
        cloud = materialize(jnp.stack([x + dx, y + dy, wrap(heading + turn)]))
        return state.replace(cloud=cloud, travel=travel)

    def _updated(self, key: Array, state: Belief, observation: PyTree) -> tuple[Belief, Array]:
        search_key, thin_key = random.split(key)
        sensing = with_fast_functions(self.sensing)
        size, dtype = len(state.log_weights), state.cloud.dtype
        elsewhere = state.elsewhere + (1 - state.elsewhere) * self.kidnap_probability
        log_weights = state.log_weights + log_likelihoods(sensing, observation, state.cloud)
        is_poor = (state.running_fit < self.search_below) & (state.since_search >= MEMORY)
        is_empty = ~(log_weights > -jnp.inf).any()
        searched = (state.elsewhere == 1) | ((is_poor | is_empty) & (elsewhere > 0))

        def thin(cloud: Array, log_weights: Array) -> tuple[Array, Array]:
            log_total = jax.nn.logsumexp(log_weights)
            cloud, kept = thinned(thin_key, cloud, log_weights - log_total, size, state.cell_size)
            return cloud, jnp.where(jnp.isfinite(log_total), kept, jnp.nan)

        def widen() -> tuple[Array, Array]:
            found, scores = search(
                search_key, sensing, observation, self.num_candidates, state.cloud, state.cell_size
            )
            return thin(
                jnp.concatenate([state.cloud, found], 1),
                jnp.concatenate([log_weights + jnp.log1p(-elsewhere), scores + jnp.log(elsewhere)]),
            )

        cloud, log_weights = lax.cond(searched, widen, lambda: thin(state.cloud, log_weights))
        after = state.replace(
            cloud=cloud,
            log_weights=log_weights,
            travel=jnp.zeros_like(state.travel),
            elsewhere=jnp.where(searched, 0, jnp.minimum(elsewhere, 0.5)).astype(dtype),
            since_search=jnp.where(searched, 1, state.since_search + 1),
            num_updates=state.num_updates + 1,
        )
        return after, searched
