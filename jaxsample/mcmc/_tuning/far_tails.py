"""Mass further out than any chain has been, and a change of variables that brings it near.

Chains cross a heavy tail in steps of their usual size, so they may never reach its end. They all
agree, and no statistic of their draws shows what is missing. The density itself does.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from jaxsample._core.distributions import nan_as_impossible
from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.platform import is_eager
from jaxsample._core.report.names import Label, Leaves, named_leaves
from jaxsample._core.report.problems import Problem, doubtful
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import any_of
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.targets import Target

# The range of the draws, in interquartile ranges, past which a tail is looked at. A normal's is 6.
_WIDEST_LIGHT = 20
# Shares of the mass beyond every draw: one that is worth a new run, and one that is reported.
_WORTH_CURING, _MOST_UNREACHED = 0.002, 0.005
_NUM_LINES = 5
# Past this power of the largest float, a position is taken to have run off.
_RUNAWAY_POWER = 0.9
# Logs of the distances along a line at which the density is summed.
_LOG_STEPS = np.linspace(-8, 16, 64, dtype=np.float32)


class FarTails(NamedTuple):
    """
    Attributes:
        share: of the mass, beyond the draws of the coordinate with the heaviest tail.
        ranges: as `Verdict.ranges`, for each coordinate of a position; 0 if it is not judged.
    """

    problems: tuple[Problem, ...] = ()
    share: Any = 0.0
    ranges: Any = None

    @property
    def are_worth_curing(self) -> bool:
        return is_eager() and self.share > _WORTH_CURING


def runaway(positions: PyTree) -> Problem:
    real = [leaf for leaf in jax.tree.leaves(positions) if leaf.dtype.kind == "f"]
    are_far = [~(abs(leaf) < np.finfo(leaf.dtype).max ** _RUNAWAY_POWER) for leaf in real]
    return doubtful(
        any_of([np.False_, *are_far]),
        "Chains have run off toward infinity, so the target is probably improper. Give every "
        "parameter, and every combination of them, a proper prior or data that bound it.",
    )


def far_tails(target: Target, positions: PyTree, ranges: Array, judged: Leaves) -> FarTails:
    """Of the judged variables that have no constraint, and so are coordinates of a position."""
    leaves = tuple((name, x.shape[:-1]) for name, x in named_leaves(positions).items())
    free = [
        leaf for leaf in judged if leaf[0] in target.names_of("real", "drawn in") and leaf in leaves
    ]
    if not free or any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(positions)):
        return FarTails()
    sizes = [math.prod(shape) for _, shape in judged]
    rows = dict(zip(judged, np.split(np.arange(sum(sizes)), np.cumsum(sizes)), strict=False))
    places = np.concatenate(
        [rows[leaf] if leaf in free else np.full(math.prod(leaf[1]), -1) for leaf in leaves]
    )
    xp = np if is_eager() else jnp
    ranges = xp.where(places[:, None] >= 0, xp.asarray(ranges)[places], 0)
    if target.names_of("drawn in"):
        return FarTails((runaway(ranges),))
    with np.errstate(all="ignore"):
        worst = xp.argmax(widths := _widths(ranges))
    if is_eager() and widths[worst] <= _WIDEST_LIGHT:
        return FarTails()
    share = _unreached_share(target.log_density, positions, ranges, worst)
    share = xp.asarray(share) * (widths[worst] > _WIDEST_LIGHT)
    problem = doubtful(
        share > _MOST_UNREACHED,
        "About {share:.1%} of the mass of {name} lies further out than any chain has been, so its "
        "tails are too light. Sample its arcsinh, or write it as a scale times a normal.",
        share=share,
        name=Label(worst, leaves),
    )
    return FarTails((problem,), share, ranges)


def with_tails_drawn_in(target: Target, ranges: Float[np.ndarray, "coordinate 5"]) -> Target:
    """Each heavy coordinate becomes median + scale sinh(u), whose tails in u are exponential."""
    with np.errstate(all="ignore"):
        is_heavy = _widths(ranges) > _WIDEST_LIGHT
    _, lower, median, upper, _ = ranges.T
    settings = jnp.asarray(np.stack([is_heavy, median, np.where(is_heavy, upper - lower, 1) / 2]))
    flat, unravel = ravel_pytree(target.centre)
    return target.through(Partial(_drawn_out, settings)).replace(
        centre=unravel(jnp.where(is_heavy, 0, flat)),
        treatments=tuple(
            (name, "drawn in" if kind == "real" else kind) for name, kind in target.treatments
        ),
    )


def _drawn_out(settings: Array, position: PyTree) -> tuple[PyTree, Array]:
    is_heavy, median, scale = settings
    flat, unravel = ravel_pytree(position)
    free = jnp.where(is_heavy, flat, 0)
    log_dets = jnp.log(scale / 2) + jnp.logaddexp(free, -free)
    stretched = jnp.where(is_heavy, median + scale * jnp.sinh(free), flat)
    return unravel(stretched.astype(flat.dtype)), jnp.where(is_heavy, log_dets, 0).sum()


def _widths(ranges: Any) -> Any:
    least, lower, _, upper, most = ranges.T
    xp = namespace_of(ranges)
    return xp.nan_to_num(xp.where(upper > lower, (most - least) / (upper - lower), 0))


@tuned_jit()
def _unreached_share(
    log_density: TracedFunction, positions: PyTree, ranges: Array, coordinate: Array
) -> Array:
    """The mass beyond that coordinate's draws, by quadrature along lines through a few chains.

    Some lines are along the coordinate. The others are rays from the median, for tails that
    several coordinates share. Either way the density on the line is an exact conditional.
    """
    few = jax.tree.map(lambda leaf: leaf[..., :_NUM_LINES], positions)
    points = jax.vmap(lambda x: ravel_pytree(x)[0], -1)(few)
    unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf[..., 0], few))[1]
    ranges = ranges.astype(points.dtype)
    least, lower, _, upper, most = ranges[coordinate]
    axis, is_judged = jnp.arange(len(ranges)) == coordinate, ranges[:, 3] > ranges[:, 1]
    log_steps = np.tile(_LOG_STEPS, 2)
    steps = np.exp(log_steps) * np.repeat(np.array([-1, 1], np.float32), len(_LOG_STEPS))

    def share_on(line: tuple[Array, Array]) -> Array:
        point, is_ray = line
        offset = jnp.where(is_judged, point - ranges[:, 2], 0)
        # On a ray the steps are of the log of the radius, and even once they pass 1.
        growth = jnp.arcsinh(steps)
        on_ray = point + jnp.expm1(growth)[:, None] * offset
        on_line = jnp.where(is_ray, on_ray, point + steps[:, None] * (upper - lower) * axis)
        volumes = jnp.where(is_ray, is_judged.sum() * growth - jnp.log1p(steps**2) / 2, 0)
        densities = nan_as_impossible(jax.vmap(lambda x: log_density(unravel(x)))(on_line))
        weights = jax.nn.softmax(densities + log_steps + volumes)
        reached = on_line[:, coordinate]
        return jnp.nan_to_num(jnp.sum(weights * ((reached < least) | (reached > most))))

    are_rays = np.repeat([False, True], len(points))
    shares = jax.lax.map(share_on, (jnp.tile(points, (2, 1)), are_rays)).reshape(2, -1)
    # The median, as the grid of a chain that is far out may miss the peak.
    return jnp.sort(shares)[:, (len(points) - 1) // 2].max()
