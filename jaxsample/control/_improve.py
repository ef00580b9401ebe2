"""One step of model-predictive control: perturb a plan, and move it toward what cost least."""

from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.report.problems import RowChecked
from jaxsample._core.xla.fast_functions import with_fast_functions
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.control._rollouts import System
from jaxsample.control._weights import ranked_last

if TYPE_CHECKING:
    from jaxsample.control._controllers import Controller

# The default noise is too narrow if this share of the rollouts beat the plan itself.
_MANY_BETTER = 0.05
# It is too wide if the weights of opposite rollouts differ by less than this in all.
_LEAST_CONTRAST = 0.3
_FARTHEST_LOG_SCALE = 14.0


class Plan(RowChecked):
    """What a controller carries from step to step, with a report on the last one.

    Attributes:
        controls: the plan from the next step on, one row for each step of the horizon.
        cost: the predicted total of the plan whose first control was just given out.
        ess: of the rollouts' weights. A low one is normal.
        num_ignored: how many rollouts had a cost of NaN or infinity.
        log_scale: how much wider than the default the perturbations have become.
    """

    MESSAGES: ClassVar = {
        1: "No rollout had a finite cost, so the control is NaN. Look for NaN in the state, the "
        "dynamics and the settings, and give obstacles a large finite cost.",
    }
    _COLUMNS: ClassVar = ("cost", "ess", "num_ignored")
    controls: Array
    cost: Array
    ess: Array
    num_ignored: Array
    log_scale: Array


@tuned_jit()
def improve(
    key: Array, controller: "Controller", system: System, x: PyTree, state: Plan
) -> tuple[Plan, Array]:
    controls, system = state.controls, with_fast_functions(system)
    lower, upper, first_sd = controller.box.spread_over(controls)
    shape, dtype = (*controls.shape, controller.num_rollouts), controls.dtype
    widest = jnp.where((upper - lower < jnp.inf).all(), 0, _FARTHEST_LOG_SCALE)

    def iterate(turn: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        plan, sd, log_scale, *_ = carry
        noise = _mirrored_noise(random.fold_in(key, turn), shape, dtype)
        tried = plan[..., None] + (sd * jnp.exp(log_scale))[..., None] * noise
        tried = materialize(jnp.clip(tried, lower[..., None], upper[..., None]))
        costs = ranked_last(system.total_costs(x, tried))
        weights = controller.weigh(costs)
        is_valid = weights.sum() > 0
        next_sd = controller.next_sd(sd, (tried - plan[..., None]) / jnp.exp(log_scale), weights)
        next_log_scale = log_scale
        if controller.noise is None:
            next_log_scale = jnp.minimum(_rescaled(log_scale, costs, weights), widest)
        return (
            jnp.where(is_valid, jnp.clip(matmul(tried, weights), lower, upper), plan),
            jnp.where(is_valid, next_sd, sd),
            jnp.where(is_valid, next_log_scale, log_scale),
            tried[..., costs.argmin()],
            costs,
            weights,
        )

    start = jnp.clip(controls, lower, upper)
    blank = jnp.zeros(shape[-1], dtype)
    warmup = controller.num_warmup and jnp.where(jnp.isnan(state.cost), controller.num_warmup, 0)
    first = (start, first_sd, state.log_scale, start, blank, blank)
    plan, _, log_scale, best, costs, weights = lax.fori_loop(
        0, warmup + controller.num_iterations, iterate, first
    )
    plan, cost = _unless_worse(system, x, plan, best, costs, weights)
    ok = weights.sum() > 0
    # After a fault the old plan is kept, so that the next step can recover.
    plan = jnp.where(ok, plan, controls)
    state = Plan(
        ok=ok,
        fault=(~ok).astype(np.int8),
        controls=jnp.concatenate([plan[1:], plan[-1:]]),
        cost=jnp.where(ok, cost, jnp.nan),
        ess=1 / (weights**2).sum(),
        num_ignored=(costs == jnp.inf).sum(dtype=np.int32),
        log_scale=log_scale,
    )
    return state, jnp.where(ok, plan[0], jnp.nan)


def _rescaled(log_scale: Array, costs: Array, weights: Array) -> Array:
    """Wider on a long slope, narrower in a bowl far smaller, or else toward the default."""
    better = (costs < costs[0]).mean(dtype=costs.dtype)
    num_pairs = len(costs) // 2
    contrast = abs(weights[:num_pairs] - weights[-num_pairs:]).sum()
    change = jnp.select(
        [better > _MANY_BETTER, contrast < _LEAST_CONTRAST],
        [2 * better, contrast / _LEAST_CONTRAST - 1],
        -jnp.clip(log_scale, -0.05, 0.05),
    )
    return jnp.maximum(log_scale + lax.stop_gradient(change), -_FARTHEST_LOG_SCALE)


def _mirrored_noise(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Pairs of opposite perturbations, which cancel where the cost cannot tell them apart.

    The first is zero, so the plan itself is tried.
    """
    half = (*shape[:-1], (shape[-1] + 1) // 2)
    noise = random.bits_to_normal(random.bits(key, half, dtype))
    noise = materialize(jnp.where(lax.iota(np.int32, half[-1]) == 0, 0, noise))
    # Unlike a concatenation, this fuses into the pass that reads it.
    both = noise[..., None, :] * np.array([[1], [-1]], dtype)
    return both.reshape(*shape[:-1], -1)[..., : shape[-1]]


def _unless_worse(
    system: System, x: PyTree, mean: Array, best: Array, costs: Array, weights: Array
) -> tuple[Array, Any]:
    """The mean of ways round both sides of an obstacle runs into it; then take the best rollout.

    With a convex cost, the mean plan never costs more than the rollouts' mean cost.
    """
    cost = ranked_last(system.total_costs(x, mean[..., None])[0])
    is_worse = cost > (weights * jnp.where(weights > 0, costs, 0)).sum()
    return jnp.where(is_worse, best, mean), jnp.where(is_worse, costs.min(), cost)
