"""Model-predictive control: perturb a plan, roll it out, and move it toward what cost least."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_count, as_key, as_real, as_setting, is_finite, require
from jaxsample._core.functions import as_pytree_function
from jaxsample._core.platform import matmul, require_room, stored, tuned_jit
from jaxsample._core.problems import RowChecked
from jaxsample._core.series import as_data, one_step
from jaxsample._core.struct import Struct, static
from jaxsample.control._bounds import Box
from jaxsample.control._rollouts import System, trace_system
from jaxsample.control._weights import ELITE_SHARE, elite_weights, mppi_weights, ranked_last
from jaxsample.random._bits import fused_bits


class Plan(RowChecked):
    """What a controller carries from step to step, with a report on the last one.

    Attributes:
        controls: the plan from the next step on, one row for each step of the horizon.
        cost: the predicted total of the plan whose first control was just given out.
        ess: of the rollouts' weights. A low one is normal.
        num_ignored: how many rollouts had a cost of NaN or infinity.
    """

    MESSAGES: ClassVar = {
        1: "No rollout had a finite cost, so the control is NaN. Look for NaN in the state, the "
        "dynamics and the settings, and give obstacles a large finite cost.",
    }
    controls: Array
    cost: Array
    ess: Array
    num_ignored: Array


class Controller(Struct):
    """What MPPI and CEM share. They differ in how they weigh the rollouts.

    Attributes:
        dynamics: `dynamics(x, u, t)` gives the next state, a pytree. `t` counts from 0 within the
            horizon.
        cost: `cost(x, u, t)`, of applying `u` in `x`.
        terminal_cost: `terminal_cost(x)`, of the state after the last control.
        lower, upper: bounds on each control.
        noise: the sd of the perturbations. By default it is a quarter of the bounds' width, or 1.
        num_iterations: how many times a step perturbs and improves the plan.
        num_warmup: further iterations on the first step, which has no plan to start from.
    """

    dynamics: Callable[[PyTree, Array, Array], PyTree]
    cost: Callable[[PyTree, Array, Array], Array]
    _: dataclasses.KW_ONLY
    terminal_cost: Callable[[PyTree], Array] | None = None
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    noise: ArrayLike | None = None
    num_rollouts: int = static(default=1024)
    num_iterations: int = static(default=1)
    num_warmup: int = static(default=8)

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in ("dynamics", "cost", "terminal_cost"):
            if fields[name] is not None or name != "terminal_cost":
                fields[name] = as_pytree_function(name, fields[name])
        fields.update(vars(Box.checked(self.lower, self.upper, self.noise)))
        fields["num_rollouts"] = as_count("num_rollouts", self.num_rollouts, minimum=4)
        fields["num_iterations"] = as_count("num_iterations", self.num_iterations)
        fields["num_warmup"] = as_count("num_warmup", self.num_warmup, minimum=0)

    def init(self, controls: ArrayLike) -> Plan:
        """Start from a plan of horizon × the control's shape, such as `jnp.zeros((50, 2))`."""
        values = as_real("controls", controls)
        if not values.ndim or not values.size:
            raise ValueError(
                "controls must be a first plan, with one row for each step of the horizon, such "
                f"as jnp.zeros((50, 2)); got shape {values.shape}."
            )
        require(is_finite(values), "controls must be finite.")
        self._box.require_fits(values.shape)
        size = 3 * values.size * values.dtype.itemsize * self.num_rollouts
        require_room("The rollouts", size, "Use fewer, or a shorter horizon.")
        unknown = np.array(np.nan, values.dtype)
        first = (np.True_, np.int8(0), values, unknown, unknown, np.int32(0))
        return Plan(*map(jnp.asarray, first))

    def step(self, key: Array, x: PyTree, state: Plan) -> tuple[Plan, Array]:
        """Improve the plan from the state `x`; return the rest of it, and the control for now.

        It never raises on values: if the plan is not `ok`, the control is NaN.
        """
        if not isinstance(state, Plan):
            raise TypeError(
                "state must come from init or step; the order is step(key, x, state). Got "
                f"{type(state).__name__}."
            )
        x = as_data("x", x)
        u = one_step(state.controls)
        system = trace_system(self.dynamics, self.cost, self.terminal_cost, x, u)
        # The functions travel as their traces, so that a new lambda compiles nothing.
        settings = jax.tree.map(lambda leaf: leaf, self)
        vars(settings).update(dynamics=None, cost=None, terminal_cost=None)
        return _step(as_key(key), settings, system, x, state)

    @property
    def _box(self) -> Box:
        return Box(self.lower, self.upper, self.noise)  # type: ignore[arg-type]

    def _weigh(self, costs: Float[Array, " n"]) -> Float[Array, " n"]:
        raise NotImplementedError

    def _next_sd(self, sd: Array, offsets: Array, weights: Float[Array, " n"]) -> Array:
        return sd


