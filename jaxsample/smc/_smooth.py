"""Whole paths, drawn backwards through a filter's history (Godsill, Doucet and West, 2004).

Weighing every particle as the parent of every path would cost their product. So each path weighs
its particle's own parent against a few others. That leaves the exact backward kernel invariant,
and its cost does not depend on the number of particles (Dau and Chopin, 2023).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_count, as_key
from jaxsample._core.distributions import nan_as_impossible
from jaxsample._core.memory import require_room
from jaxsample._core.numerics.float64 import float64_note, in_float64
from jaxsample._core.report.problems import (
    Checked,
    Problem,
    announce,
    blank_if,
    doubtful,
    invalid,
    is_invalid,
)
from jaxsample._core.struct import static
from jaxsample._core.trees import count_rows, num_bytes, read_row, take
from jaxsample._core.xla.fast_functions import with_fast_functions
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.smc._cloud import Weighing, pick
from jaxsample.smc._faults import fewest_effective
from jaxsample.smc._filter_result import FilterResult, History, table_of_step
from jaxsample.weights import resample


class Smoothing(Checked):
    """Paths of equal weight, given all the observations.

    Attributes:
        paths: like one state, with every leaf path x step x ....
        mean, variance: over the paths, with one row for each step.
        ess: how many different particles the paths pass through at each step, in effect.
        float64_reason: the filter's.
    """

    paths: PyTree
    mean: PyTree
    variance: PyTree
    ess: Array
    float64_reason: str | None = static(default=None)

    def _facts(self) -> str:
        return (
            (
                f"{count_rows(self.paths):,} paths x {len(self.ess):,} steps; least ESS "
                f"{np.asarray(self.ess).min():,.0f}\n"
            )
            + table_of_step("first", self.mean, self.variance, 0)
            + float64_note(self.float64_reason)
        )


def smooth(
    key: Array, filtered: FilterResult, num_paths: int = 1000, *, num_candidates: int = 32
) -> Smoothing:
    """Draw paths of the state given the whole series. The filter's problems carry over.

    Args:
        filtered: from `particle_filter(..., keep_particles=True)`, of a model with
            `log_transition`.
        num_candidates: how many parents each path weighs at each step. At the number of
            particles, it weighs them all.
    """
    if not isinstance(filtered, FilterResult):
        raise TypeError(f"filtered must come from particle_filter; got {type(filtered).__name__}.")
    history, size = filtered.history, filtered.num_particles
    if history is None:
        raise ValueError(
            "Smoothing needs the history. Run particle_filter with keep_particles=True."
        )
    if history.log_transition is None:
        raise ValueError("Smoothing needs log_transition(to, from_, u) in the StateSpaceModel.")
    if history.ancestors.ndim > 2:
        raise ValueError("filtered holds a batch of filters. Map smooth over it with jax.vmap.")
    num_paths = as_count("num_paths", num_paths)
    num_candidates = min(as_count("num_candidates", num_candidates, minimum=2), size)
    each = 2 * num_bytes(history.clouds) + num_candidates * num_bytes(filtered.state)
    require_room("The paths", num_paths * each // size, "Ask for fewer paths or candidates.")
    run = functools.partial(
        _smooth, as_key(key), history, filtered.checks, num_paths, num_candidates
    )
    result = run() if filtered.float64_reason is None else in_float64(run, filtered.float64_reason)
    announce(result)
    return result


@tuned_jit(static_argnums=(3, 4))
def _smooth(
    key: Array, history: History, checks: tuple[Problem, ...], num_paths: int, num_candidates: int
) -> Smoothing:
    num_steps, size = history.ancestors.shape
    last_key, step_key = random.split(key)
    last = resample(last_key, history.log_weights[-1], "multinomial", num_paths).indices

    def step(chosen: Array, t: Array) -> tuple[Array, tuple[PyTree, ...]]:
        states = pick(read_row(history.clouds, t), chosen)
        counts = jnp.zeros(size, history.log_weights.dtype).at[chosen].add(1)
        parents, is_sound = lax.cond(
            t > 0,
            lambda: _parents(
                random.fold_in(step_key, t), history, t, chosen, states, num_candidates
            ),
            lambda: (chosen, jnp.array(True)),
        )
        return parents, (states, num_paths / take(counts, chosen).mean(), is_sound)

    times = lax.iota(np.int32, num_steps)
    _, (states, ess, is_sound) = lax.scan(step, jnp.maximum(last, 0), times, reverse=True)
    checks += (
        invalid(
            ~is_sound.all() & ~is_invalid(checks),
            "At step {step}: log_transition is not finite for a move that the filter made. Check "
            "it against transition; its arguments are (to, from_, u).",
            step=is_sound.argmin(),
        ),
        doubtful(
            ess.min() < fewest_effective(min(num_paths, size)),
            "At step {step}, the paths share about {ess:.1f} particles. Use more particles, or "
            "raise num_candidates.",
            step=ess.argmin(),
            ess=ess.min(),
        ),
    )
    mean, variance = Weighing.of(jnp.zeros(num_paths, ess.dtype)).moments(states)
    paths = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), states)
    return Smoothing(checks, *blank_if(is_invalid(checks), (paths, mean, variance, ess)))


def _parents(
    key: Array,
    history: History,
    t: Array,
    chosen: Int[Array, " path"],
    states: PyTree,
    num_candidates: int,
) -> tuple[Int[Array, " path"], Array]:
    """Each path's particle at step t - 1, and whether its own parent could have led to it."""
    size, shape = history.ancestors.shape[1], (num_candidates, len(chosen))
    candidate_key, choice_key = random.split(key)
    own = take(read_row(history.ancestors, t), chosen)
    rank = lax.broadcasted_iota(np.int32, shape, 0)
    if num_candidates == size:
        candidates = (own + rank) % size
    else:
        candidates = materialize(
            jnp.where(rank == 0, own, random.integers(candidate_key, 0, size, shape))
        )
    cloud, log_weights = read_row((history.clouds, history.log_weights), t - 1)
    u = read_row(history.inputs, t)
    assert history.log_transition is not None
    over_paths = jax.vmap(with_fast_functions(history.log_transition), (-1, -1, None))
    densities = jax.vmap(over_paths, (None, -2, None))(states, pick(cloud, candidates), u)
    scores = materialize(take(log_weights, candidates) + densities)
    # The own parent's score is the shift, so that a large constant does not swamp the noise.
    noisy = scores - scores[0] + random.gumbel(choice_key, shape, scores.dtype)
    best = nan_as_impossible(noisy).argmax(0)
    return jnp.take_along_axis(candidates, best[None], 0)[0], jnp.isfinite(scores[0]).all()
