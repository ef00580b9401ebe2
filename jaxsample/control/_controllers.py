"""The controllers' settings, and how each weighs its rollouts."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxsample._core.arguments import as_count, as_key, as_real, as_setting, is_finite, require
from jaxsample._core.memory import require_room
from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.series import as_data
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import as_pytree_function
from jaxsample._core.trees import one_step
from jaxsample.control._bounds import Box
from jaxsample.control._improve import Plan, improve
from jaxsample.control._rollouts import System, trace_system
from jaxsample.control._weights import ELITE_SHARE, elite_weights, mppi_weights


class Controller(Struct):
    """What MPPI and CEM share. They differ in how they weigh the rollouts.

    Attributes:
        dynamics: `dynamics(x, u, t)` gives the next state, a pytree. `t` counts from 0 within the
            horizon.
        cost: `cost(x, u, t)`, of applying `u` in `x`.
        terminal_cost: `terminal_cost(x)`, of the state after the last control.
        lower, upper: bounds on each control.
        noise: the sd of the perturbations. By default it starts at a quarter of the bounds' width,
            or 1, and follows the scale that does best.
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
        """Start from a plan of horizon x the control's shape, such as `jnp.zeros((50, 2))`."""
        values = as_real("controls", controls)
        if not values.ndim or not values.size:
            raise ValueError(
                "controls must be a first plan, with one row for each step of the horizon, such "
                f"as jnp.zeros((50, 2)); got shape {values.shape}."
            )
        require(is_finite(values), "controls must be finite.")
        self.box.require_fits(values.shape)
        size = 3 * values.size * values.dtype.itemsize * self.num_rollouts
        require_room("The rollouts", size, "Use fewer, or a shorter horizon.")
        unknown = np.array(np.nan, values.dtype)
        first = (
            np.True_,
            np.int8(0),
            values,
            unknown,
            unknown,
            np.int32(0),
            np.zeros_like(unknown),
        )
        return Plan(*map(jnp.asarray, first))

    def step(self, key: Array, x: PyTree, state: Plan) -> tuple[Plan, Array]:
        """Improve the plan from the state `x`; return the rest of it, and the control for now.

        It never raises on values: if the plan is not `ok`, the control is NaN. Outside `jit`, it
        traces your functions each time, in case a global has changed; `jax.jit` saves that.
        """
        if not isinstance(state, Plan):
            raise TypeError(
                "state must come from init or step; the order is step(key, x, state). Got "
                f"{type(state).__name__}."
            )
        x = as_data("x", x)
        return improve(as_key(key), *self.traced(x, state), x, state)

    def traced(self, x: PyTree, state: Plan) -> tuple[Self, System]:
        """The settings without the functions, and those traced: a new lambda compiles nothing."""
        u = one_step(state.controls)
        system = trace_system(self.dynamics, self.cost, self.terminal_cost, x, u)
        settings = copy.copy(self)
        vars(settings).update(dynamics=None, cost=None, terminal_cost=None)
        return settings, system

    @property
    def box(self) -> Box:
        return Box(self.lower, self.upper, self.noise)  # type: ignore[arg-type]

    def weigh(self, costs: Float[Array, " n"]) -> Float[Array, " n"]:
        raise NotImplementedError

    def next_sd(self, sd: Array, offsets: Array, weights: Float[Array, " n"]) -> Array:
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

    def weigh(self, costs: Float[Array, " n"]) -> Float[Array, " n"]:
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

    def weigh(self, costs: Float[Array, " n"]) -> Float[Array, " n"]:
        return elite_weights(costs, self.num_elites or math.ceil(ELITE_SHARE * self.num_rollouts))

    def next_sd(self, sd: Array, offsets: Array, weights: Float[Array, " n"]) -> Array:
        # Measured from the old mean, the spread stays wide while the mean is still moving.
        return jnp.sqrt(matmul(offsets**2, weights))
