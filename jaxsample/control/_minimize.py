"""The cross-entropy method as a plain optimiser."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxsample import random
from jaxsample._core.arguments import (
    as_count,
    as_key,
    as_real,
    as_setting,
    is_concrete,
    is_finite,
    require,
)
from jaxsample._core.memory import require_room
from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.report.names import named_leaves
from jaxsample._core.report.problems import Checked, announce, blank_if, doubtful, invalid
from jaxsample._core.report.tables import format_elements
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.fusion import materialize, top_k
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.control._bounds import Box
from jaxsample.control._rollouts import trace_cost
from jaxsample.control._weights import ELITE_SHARE, ranked_last

_MOST_DIMENSIONS = 1000
# Only overflow stops a search out here.
_FARTHEST = 1e30
# Costs must range over this many steps of rounding to locate their minimum.
_FEWEST_LEVELS = 1000


class Minimum(Checked):
    """The best point that was tried, `x`, and its `cost`. It may be only a local minimum."""

    x: PyTree
    cost: Array
    num_iterations: Array

    def _facts(self) -> str:
        table = format_elements({"value": (named_leaves(jax.device_get(self.x)), ".7g")})
        return f"cost {self.cost:.7g} after {self.num_iterations} iterations\n{table}"


def minimize(
    key: Array,
    cost: Callable[[PyTree], Array],
    init: PyTree,
    *,
    lower: PyTree = None,
    upper: PyTree = None,
    noise: PyTree = None,
    num_samples: int = 1024,
    num_elites: int | None = None,
    max_iterations: int = 1000,
    tolerance: ArrayLike = 1e-6,
) -> Minimum:
    """Minimise `cost(x)` without gradients, by refitting a normal to the best of its draws.

    The normal has a full covariance, so `x` may hold at most 1,000 numbers. A cost that is NaN or
    infinite ranks last.

    Args:
        init: where to start, a pytree of real numbers.
        lower, upper, noise: bounds and the first sd, each one number or a pytree like `init`. The
            sd is by default a quarter of the bounds' width, or 1.
        num_elites: how many draws are the best; by default a tenth.
        tolerance: stop when every sd is this share of the least of 1, its first value and the
            size of a start that is not 0; or when rounding leaves the elites' costs equal.

    Raises:
        SamplingError: no draw had a finite cost. Under `jit` or `vmap`, `x` is NaN instead.

    Warns:
        SamplingWarning: it did not settle, or the cost was flat.
    """
    init = _as_reals("init", init)
    start = _flattened("init", init, init)
    as_count("The number of elements in init", start.size, maximum=_MOST_DIMENSIONS)
    require(is_finite(start), "init must be finite.")
    given = {"lower": lower, "upper": upper, "noise": noise}
    box = Box.checked(
        *(None if tree is None else _flattened(name, tree, init) for name, tree in given.items())
    )
    num_samples = as_count("num_samples", num_samples, minimum=4)
    num_elites = max(2, int(ELITE_SHARE * num_samples)) if num_elites is None else num_elites
    require_room("The draws", 4 * num_samples * start.nbytes, "Lower num_samples.")
    result = _minimize(
        as_key(key),
        trace_cost("cost", cost, init),
        init,
        box,
        np.int32(as_count("max_iterations", max_iterations, maximum=2**31 - 1)),
        as_setting("tolerance", tolerance),
        num_samples,
        as_count("num_elites", num_elites, minimum=2, maximum=num_samples // 2),
    )
    announce(result)
    return result


class _Search(Struct):
    """The normal N(mean, factor factorᵀ), and the best that it has found."""

    mean: Float[Array, " d"]
    factor: Float[Array, "d d"]
    best: Float[Array, " d"]
    best_cost: Array
    iteration: Array
    has_settled: Array
    worst_cost: Array


@tuned_jit(static_argnums=(6, 7))
def _minimize(
    key: Array,
    cost: TracedFunction,
    init: PyTree,
    box: Box,
    max_iterations: ArrayLike,
    tolerance: Array,
    num_samples: int,
    num_elites: int,
) -> Minimum:
    start, unravel = ravel_pytree(init)
    lower, upper, sd = box.spread_over(start)
    eps = np.finfo(start.dtype).eps
    unit = jnp.minimum(jnp.minimum(sd, 1), jnp.where(start == 0, 1, abs(start)))

    def iterate(search: _Search) -> _Search:
        shape = (len(start), num_samples)
        noise = materialize(
            random.normal(random.fold_in(key, search.iteration), shape, start.dtype)
        )
        # The mean itself is tried, so the result is never worse than the start.
        noise = noise.at[:, 0].set(0)
        points = _reflected(search.mean[:, None] + matmul(search.factor, noise), lower, upper)
        costs = ranked_last(jax.vmap(lambda x: cost(unravel(x)), 1)(points).astype(start.dtype))
        gains, places = top_k(-costs, num_elites)
        shift, reshape = _refitted(noise[:, places], gains > -jnp.inf)
        factor = matmul(search.factor, reshape)
        spread = jnp.linalg.norm(factor, axis=1)
        is_flat = gains[0] - gains[-1] <= 2 * eps * abs(gains[0])
        is_narrow = (spread <= tolerance * unit + eps * abs(search.mean)).all()
        is_better = -gains[0] < search.best_cost
        return _Search(
            mean=search.mean + matmul(search.factor, shift),
            factor=factor,
            best=jnp.where(is_better, points[:, places[0]], search.best),
            best_cost=jnp.minimum(-gains[0], search.best_cost),
            iteration=search.iteration + 1,
            has_settled=(is_flat | is_narrow) & (gains[0] > -jnp.inf),
            worst_cost=jnp.maximum(search.worst_cost, costs.max()),
        )

    start, no = jnp.clip(start, lower, upper), jnp.array(False)
    unknown = jnp.array(jnp.inf, start.dtype)
    found = lax.while_loop(
        lambda search: ~search.has_settled & (search.iteration < max_iterations),
        iterate,
        _Search(start, jnp.diag(sd), start, unknown, jnp.int32(0), no, -unknown),
    )
    is_empty = found.best_cost == jnp.inf
    has_run_off = jnp.maximum(abs(found.best).max(), -found.best_cost) > _FARTHEST
    checks = (
        invalid(is_empty, "No draw had a finite cost. Start where it is finite, or raise noise."),
        doubtful(
            (~found.has_settled | has_run_off) & ~is_empty,
            "It had not settled after {count} iterations. Raise max_iterations or num_samples, or "
            "add bounds if the cost falls without end.",
            count=found.iteration,
        ),
        doubtful(
            found.worst_cost - found.best_cost <= _FEWEST_LEVELS * eps * abs(found.best_cost),
            "Every draw had about the same cost, so there was little to follow. Raise noise, or "
            "drop a large constant from the cost.",
        ),
    )
    x, least = blank_if(is_empty, (unravel(found.best), found.best_cost))
    return Minimum(checks, x, least, found.iteration)


def _refitted(
    elites: Float[Array, "d k"], counts: Array
) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """The elites' mean and a factor of their spread, in the old normal's whitened coordinates.

    The spread is about the old mean, and moves only as far from the identity as the elites can
    support. It also grows while the mean moves further than chance would take it, as in CMA-ES
    (Hansen, 2016); otherwise it would collapse on a long slope.
    """
    size, count = len(elites), counts.sum().astype(elites.dtype)
    weights = counts / jnp.maximum(count, 1)
    shift, moments = matmul(elites, weights), matmul(elites * weights, elites.T)
    rate, identity = 2 * count / (2 * count + size**2 + 20), jnp.eye(size, dtype=elites.dtype)
    over_chance = jnp.sqrt(count * (shift**2).mean())
    growth = jnp.exp(jnp.minimum(over_chance - 1.2, 1) * count / (count + size) / 4)
    return shift, growth * jnp.linalg.cholesky(identity + rate * (moments - identity))


def _reflected(points: Float[Array, "d n"], lower: Array, upper: Array) -> Float[Array, "d n"]:
    """Clipping would leave the cost flat outside the bounds, where the search would get lost."""
    lower, upper = lower[:, None], upper[:, None]
    period = 2 * (upper - lower)
    is_beyond = (period > 0) & (period < jnp.inf) & ((points < lower) | (points > upper))
    points = jnp.where(is_beyond, points - period * jnp.round((points - lower) / period), points)
    points = jnp.where(points < lower, 2 * lower - points, points)
    return jnp.clip(jnp.where(points > upper, 2 * upper - points, points), lower, upper)


def _as_reals(name: str, tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda leaf: as_real(name, leaf), tree, is_leaf=lambda node: isinstance(node, list)
    )


def _flattened(name: str, tree: PyTree, like: PyTree) -> Any:
    """One number, or a pytree like `like`, as one vector. Host values stay on the host."""
    try:
        spread = jax.tree.broadcast(_as_reals(name, tree), like)
        kind = np if is_concrete(spread) else jnp
        parts = jax.tree.map(lambda a, b: kind.broadcast_to(a, b.shape).ravel(), spread, like)
    except ValueError:
        raise ValueError(
            f"{name} must be one number or match init, {jax.tree.map(np.shape, like)}."
        ) from None
    return kind.concatenate([np.zeros(0, np.float32), *jax.tree.leaves(parts)])
