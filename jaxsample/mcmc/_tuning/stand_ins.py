"""Fitting the stand-ins that rescale a model's hierarchical sites, from where the chains stand."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.parallel.sharding import first_columns
from jaxsample._core.xla.batch_last import suits_plain_loops
from jaxsample._core.xla.fast_functions import with_fast_logaddexp
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._batched import map_chains
from jaxsample.mcmc._flat import Layout, flatten
from jaxsample.targets._shared import Frame, Rescaling, StandIn

_MOST_CHAINS, _NUM_PROBES = 64, 256
# In sds of a site given all else. So long a step also finds the curvature of a kink.
_PROBE_LENGTH = 0.5
# In the same units.
_SETTLED_SHIFT = 0.6


@tuned_jit(
    static_argnums=4,
    plain_loops=lambda _, rescaling, *__: suits_plain_loops(rescaling, _MOST_CHAINS),
)
def refit(
    key: Array, rescaling: Rescaling, positions: PyTree, devices: Devices, batch_size: int | None
) -> tuple[tuple[Array, dict[str, StandIn], PyTree], Array]:
    """A new key, new stand-ins, and the same chains' positions under those.

    Then whether the fit has settled, so that it hardly moved those positions.
    """
    key, probe_key = random.split(key)
    frames = devices.shard_map(
        lambda own, x: map_chains(own.frames, batch_size, x), rescaling, positions
    )
    few, few_frames = devices.replicate(jax.tree.map(_first_chains, (positions, frames)))
    old = jax.tree.map(lambda leaf: leaf[..., None], rescaling.stand_ins)
    sds = {name: _typical_sd(old[name], few_frames[name]) for name in old}
    slopes, curvatures = _probed(probe_key, rescaling, few, sds, batch_size)
    new = {n: _fitted(old[n], few_frames[n], slopes[n], curvatures[n]) for n in old}
    moved = positions | {name: new[name].position(frames[name]) for name in new}
    stand_ins = jax.tree.map(lambda leaf: leaf[..., 0], new)
    shifts = flatten({name: new[name].position(few_frames[name]) - few[name] for name in new})
    is_settled = _median((shifts**2).mean(0))[0] < _SETTLED_SHIFT**2
    key, stand_ins, is_settled = devices.replicate((key, stand_ins, is_settled))
    return (key, stand_ins, devices.split(moved)), is_settled


def _probed(
    key: Array, rescaling: Rescaling, positions: PyTree, sds: PyTree, batch_size: int | None
) -> tuple[PyTree, PyTree]:
    """At each chain, the slope and the curvature of the terms below each element.

    All elements are nudged at once with random signs, so that their effects on each other cancel
    on average (Hutchinson, 1990).
    """
    num_chains, layout = jax.tree.leaves(positions)[0].shape[-1], Layout.of(sds)
    lengths = _PROBE_LENGTH * flatten(sds)
    gradient = jax.grad(with_fast_logaddexp(rescaling).nudged_log_density)
    num_probes = -(-_NUM_PROBES // num_chains)

    def probe(turn: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        is_up = random.uniform(random.fold_in(key, turn), found[0].shape) < 0.5
        nudges = jnp.where(is_up, lengths, -lengths)
        given = layout.unflatten(nudges * (turn > 0))
        slopes = flatten(map_chains(gradient, batch_size, given, positions))
        # The first turn finds the slope itself, so that the gradient is compiled once.
        first = jnp.where(turn == 0, slopes, found[0])
        return first, found[1] + (first - slopes) / nudges / num_probes

    zeros = jnp.zeros((len(lengths), num_chains), lengths.dtype)
    slopes, curvatures = lax.fori_loop(0, num_probes + 1, probe, (zeros, zeros))
    return layout.unflatten(slopes), layout.unflatten(curvatures)


def _fitted(old: StandIn, frame: Frame, slopes: Array, curvatures: Array) -> StandIn:
    precision = jnp.maximum(_median(curvatures), 0)
    slope = _median(slopes + precision * frame.value)
    # The median is 1 for a Cauchy's own draws, and less for a lighter tail's.
    width = jnp.maximum(_median(abs(frame.standard)), 1) if old.has_heavy_tails else 1
    return old.replace(precision=precision, slope=slope, width=jnp.full_like(slope, width))


def _first_chains(leaf: Array) -> Array:
    rows = first_columns(leaf.reshape(-1, leaf.shape[-1]), _MOST_CHAINS)
    return rows.reshape(*leaf.shape[:-1], -1)


def _typical_sd(stand_in: StandIn, frame: Frame) -> Array:
    sds = frame.scale * lax.rsqrt(1 + stand_in.precision * frame.scale**2)
    return jnp.exp(jnp.log(sds).mean(-1, keepdims=True))


def _median(values: Array) -> Array:
    return jnp.nan_to_num(jnp.nanmedian(values, -1, keepdims=True), posinf=0, neginf=0)
