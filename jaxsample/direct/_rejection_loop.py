"""Proposing in blocks until enough draws are accepted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.struct import Struct, static
from jaxsample._core.trees import count_rows, read_row, write_row
from jaxsample._core.xla.running_sum import running_sum
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.direct._bound import Bound, find_bound, surely_at_least
from jaxsample.direct._proposals import Pair, log_ratio

MOST_ATTEMPTS = 3
# An envelope this little too low changes no probability by more, and is taken for rounding.
_SLACK = 1e-4


class RejectionTask(Struct):
    key: Array
    pair: Pair
    given_bound: Array | None
    most_blocks: Any
    num_samples: int = static()
    block_size: int = static()


class Tally(Struct):
    """The current attempt. `largest` is the largest log ratio in any."""

    bound: Bound
    attempts: Array
    num_blocks: Array
    num_accepted: Array
    largest: Array
    log_target: Array

    @property
    def is_exceeded(self) -> Array:
        return self.largest > self.bound.log_value + _SLACK

    def is_hopeless(self, task: RejectionTask) -> Array:
        """Whether even a generous guess at the rate falls short within the limit."""
        generous = self.num_accepted + 6 * jnp.sqrt(self.num_accepted.astype(np.float32)) + 20
        is_slow = generous * task.most_blocks < task.num_samples * self.num_blocks.astype(
            np.float32
        )
        return (is_slow | (self.num_blocks >= task.most_blocks)) & (
            self.num_accepted < task.num_samples
        )

    def needs_bound(self, task: RejectionTask) -> Array:
        may_restart = task.given_bound is None and self.attempts < MOST_ATTEMPTS
        return self.is_exceeded & may_restart & ~self.bound.is_endless


@tuned_jit()
def begin(task: RejectionTask) -> tuple[PyTree, Tally]:
    def empty(leaf: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((task.num_samples, *leaf.shape), leaf.dtype)

    zero, nothing = jnp.zeros((), np.int32), jnp.full((), -np.inf, task.pair.dtype)
    # With no bound yet, the first block exceeds it and so serves as the pilot.
    value = nothing if task.given_bound is None else task.given_bound.astype(nothing.dtype)
    bound = Bound(value, jnp.zeros((), bool))
    tally = Tally(bound, zero + (task.given_bound is not None), zero, zero, nothing, nothing)
    return jax.tree.map(empty, task.pair.proposal.sample.output), tally


@tuned_jit(donate_argnums=1)
def advance(
    task: RejectionTask, state: tuple[PyTree, Tally], start: int, stop: int
) -> tuple[PyTree, Tally]:
    """Propose blocks `start` to `stop`, or fewer if the outcome is settled."""
    key = random.split(task.key)[0]

    def propose(state: tuple[Array, PyTree, Tally]) -> tuple[Array, PyTree, Tally]:
        block, samples, tally = state
        draw_key, accept_key, climb_key = random.split(random.fold_in(key, block), 3)
        points = task.pair.draw(draw_key, task.block_size)
        log_target, log_proposal = task.pair.log_densities(points)
        chance = jnp.exp(log_ratio(log_target, log_proposal) - tally.bound.log_value)
        is_accepted = random.uniform(accept_key, task.block_size, chance.dtype) < chance
        samples, count = _append(samples, tally.num_accepted, points, is_accepted)
        tally = tally.replace(
            num_blocks=tally.num_blocks + 1,
            num_accepted=count,
            largest=jnp.maximum(tally.largest, surely_at_least(log_target, log_proposal).max()),
            log_target=lax.cond(
                tally.log_target > -np.inf, lambda: tally.log_target, log_target.max
            ),
        )
        if task.given_bound is None:
            tally = lax.cond(
                tally.needs_bound(task),
                lambda: _restart(climb_key, draw_key, task, tally),
                lambda: tally,
            )
        return block + 1, samples, tally

    def is_open(state: tuple[Array, PyTree, Tally]) -> Array:
        block, _, tally = state
        has_failed = tally.is_exceeded | tally.bound.is_endless | tally.is_hopeless(task)
        return (block < stop) & (tally.num_accepted < task.num_samples) & ~has_failed

    return lax.while_loop(is_open, propose, (jnp.int32(start), *state))[1:]


def _restart(key: Array, draw_key: Array, task: RejectionTask, tally: Tally) -> Tally:
    """Climb from the block that exceeded the bound, and drop all that was accepted under it."""
    bound = find_bound(key, task.pair, task.pair.draw(draw_key, task.block_size))
    zero = jnp.zeros_like(tally.num_blocks)
    return tally.replace(
        bound=bound, attempts=tally.attempts + 1, num_blocks=zero, num_accepted=zero
    )


def _append(
    samples: PyTree, count: Array, points: PyTree, is_accepted: Array
) -> tuple[PyTree, Array]:
    ends = count + running_sum(is_accepted.astype(np.int32))
    is_kept = is_accepted & (ends <= count_rows(samples))
    # Dropping a write is a branch, and a mispredicted one. So the others all go to the block's
    # first place, which is written again after them.
    places, first = jnp.where(is_kept, ends - 1, count), jnp.sum(ends == count)

    def write(stored: Array, new: Array) -> Array:
        stored = stored.at[places].set(new, mode="promise_in_bounds", wrap_negative_indices=False)
        return write_row(stored, count, read_row(new, first))

    return jax.tree.map(write, samples, points), ends[-1]
