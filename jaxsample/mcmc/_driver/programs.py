"""The compiled parts of a run. Bounds, lengths and thinning are traced, so they compile nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxsample import random
from jaxsample._core.arguments import is_concrete
from jaxsample._core.distributions import example_key
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.report.problems import Problem, invalid, unless
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction, traced_functions
from jaxsample._core.trees import any_of
from jaxsample._core.xla.batch_last import suits_plain_loops
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._driver.draw_buffer import DrawBuffer, DrawTransform, Sizes
from jaxsample.mcmc._driver.split import devices_of
from jaxsample.mcmc._driver.starts import NUM_TRIES, scatter
from jaxsample.mcmc._driver.steps import Steps
from jaxsample.mcmc._kernel import Kernel, LogDensity
from jaxsample.targets._indices import stray_indices

# Shares of warm-up at which the chains' progress is reviewed, and stragglers are restarted.
_REVIEW_SHARES = (0.15, 0.22, 0.29, 0.36, 0.43, 0.5)


class Functions(NamedTuple):
    """A job's functions, with their data on its devices."""

    kernel: Kernel
    target: LogDensity
    to_values: TracedFunction
    judged: TracedFunction | None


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


@tuned_jit(static_argnames="num_chains")
def start(
    key: Array,
    kernel: Kernel,
    target: LogDensity,
    to_values: TracedFunction,
    centre: PyTree,
    starts: PyTree,
    num_chains: int,
) -> tuple[Chains, tuple[Array, Array], tuple[Problem, ...]]:
    """The first state, the keys for warm-up and for the draws, and what is wrong so far."""
    start_key, warmup_key, draw_key = random.split(key, 3)
    if starts is None:
        state = scatter(start_key, kernel, target, centre, num_chains)
        message = (
            f"No start with a finite log density was found in {NUM_TRIES} tries around init. "
            "Give an init inside the support, declare bounds with constraints=, and look for NaN "
            "in the data."
        )
    else:
        state = kernel.init(target, starts)
        message = "The log density is -inf or NaN at {count} of the starts. Move them inside it."
    lacking = jnp.sum(state.log_density == -jnp.inf)
    zeros = jnp.zeros_like(state.log_density)
    tuning = kernel.init_tuning(state)
    totals = (zeros, zeros.astype(np.int32), _zero_tallies(kernel, target, state, tuning))
    chains = Chains(state, tuning, state.position, state.log_density, *totals)
    first = jax.tree.map(lambda leaf: leaf[..., 0], state.position)
    strays = stray_indices(traced_functions(target)[0], first)
    # A model's deterministic sites may have indices of their own.
    if len(jax.tree.leaves(to_values.output)) > len(jax.tree.leaves(first)):
        strays += unless(
            any_of([np.False_, *(x.occurred for x in strays)]), stray_indices(to_values, first)
        )
    checks = (*strays, invalid(lacking > 0, message, count=lacking), *kernel.check(state))
    return *_placed(kernel, chains), *devices_of(kernel).replicate(((warmup_key, draw_key), checks))


def _zero_tallies(kernel: Kernel, target: LogDensity, state: Any, tuning: Any) -> PyTree:
    def one_tally(key: Array) -> PyTree:
        return kernel.tally(*kernel.move(kernel.noise(key, state), target, state, tuning))

    if type(kernel).tally is Kernel.tally:
        return None
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(one_tally, example_key()))


