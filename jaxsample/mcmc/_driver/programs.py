"""The compiled parts of a run. Bounds, lengths and thinning are traced, so they compile nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxsample._core.arguments import is_concrete
from jaxsample._core.numerics.namespace import cond, on_host
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.batch_last import suits_plain_loops
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._driver.draw_buffer import DrawBuffer, DrawTransform, Sizes
from jaxsample.mcmc._driver.steps import Steps
from jaxsample.mcmc._driver.transition import Transition

# Shares of warm-up at which the chains' progress is reviewed, and stragglers are restarted.
_REVIEW_SHARES = (0.15, 0.22, 0.29, 0.36, 0.43, 0.5)
_CARRIED = ("state", "tuning", "acceptance", "divergences", "tallies")


class Chains(Struct):
    """All that passes from step to step.

    Attributes:
        anchor: the positions at the last review, half-way through warm-up, which the draws
            should have forgotten.
        acceptance, divergences: each chain's totals over all steps since warm-up.
        tallies: the totals of the kernel's own `tally`.
    """

    state: Any
    tuning: Any
    anchor: PyTree
    anchor_log_density: Float[Array, " chain"]
    acceptance: Float[Array, " chain"]
    divergences: Int[Array, " chain"]
    tallies: PyTree


def as_counts(*counts: Any) -> Any:
    """Arguments that compile nothing anew. In a sweep, some are traced."""
    return (np if is_concrete(counts) else jnp).array(counts, np.int32)


def _suits_plain_loops(key: Array, transition: Transition, chains: Chains, *_: Any) -> bool:
    return suits_plain_loops(transition, chains.acceptance.size // transition.devices.count)


def placed(transition: Transition, chains: Chains, *others: PyTree) -> Any:
    """On the same devices after every program, so that the next does not compile again."""
    return transition.devices.split_where(chains.acceptance.size, (chains, *others))


@tuned_jit(plain_loops=_suits_plain_loops)
def warm_up(
    key: Array, transition: Transition, chains: Chains, start: Array, stop: Array, length: Array
) -> Chains:
    """Steps `start` to `stop` of a warm-up of that length."""

    def take_step(step: Array, noise: PyTree, chains: Chains) -> Chains:
        state, info = transition.move(noise, chains.state, chains.tuning)
        tuning = transition.adapt(chains.tuning, state, info, progress_after(step, length))
        return reviewed_if_due(transition, chains.replace(state=state, tuning=tuning), step, length)

    steps = Steps(key, transition, chains.state, start, stop)
    return placed(transition, steps.run(take_step, chains))[0]


def progress_after(step: Any, num_warmup: Any) -> Any:
    return (step + 1).astype(np.float32) / num_warmup.astype(np.float32)


def review_steps(num_warmup: Any) -> Any:
    # A new array each time, as JAX would hand the float32 copy of a kept one to a float64 run.
    return (np.array(_REVIEW_SHARES) * num_warmup).astype(np.int32) - 1


def reviewed_if_due(transition: Transition, chains: Chains, step: Any, num_warmup: Any) -> Chains:
    """After that warm-up step."""

    def review() -> tuple[Any, PyTree, Array]:
        restarted = transition.restart(chains.state, chains.anchor_log_density)
        return restarted, restarted.position, restarted.log_density

    state, anchor, log_density = cond(
        (step == review_steps(num_warmup)).any(),
        review,
        lambda: (chains.state, chains.anchor, chains.anchor_log_density),
    )
    return chains.replace(state=state, anchor=anchor, anchor_log_density=log_density)


@tuned_jit(static_argnames="num_draws")
def empty_segment(transition: Transition, chains: Chains, num_draws: int) -> PyTree:
    """Room for `num_draws` positions and their statistics, with the draw axis first."""
    shapes = chains.state.position, _shapes_of_stats(transition, chains)
    store = jax.tree.map(lambda leaf: jnp.zeros((num_draws, *leaf.shape), leaf.dtype), shapes)
    return placed(transition, chains, store)[1]


@tuned_jit()
def empty_buffer(
    transition: Transition, transform: DrawTransform, chains: Chains, sizes: Sizes
) -> DrawBuffer:
    stats = _shapes_of_stats(transition, chains)
    buffer = DrawBuffer.empty(*transform(chains.state.position), stats, sizes)
    return placed(transition, chains, buffer)[1]


@tuned_jit(plain_loops=_suits_plain_loops, donate_argnames="store")
def draw(
    key: Array,
    transition: Transition,
    chains: Chains,
    store: PyTree,
    transform: DrawTransform | None,
    start: Array,
    stop: Array,
    offset: Array,
    thin: Array,
    num_warmup: Array | None = None,
) -> tuple[Chains, PyTree]:
    """Steps `start` to `stop`, into a store that begins at step `offset`.

    With a `transform`, the store is a `DrawBuffer`.

    Args:
        num_warmup: only from `StagesWithHost`, which warms up with this program too. Unless it is
            0, `HMC.learn` follows each step, as in a warm-up of this length.
    """
    kernel: Any = transition.kernel

    def move(step: Array, noise: PyTree, carry: tuple[Any, ...]) -> tuple[Any, PyTree]:
        state, tuning, acceptance, divergences, tallies = carry
        state, info = transition.move(noise, state, tuning)
        if num_warmup is not None:
            seen = tuning, state, info, progress_after(step, num_warmup)
            tuning = lax.cond(num_warmup > 0, kernel.learn, lambda same, *_: same, *seen)
        if info.diverged is not None:
            divergences += info.diverged
        acceptance += info.acceptance.astype(acceptance.dtype)
        tallies = jax.tree.map(jnp.add, tallies, kernel.tally(state, info))
        record = state.position, _stats(state, info)
        return (state, tuning, acceptance, divergences, tallies), record

    def write(buffer: DrawBuffer, slot: Array, record: PyTree) -> DrawBuffer:
        assert transform is not None
        return buffer.record(slot, *transform(record[0]), record[1])

    steps = Steps(key, transition, chains.state, start, stop)
    carry = tuple(getattr(chains, name) for name in _CARRIED)
    if transform is None:
        carry, store = steps.keep_rows(move, carry, store, offset, thin)
    else:
        carry, store = steps.keep(move, carry, write, store, offset, thin)
    return placed(transition, chains.replace(**dict(zip(_CARRIED, carry, strict=True))), store)


def constrain_draws(
    to_values: TracedFunction, store: PyTree, chains: Chains, devices: Devices
) -> tuple[PyTree, dict[str, Array], PyTree, Problem]:
    """Stored records as users see them: draws and statistics, chain x draw x ..., and anchors.

    Called as it is, it turns them round on NumPy.
    """
    positions, stats = store
    outputs = (*_values(to_values, positions, chains.anchor), stats)
    if is_eager():
        outputs, chains = on_host((outputs, chains))
    draws, anchor, stats = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), outputs)
    draws, stats, anchor = devices.split((draws, stats, anchor), 0)
    return draws, stats, anchor, pole(chains)


compiled_constrain_draws = tuned_jit()(constrain_draws)


@tuned_jit()
def _values(to_values: TracedFunction, positions: PyTree, anchor: PyTree) -> tuple[PyTree, PyTree]:
    per_chain = jax.vmap(to_values, -1, -1)
    # If it reads data, its intermediates may be too large to hold for all draws at once.
    draws = lax.map(per_chain, positions) if to_values.captured else jax.vmap(per_chain)(positions)
    return draws, per_chain(anchor)


def pole(chains: Chains) -> Problem:
    return invalid(
        (chains.state.log_density == np.inf).any(),
        "The log density is +inf somewhere, and chains are stuck there. Look for an overflow or "
        "a division by zero, and declare bounds with constraints=.",
    )


def _stats(state: Any, info: Any) -> dict[str, Array]:
    stats = {"log_density": state.log_density, "acceptance": info.acceptance}
    return stats if info.diverged is None else stats | {"diverged": info.diverged}


def _shapes_of_stats(transition: Transition, chains: Chains) -> dict[str, Any]:
    return jax.eval_shape(_stats, *transition.shapes_of_step(chains.state, chains.tuning))