class MPPI(Controller):
    """Model-predictive path integral control (Williams and others, 2017).

    Rollouts are weighed by exp(-cost / temperature). No cost of control is added to yours.

    Attributes:
        temperature: by default, the one that leaves an ESS of a tenth of the rollouts.
    """

    _: dataclasses.KW_ONLY
    temperature: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is not None:
            vars(self)["temperature"] = as_setting("temperature", self.temperature, positive=True)

    def _weigh(self, costs: Float[Array, " n"]) -> Float[Array, " n"]:
        return mppi_weights(costs, self.temperature)


class CEM(Controller):
    """The cross-entropy method (de Boer and others, 2005): refit a normal to the best rollouts.

    Attributes:
        num_elites: how many are the best; by default a tenth.
    """

    _: dataclasses.KW_ONLY
    num_iterations: int = static(default=4)
    num_elites: int | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_elites is not None:
            most = self.num_rollouts - 1
            vars(self)["num_elites"] = as_count("num_elites", self.num_elites, maximum=most)

    def _weigh(self, costs: Float[Array, " n"]) -> Float[Array, " n"]:
        return elite_weights(costs, self.num_elites or math.ceil(ELITE_SHARE * self.num_rollouts))

    def _next_sd(self, sd: Array, offsets: Array, weights: Float[Array, " n"]) -> Array:
        # Measured from the old mean, the spread stays wide while the mean is still moving.
        return jnp.sqrt(matmul(offsets**2, weights))


@tuned_jit()
def _step(
    key: Array, controller: Controller, system: System, x: PyTree, state: Plan
) -> tuple[Plan, Array]:
    controls = state.controls
    lower, upper, first_sd = controller._box.spread_over(controls)
    shape, dtype = (*controls.shape, controller.num_rollouts), controls.dtype

    def improve(turn: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        plan, sd, *_ = carry
        noise = _mirrored_noise(random.fold_in(key, turn), shape, dtype)
        tried = plan[..., None] + sd[..., None] * noise
        tried = stored(jnp.clip(tried, lower[..., None], upper[..., None]))
        costs = ranked_last(system.total_costs(x, tried))
        weights = controller._weigh(costs)
        is_valid = weights.sum() > 0
        return (
            jnp.where(is_valid, jnp.clip(matmul(tried, weights), lower, upper), plan),
            jnp.where(is_valid, controller._next_sd(sd, tried - plan[..., None], weights), sd),
            tried[..., costs.argmin()],
            costs,
            weights,
        )

    start = jnp.clip(controls, lower, upper)
    blank = jnp.zeros(shape[-1], dtype)
    warmup = controller.num_warmup and jnp.where(jnp.isnan(state.cost), controller.num_warmup, 0)
    plan, _, best, costs, weights = lax.fori_loop(
        0, warmup + controller.num_iterations, improve, (start, first_sd, start, blank, blank)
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
    )
    return state, jnp.where(ok, plan[0], jnp.nan)


def _mirrored_noise(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Pairs of opposite perturbations, which cancel where the cost cannot tell them apart.

    The first is zero, so the plan itself is tried.
    """
    half = (*shape[:-1], (shape[-1] + 1) // 2)
    noise = random.bits_to_normal(fused_bits(key, half, dtype))
    noise = stored(jnp.where(lax.iota(np.int32, half[-1]) == 0, 0, noise))
    return jnp.concatenate([noise, -noise], -1)[..., : shape[-1]]


def _unless_worse(
    system: System, x: PyTree, mean: Array, best: Array, costs: Array, weights: Array
) -> tuple[Array, Any]:
    """The mean of ways round both sides of an obstacle runs into it; then take the best rollout.

    With a convex cost, the mean plan never costs more than the rollouts' mean cost.
    """
    cost = ranked_last(system.total_costs(x, mean[..., None])[0])
    is_worse = cost > (weights * jnp.where(weights > 0, costs, 0)).sum()
    return jnp.where(is_worse, best, mean), jnp.where(is_worse, costs.min(), cost)
