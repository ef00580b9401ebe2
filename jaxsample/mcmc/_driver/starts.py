"""Where chains start, and what is wrong there."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.report.problems import Problem, invalid, unless
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction, traced_functions
from jaxsample._core.trees import any_of, dimension_of, tree_where
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._checks.superchains import count_starts
from jaxsample.mcmc._driver.programs import Chains, placed
from jaxsample.mcmc._driver.transition import Transition
from jaxsample.mcmc._flat import Layout, flatten
from jaxsample.mcmc._kernel import Kernel
from jaxsample.mcmc._tuning.stragglers import copy_chain
from jaxsample.targets._shared import stray_indices

# Each try's radius: first the usual one, then ever smaller and larger ones, then `init` itself.
_RADII = np.array(
    [2.0] * 8 + [r for k in range(1, 25) for r in (2 * 0.5**k, 2.0, 2 * 1.3**k)] + [0.0]
)
_NUM_TRIES = len(_RADII)

# The first chains, the keys for warm-up and for the draws, and what is wrong so far.
Beginning = tuple[Chains, tuple[Array, Array], tuple[Problem, ...]]


class Origin(Struct):
    """Chains start at `starts`, or with None there, around `centre`.

    Attributes:
        to_values: None if the model's indices have been checked already.
    """

    centre: PyTree
    starts: PyTree
    to_values: TracedFunction | None
    num_chains: int = static()


@tuned_jit()
def begin(key: Array, transition: Transition, origin: Origin) -> Beginning:
    state, keys, strays = first_state(key, transition, origin)
    checks = (*strays, *checks_of(transition, state, is_scattered=origin.starts is None))
    (chains,) = placed(transition, first_chains(transition, state))
    return chains, *transition.devices.replicate((keys, checks))


@tuned_jit(static_argnames="is_blank")
def first_state(
    key: Array, transition: Transition, origin: Origin, is_blank: bool = False
) -> tuple[Any, tuple[Array, Array], tuple[Problem, ...]]:
    """With the keys, and any stray indices. One that `is_blank` has -inf for every log density."""
    (log_density,), to_values = traced_functions(transition.target), origin.to_values
    start_key, warmup_key, draw_key = random.split(key, 3)
    if is_blank:
        dtype = log_density.output.dtype
        transition = transition.replace(target=lambda _: jnp.full((), -np.inf, dtype))
    if origin.starts is None:
        state = _scatter(start_key, transition, origin, redraws=not is_blank)
    else:
        state = transition.init(origin.starts)
    if to_values is None:
        return state, (warmup_key, draw_key), ()
    first = jax.tree.map(lambda leaf: leaf[..., 0], state.position)
    strays = stray_indices(log_density, first)
    # A model's deterministic sites may have indices of their own.
    if len(jax.tree.leaves(to_values.output)) > len(jax.tree.leaves(first)):
        strays += unless(
            any_of([np.False_, *(x.occurred for x in strays)]), stray_indices(to_values, first)
        )
    return state, (warmup_key, draw_key), strays


@np.errstate(all="ignore")
def first_chains(transition: Transition, state: Any) -> Chains:
    """It runs on NumPy too, as `checks_of` does."""
    kernel = transition.kernel
    tuning, tallies = kernel.init_tuning(state), None
    if type(kernel).tally is not Kernel.tally:
        shapes = jax.eval_shape(kernel.tally, *transition.shapes_of_step(state, tuning))
        tallies = jax.tree.map(jnp.zeros_like, shapes)
    zeros = namespace_of(state.log_density).zeros_like(state.log_density)
    totals = zeros, zeros.astype(np.int32), tallies
    return Chains(state, tuning, state.position, state.log_density, *totals)


@np.errstate(all="ignore")
def checks_of(transition: Transition, state: Any, is_scattered: bool) -> tuple[Problem, ...]:
    lacking = (state.log_density == -np.inf).sum()
    message = (
        f"No start with a finite log density was found in {_NUM_TRIES} tries around init. Give an "
        "init inside the support, declare bounds with constraints=, and look for NaN in the data."
        if is_scattered
        else "The log density is -inf or NaN at {count} of the starts. Move them inside it."
    )
    return invalid(lacking > 0, message, count=lacking), *transition.check(state)


def _scatter(key: Array, transition: Transition, origin: Origin, redraws: bool) -> Any:
    """The state at starts around the centre. It `redraws` them where the density is zero or NaN."""
    centre, num_chains = origin.centre, origin.num_chains
    is_lone = transition.num_groups(dimension_of(centre), num_chains) == num_chains
    num_starts = count_starts(num_chains) if is_lone else num_chains
    leaves, structure = jax.tree.flatten(centre)
    real = [leaf[..., None] for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def state_at(attempt: Array) -> Any:
        moved = []
        if real:
            flat = flatten(real)
            shape = (len(flat), num_starts)
            offsets = 2 * random.uniform(random.fold_in(key, attempt), shape, flat.dtype) - 1
            radius = jnp.asarray(_RADII, flat.dtype)[attempt]
            if not is_lone:
                # Far from zero the offsets would round away, and an ensemble could never spread.
                radius *= jnp.maximum(1, 32 * np.finfo(flat.dtype).eps * abs(flat))
            if num_starts < num_chains:
                offsets = offsets[:, jnp.arange(num_chains) % num_starts]
            moved = Layout.of(real).unflatten(flat + radius * offsets)
        positions = [
            moved.pop(0)
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            else jnp.broadcast_to(leaf[..., None], (*leaf.shape, num_chains))
            for leaf in leaves
        ]
        return transition.init(jax.tree.unflatten(structure, positions))

    def redraw(search: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        attempt, lacking, state = search
        state = tree_where(lacking, state_at(attempt), state)
        return attempt + 1, state.log_density == -jnp.inf, state

    first = jnp.zeros((), np.int32)
    if not redraws:
        return state_at(first)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(state_at, first))
    _, lacking, state = lax.while_loop(
        lambda search: (search[0] < _NUM_TRIES) & search[1].any(),
        redraw,
        (first, jnp.ones(num_chains, bool), blank),
    )
    return copy_chain(state, jnp.argmin(lacking), lacking)
