"""A test that draws follow the target, for kernels whose moves the user wrote.

If they do, a trial Metropolis move carries as much mass one way as the other: uphill as downhill,
and to the right as to the left. The trial is never taken. It moves one element by a share of
the difference between two other chains, so it needs no gradient and no scale. It stays among the
other chains' values, as the user's moves may keep to bounds that the target does not state.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxsample import random
from jaxsample._core.report.names import Label, named_leaves
from jaxsample._core.report.problems import Problem, doubtful
from jaxsample._core.struct import Struct, static
from jaxsample.mcmc._kernel import LogDensity, State, log_densities

# A normal passes this once in 10^7 times.
_LARGEST_Z = 5.3
_FEWEST_CHAINS = 3


class Flows(Struct):
    """For each leaf of a position, the net flows uphill and to the right."""

    net: Float[Array, "leaf 2 chain"]
    names: tuple[str, ...] = static()

    def imbalance(self, advice: str) -> Problem:
        """From totals over the steps, by a t test across the chains."""
        count = self.net.shape[-1]
        totals, squares = self.net.sum(-1), (self.net**2).sum(-1)
        explained = jnp.where(squares > 0, totals**2 / (count * squares), 0)
        # Student's t as a normal's z. With few chains it errs on the safe side.
        z = jnp.sqrt(-max(count - 2, 0) * jnp.log1p(-jnp.minimum(explained, 0.999))).max(1)
        return doubtful(
            z.max() > _LARGEST_Z,
            "The draws of {name} do not follow the target's density, by {z:.0f} standard errors. "
            f"{advice}",
            name=Label(z.argmax(), tuple((name, ()) for name in self.names)),
            z=z.max(),
        )


def trial_flows(key: Array, target: LogDensity, state: State, is_due: ArrayLike) -> Flows:
    """One trial for each chain if it `is_due`, and otherwise zeros."""
    names, count = tuple(named_leaves(state.position)), len(state.log_density)
    zeros = jnp.zeros((len(names), 2, count), np.float32)
    if count < _FEWEST_CHAINS:
        return Flows(zeros, names)
    # A traced target can be an argument of jit, which then traces the trial once for all uses.
    try_moves = _shared_net_flows if isinstance(target, Struct) else _net_flows
    return Flows(lax.cond(is_due, lambda: try_moves(key, target, state), lambda: zeros), names)


def _net_flows(key: Array, target: LogDensity, state: State) -> Array:
    leaves, structure = jax.tree.flatten(state.position)
    which, *uniforms = random.uniform(key, (3, len(state.log_density)), np.float32)
    chosen = (which * len(leaves)).astype(np.int32)
    pairs = (_trial(leaf, chosen == index, *uniforms) for index, leaf in enumerate(leaves))
    trials, directions = zip(*pairs, strict=True)
    direction = jnp.stack(directions)
    gain = log_densities(target, jax.tree.unflatten(structure, trials)) - state.log_density
    gain = jnp.where(jnp.isnan(gain), -jnp.inf, gain)
    # On a flat target, rounding alone might lean one way.
    rounding = 1e-3 + 16 * np.finfo(gain.dtype).eps * abs(state.log_density)
    uphill = jnp.where(abs(gain) > rounding, jnp.tanh(gain / 4), 0)
    # Barker's rule of acceptance.
    flows = jax.nn.sigmoid(gain) * jnp.stack([abs(direction) * uphill, direction], 1)
    return flows.astype(np.float32)


_shared_net_flows = jax.jit(_net_flows)


def _trial(leaf: Array, is_tried: Array, uniform: Array, size: Array) -> tuple[Array, Array]:
    """A symmetric proposal, and its direction: -1, 1, or 0 where nothing moved."""
    shape, axes = leaf.shape[:-1], tuple(range(leaf.ndim - 1))
    first, second = jnp.roll(leaf, 1, -1), jnp.roll(leaf, 2, -1)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        moved = leaf + (2 * size - 1).astype(leaf.dtype) * (first - second)
        moved = jnp.where(_is_amid_others(leaf, leaf) & _is_amid_others(moved, leaf), moved, leaf)
    else:
        # An integer that no chain has may not be allowed.
        moved = jnp.where(leaf == first, second, jnp.where(leaf == second, first, leaf))
    elements = np.arange(np.prod(shape, dtype=int)).reshape(*shape, 1)
    is_chosen = elements == (uniform * elements.size).astype(np.int32)
    trial = jnp.where(is_chosen & is_tried & ~_may_be_tied(first, second), moved, leaf)
    if shape:
        # The user's moves may keep the elements in an order that the target does not ask for.
        trial = jnp.where(_is_sorted(trial) == _is_sorted(leaf), trial, leaf)
    return trial, (trial > leaf).any(axes).astype(np.float32) - (trial < leaf).any(axes)


def _is_amid_others(values: Array, leaf: Array) -> Array:
    """Whether each chain's value is within the range of the other half of the chains."""
    is_even = np.arange(leaf.shape[-1]) % 2 == 0
    by_even, by_odd = (
        (values >= half.min(-1, keepdims=True)) & (values <= half.max(-1, keepdims=True))
        for half in (leaf[..., ::2], leaf[..., 1::2])
    )
    return jnp.where(is_even, by_odd, by_even)


def _may_be_tied(first: Array, second: Array) -> Array:
    """Whether two chains suggest that one element cannot move alone.

    That is so in a simplex, a permutation, a unit vector or a symmetric matrix.
    """
    first, second = first.astype(np.float32), second.astype(np.float32)
    axes, signs = tuple(range(first.ndim - 1)), [jnp.zeros(first.shape[-1], bool)]

    def agree(a: Array, b: Array, size: Array) -> Array:
        return (abs(a - b) <= 1e-5 * size).all(range(a.ndim - 1))

    for over in {axes, *((axis,) for axis in axes)}:
        if np.prod([first.shape[axis] for axis in over]) > 1:
            for a, b in ((first, second), (first**2, second**2)):
                signs.append(agree(a.sum(over), b.sum(over), abs(a).sum(over)))
    if first.ndim > 2 and first.shape[-2] == first.shape[-3] > 1:
        signs.append(agree(first, first.swapaxes(-2, -3), abs(first)))
    return functools.reduce(jnp.logical_or, signs)


def _is_sorted(leaf: Array) -> Array:
    """Along its last axis of elements, in either direction."""
    axes, lower, upper = range(leaf.ndim - 1), leaf[..., :-1, :], leaf[..., 1:, :]
    return (lower <= upper).all(axes) + 2 * (lower >= upper).all(axes)
