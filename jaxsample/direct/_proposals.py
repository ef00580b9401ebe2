"""A target seen through a proposal: their log ratio, and whether the proposal covers it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxsample import random
from jaxsample._core.distributions import Distribution, as_pair, is_distribution, nan_as_impossible
from jaxsample._core.numerics.rounding import imprecise
from jaxsample._core.numerics.sensitivity import is_real, largest_size, roughness
from jaxsample._core.report.problems import Problem, doubtful
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.fingerprint import literals_of
from jaxsample._core.tracing.functions import TracedFunction, require_scalar, trace_function
from jaxsample.random._shared import as_fast_distribution, draw_batch

# A density this much lower than the highest seen is taken to have no mass worth a warning.
_NEGLIGIBLE = np.log(1e-3)
_MOST_NOISE, _ROUGHNESS_PROBES = 0.1, 32


class Pair(Struct):
    log_target: TracedFunction
    proposal: Distribution

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(np.float32, self.log_target.output, self.proposal.log_prob.output)

    def draw(self, key: Array, size: int) -> PyTree:
        return draw_batch(self.proposal.sample, key, size)

    def log_densities(self, points: PyTree) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """The target's and the proposal's. NaN counts as zero density."""

        def evaluate(function: TracedFunction) -> Array:
            return nan_as_impossible(jax.vmap(function)(points).astype(self.dtype))

        return evaluate(self.log_target), evaluate(self.proposal.log_prob)


def as_target_and_proposal(name: str, target: Any, proposal: Any) -> Pair:
    """`target`, the argument called `name`, is a log density or a distribution."""
    source = as_fast_distribution("proposal", proposal)
    function = as_pair(name, target)[1] if is_distribution(target) else target
    log_target = trace_function(name, function, source.sample.output)
    require_scalar(name, log_target)
    return Pair(log_target, source)


def log_ratio(log_target: Array, log_proposal: Array) -> Array:
    """A draw that rounding has put on the edge of the proposal's support is left out."""
    is_inside = (log_target > -np.inf) & (log_proposal > -np.inf)
    return jnp.where(is_inside, log_target - log_proposal, -np.inf)


def spread_of(points: PyTree) -> tuple[PyTree, PyTree]:
    """The mean of a batch, and the mean distance from it."""
    centre = jax.tree.map(lambda leaf: leaf.mean(0), points)
    return centre, jax.tree.map(lambda leaf, c: jnp.abs(leaf - c).mean(0), points, centre)


def nudge(key: Array, points: PyTree, scales: PyTree, sizes: Float[Array, " n"]) -> PyTree:
    """Move each point by its size times normal noise in `scales`; integers by whole steps."""
    one, unravel = ravel_pytree(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:]), points))
    noise = jax.vmap(unravel)(
        random.normal(key, (len(sizes), len(one))) * sizes[:, None].astype(one.dtype)
    )

    def move(leaf: Array, scale: Array, noise: Array) -> Array:
        step = scale * noise
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return (leaf + step).astype(leaf.dtype)
        return leaf if leaf.dtype == bool else leaf + jnp.round(step).astype(leaf.dtype)

    return jax.tree.map(move, points, scales, noise)


def rough_target(pair: Pair, draws: PyTree) -> Problem:
    """Large terms that cancel leave a log density small but noisy. It is measured at `draws`."""
    pair, draws = lax.stop_gradient((pair, jax.tree.map(lambda x: x[:_ROUGHNESS_PROBES], draws)))
    spread = jax.tree.map(lambda x: x.std(0) if is_real(x) else jnp.zeros(x.shape[1:]), draws)
    target = pair.log_target
    literals = jnp.array(np.clip(literals_of(target.program.jaxpr), -1e30, 1e30))
    size = largest_size((target.captured, literals))
    heights, noise = jax.vmap(lambda point: roughness(target, point, spread, size))(draws)
    noise = jax.nn.softmax(nan_as_impossible(heights)) @ noise
    return imprecise(
        noise > _MOST_NOISE,
        "Rounding moves the target's log density by about {noise:.1g} between nearby points.",
        "Write it without large terms that cancel",
        noise=noise,
    )


def support_problems(
    key: Array, pair: Pair, size: int, log_size: Callable[[PyTree], Array] | None = None
) -> tuple[Problem, ...]:
    """Probe around the proposal's draws for mass of the target that they can never reach.

    Args:
        log_size: for a batch of points, the log of a factor that weighs the target.
    """
    pair = lax.stop_gradient(pair)
    draw_key, size_key, nudge_key = random.split(key, 3)
    inner = pair.draw(draw_key, size)
    outer = nudge(nudge_key, inner, spread_of(inner)[1], 2 * random.uniform(size_key, size) ** 2)
    points = jax.tree.map(lambda *parts: jnp.concatenate(parts), inner, outer)
    heights, log_proposal = pair.log_densities(points)
    if log_size is not None:
        heights = jnp.nan_to_num(
            heights + lax.stop_gradient(log_size(points)), nan=-np.inf, neginf=-np.inf
        )
    is_covered = log_proposal > -np.inf
    highest = jnp.max(heights, where=is_covered, initial=-np.inf)
    is_missed = ~is_covered & (heights > highest + _NEGLIGIBLE)
    # On a surface such as a simplex, every nudge leaves the support and says nothing.
    has_volume = is_covered[size:].mean() > 0.25
    return (
        doubtful(
            has_volume & is_missed[size:].any(),
            "The target has mass outside the proposal's support, which is left out. Widen the "
            "proposal, or, if the target is meant to end there, make its log density -inf outside.",
        ),
        doubtful(
            is_covered[:size].mean() < 0.99,
            "The proposal's log_prob is -inf or NaN at many of its own draws. Check that the two "
            "describe the same distribution, and that draws are not rounded onto a bound.",
        ).replace(rounding="The proposal's log_prob is not finite at many of its own draws."),
    )
