"""A controller in a closed loop, in one call."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_count, as_key, is_concrete
from jaxsample._core.memory import require_room
from jaxsample._core.moves import is_coarse, lost_moves, try_moves
from jaxsample._core.report.problems import Checked, Problem, announce, problem_in_series
from jaxsample._core.scan import scan_steps
from jaxsample._core.series import as_data
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction, require_like
from jaxsample._core.trees import any_of, cast_like, num_bytes, one_step
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.control._controllers import Controller
from jaxsample.control._improve import Plan, improve
from jaxsample.control._rollouts import System
from jaxsample.random._shared import trace_sampler


class Trajectory(Checked):
    """One row for each step.

    Attributes:
        states: like one state; where each control led.
        costs: of each control, in the state before it.
        plan: the last, from which the controller's `step` can go on.
    """

    states: PyTree
    controls: Array
    costs: Array
    ess: Array
    plan: Plan

    def _facts(self) -> str:
        total, ess = np.asarray(self.costs).sum(), np.median(self.ess)
        return f"{len(self.costs):,} steps cost {total:.6g}; median ESS {ess:,.0f}"


def simulate(
    key: Array,
    controller: Controller,
    x: PyTree,
    controls: ArrayLike,
    num_steps: int,
    *,
    plant: Callable[[Array, PyTree, Array], PyTree] | None = None,
    progress: bool | None = None,
) -> Trajectory:
    """Plan, apply the first control, and plan again, `num_steps` times from the state `x`.

    Args:
        controls: the first plan, as for the controller's `init`.
        plant: `plant(key, x, u)` gives the state that really follows. By default it is the
            controller's own dynamics.

    Raises:
        SamplingError: at some step no rollout had a finite cost. Under `jit` or `vmap`, the
            controls are NaN from there.
    """
    if not isinstance(controller, Controller):
        raise TypeError(f"controller must be an MPPI or a CEM; got {type(controller).__name__}.")
    x, plan = as_data("x", x), controller.init(controls)
    num_steps, u = as_count("num_steps", num_steps, maximum=2**30), one_step(plan.controls)
    require_room("The trajectory", num_steps * num_bytes((x, u, plan.ess)), "Take fewer steps.")
    real = None if plant is None else trace_sampler("plant", plant, x, u)
    if real is not None:
        require_like("plant", real.output, "state", x)
    loop = _ClosedLoop(as_key(key), *controller.traced(x, plan), real)
    (_, plan), (ok, states, *rows) = scan_steps("Steering", loop, (x, plan), num_steps, progress)
    problem, is_suspect = _judge(ok, x)
    is_lost: Array | np.bool_ = np.False_
    if not is_concrete(is_suspect) or is_suspect:
        # A controller that sees no effect may ask for nothing, so one sd is added.
        tried = rows[0] + controller.box.spread_over(plan.controls)[2][:1]
        trial_key = random.fold_in(loop.key, num_steps)
        _, is_lost = try_moves(Partial(_planned_move, loop.system), trial_key, x, tried)
    result = Trajectory((problem, lost_moves(is_lost)), states, *rows, plan)  # type: ignore[call-arg]
    announce(result)
    return result


class _ClosedLoop(Struct):
    key: Array
    controller: Controller
    system: System
    plant: TracedFunction | None

    def __call__(self, carry: tuple[PyTree, Plan], t: Array) -> tuple[tuple[PyTree, Plan], tuple]:
        x, plan = carry
        plan_key, plant_key = random.split(random.fold_in(self.key, t))
        plan, u = improve(plan_key, self.controller, self.system, x, plan)
        now = jnp.zeros((), np.int32)
        moved = (
            self.system.dynamics(x, u, now) if self.plant is None else self.plant(plant_key, x, u)
        )
        moved = cast_like(moved, x)
        return (moved, plan), (plan.ok, moved, u, self.system.cost(x, u, now), plan.ess)


def _planned_move(system: System, key: Array, x: PyTree, u: Array) -> PyTree:
    return system.dynamics(x, u, jnp.zeros((), np.int32))


@tuned_jit()
def _judge(ok: Array, x: PyTree) -> tuple[Problem, Array]:
    problem = problem_in_series(Plan, ~ok, 1, invalidates=True)
    return problem, any_of(jax.tree.map(is_coarse, x))