def _suits_plain_loops(
    key: Array, kernel: Kernel, target: LogDensity, chains: Chains, *_: Any
) -> bool:
    return suits_plain_loops((kernel, target), chains.acceptance.size // devices_of(kernel).count)


def _placed(kernel: Kernel, chains: Chains, *others: PyTree) -> Any:
    """On the same devices after every program, so that the next does not compile again."""
    return devices_of(kernel).split_where(chains.acceptance.size, (chains, *others))


@tuned_jit(plain_loops=_suits_plain_loops)
def warm_up(
    key: Array,
    kernel: Kernel,
    target: LogDensity,
    chains: Chains,
    start: Array,
    stop: Array,
    num_warmup: Array,
) -> Chains:
    """Warm-up steps `start` to `stop`."""

    def take_step(step: Array, noise: PyTree, chains: Chains) -> Chains:
        state, info = kernel.move(noise, target, chains.state, chains.tuning)
        progress = ((step + 1) / num_warmup).astype(np.float32)
        tuning = kernel.adapt(chains.tuning, state, info, progress)

        def review() -> tuple[Any, PyTree, Array]:
            restarted = kernel.restart(state, chains.anchor_log_density)
            return restarted, restarted.position, restarted.log_density

        state, anchor, log_density = lax.cond(
            jnp.any(step + 1 == (np.array(_REVIEW_SHARES) * num_warmup).astype(np.int32)),
            review,
            lambda: (state, chains.anchor, chains.anchor_log_density),
        )
        return chains.replace(
            state=state, tuning=tuning, anchor=anchor, anchor_log_density=log_density
        )

    return _placed(kernel, Steps(key, kernel, chains.state, start, stop).run(take_step, chains))[0]


@tuned_jit(static_argnames="num_draws")
def empty_segment(kernel: Kernel, target: LogDensity, chains: Chains, num_draws: int) -> PyTree:
    """Room for `num_draws` positions and their statistics, with the draw axis first."""
    shapes = chains.state.position, _shapes_of_stats(kernel, target, chains)
    store = jax.tree.map(lambda leaf: jnp.zeros((num_draws, *leaf.shape), leaf.dtype), shapes)
    return _placed(kernel, chains, store)[1]


@tuned_jit()
def empty_buffer(
    kernel: Kernel, target: LogDensity, transform: DrawTransform, chains: Chains, sizes: Sizes
) -> DrawBuffer:
    stats = _shapes_of_stats(kernel, target, chains)
    return _placed(
        kernel, chains, DrawBuffer.empty(*transform(chains.state.position), stats, sizes)
    )[1]


@tuned_jit(plain_loops=_suits_plain_loops, donate_argnames="store")
def draw(
    key: Array,
    kernel: Kernel,
    target: LogDensity,
    chains: Chains,
    store: PyTree,
    transform: DrawTransform | None,
    start: Array,
    stop: Array,
    offset: Array,
    thin: Array,
) -> tuple[Chains, PyTree]:
    """Steps `start` to `stop` after warm-up, into a store that begins at step `offset`.

    With a `transform`, the store is a `DrawBuffer`.
    """

    def move(noise: PyTree, carry: tuple[Any, ...]) -> tuple[tuple[Any, ...], PyTree]:
        state, acceptance, divergences, tallies = carry
        state, info = kernel.move(noise, target, state, chains.tuning)
        if info.diverged is not None:
            divergences += info.diverged
        acceptance += info.acceptance.astype(acceptance.dtype)
        tallies = jax.tree.map(jnp.add, tallies, kernel.tally(state, info))
        return (state, acceptance, divergences, tallies), (state.position, _stats(state, info))

    steps = Steps(key, kernel, chains.state, start, stop)
    carry = (chains.state, chains.acceptance, chains.divergences, chains.tallies)
    if transform is None:
        carry, store = steps.keep_rows(move, carry, store, offset, thin)
    else:

        def write(buffer: DrawBuffer, slot: Array, record: PyTree) -> DrawBuffer:
            return buffer.record(slot, *transform(record[0]), record[1])

        carry, store = steps.keep(move, carry, write, store, offset, thin)
    state, acceptance, divergences, tallies = carry
    totals = {"acceptance": acceptance, "divergences": divergences, "tallies": tallies}
    return _placed(kernel, chains.replace(state=state, **totals), store)


@tuned_jit()
def constrain_draws(
    to_values: TracedFunction,
    store: PyTree,
    chains: Chains,
    devices: Devices,
) -> tuple[PyTree, dict[str, Array], PyTree, Problem]:
    """Stored records as users see them: draws and statistics, chain x draw x ..., and anchors."""
    positions, stats = store
    per_chain = jax.vmap(to_values, in_axes=-1)
    if to_values.captured:
        # It reads data, so its intermediates may be too large to hold for all draws at once.
        draws = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), lax.map(per_chain, positions))
    else:
        draws = jax.vmap(per_chain, out_axes=1)(positions)
    stats, anchor = jax.tree.map(jnp.transpose, stats), per_chain(chains.anchor)
    draws, stats, anchor = devices.split((draws, stats, anchor), 0)
    return draws, stats, anchor, pole(chains)


def pole(chains: Chains) -> Problem:
    return invalid(
        jnp.any(chains.state.log_density == jnp.inf),
        "The log density is +inf somewhere, and chains are stuck there. Look for an overflow or "
        "a division by zero, and declare bounds with constraints=.",
    )


def _stats(state: Any, info: Any) -> dict[str, Array]:
    stats = {"log_density": state.log_density, "acceptance": info.acceptance}
    return stats if info.diverged is None else stats | {"diverged": info.diverged}


def _shapes_of_stats(kernel: Kernel, target: LogDensity, chains: Chains) -> dict[str, Any]:
    def of_one_step(key: Array) -> dict[str, Array]:
        noise = kernel.noise(key, chains.state)
        return _stats(*kernel.move(noise, target, chains.state, chains.tuning))

    return jax.eval_shape(of_one_step, example_key())
