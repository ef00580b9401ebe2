"""Operations written so that XLA fuses, and rounds, as we need it to."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsample._core.numerics.namespace import is_on_host
from jaxsample._core.platform import on_cpu
from jaxsample._core.xla.jitted import broadcasting

_FUSES_ACROSS_BARRIERS = jax.__version_info__ < (0, 12)


def fused_sum_length(length: int) -> int:
    """A divisor of `length` to sum at a time. On a CPU, XLA stores the terms of a sum past 32."""
    return math.gcd(length, 32) if on_cpu() and length > 32 else length


def materialize[R](values: R) -> R:
    """The same values, computed once, and not again for each element that reads them."""
    if is_on_host(values):
        return values
    values = jax.lax.optimization_barrier(values)
    return _through_a_loop(values) if on_cpu() and _FUSES_ACROSS_BARRIERS else values


def round_once[R](values: R) -> R:
    """`materialize` where the result would be wrong without it, as two copies may round apart."""
    return materialize(values)


@jax.custom_jvp
def _through_a_loop[R](values: R) -> R:
    """A zero-iteration while_loop blocks fusion on JAX < 0.12. Unlike a cond, it copies nothing."""

    def turn(carry: tuple[Array, R]) -> tuple[Array, R]:
        return ~carry[0], jax.tree.map(jnp.zeros_like, carry[1])

    return jax.lax.while_loop(lambda carry: carry[0], turn, (_unforeseen(False), values))[1]


@_through_a_loop.defjvp
def _tangents_through_a_branch[R](primals: tuple[R], tangents: tuple[R]) -> tuple[R, R]:
    """A loop has no transpose."""

    def through(tangent: Array) -> Array:
        if tangent.dtype == jax.dtypes.float0:
            return tangent
        return jax.lax.cond(_unforeseen(True), lambda: tangent, lambda: jnp.zeros_like(tangent))

    return _through_a_loop(*primals), jax.tree.map(through, *tangents)


def _unforeseen(flag: bool) -> Array:
    return jax.lax.optimization_barrier(jnp.array(flag))


def top_k(values: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k`. Unless both its outputs are used whole, a CPU sorts all the values instead."""
    if isinstance(values, np.ndarray):
        places = np.argpartition(-values, k - 1)[:k]
        places = places[np.argsort(-values[places])]
        return values[places], places
    # Reversed: over several devices, XLA aborts on a barrier that takes the pair as it is.
    places, largest = materialize(tuple(jax.lax.top_k(values, k))[::-1])
    return largest, places


def short_loop[R](num_turns: int, body: Callable[[Array, R], R], start: R) -> R:
    """A few turns of `body(turn, value)`, unrolled on an accelerator to save launches.

    On a CPU it stays a loop. XLA would otherwise fuse the turns into whatever reads their result,
    and no longer vectorise them.
    """
    return jax.lax.fori_loop(0, num_turns, body, start, unroll=not on_cpu())


def skip_unneeded_rows[R](is_needed: Array, function: Callable[..., R], *arguments: Any) -> R:
    """`function(*arguments)`, for a branch that runs when `is_needed`; it has no derivative.

    `vmap` runs both branches of a `cond` for every row. On a CPU this runs only for the rows that
    need it, and the others get zeros.
    """
    if not on_cpu():
        return function(*arguments)

    @jax.custom_batching.custom_vmap
    def call(is_needed: Array, *arguments: Any) -> R:
        return function(*arguments)

    @call.def_vmap
    @broadcasting
    def row_by_row(size: int, is_mapped: Any, *batches: Any) -> tuple[R, Any]:
        def one_row(index: Array) -> R:
            def own(tree: Any, mapped: Any) -> Any:
                return jax.tree.map(lambda leaf, has: leaf[index] if has else leaf, tree, mapped)

            def run() -> R:
                return call(*own(list(batches), list(is_mapped)))

            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run))
            return jax.lax.cond(own(batches[0], is_mapped[0]), run, lambda: zeros)

        rows = jax.lax.map(one_row, jnp.arange(size))
        return rows, jax.tree.map(lambda _: True, rows)

    return call(is_needed, *arguments)
