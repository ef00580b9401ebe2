"""A one-dimensional density cut into cells, finest where a straight line fits it worst.

All but the density itself runs on NumPy too.
"""

from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxsample._core.batches import batch_size, map_batches
from jaxsample._core.numerics.namespace import namespace_of, repeat, set_at
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.fusion import materialize, top_k
from jaxsample._core.xla.tuned_jit import tuned_jit

# Squares of points out to here are finite in float32.
REACH = 1e18
_ROUNDS = 16
_PIECES = 8


class Cells(Struct):
    """Masses and errors are in units of `exp(log_scale)`, each cell's largest density.

    Attributes:
        tilt: the share of a cell's mass in its first part v is `v + tilt v (1 - v)`.
        mass_error: the difference between two rules for the mass.
        shape_error: how far that share, times the mass, is off at the quarters.
        hidden: the log of how much higher the density could peak between its samples.
    """

    left: Array
    right: Array
    log_scale: Array
    mass: Array
    tilt: Array
    mass_error: Array
    shape_error: Array
    hidden: Array
    has_edge: Array
    is_infinite: Array

    @classmethod
    def between(cls, log_density: TracedFunction, left: Array, right: Array) -> Self:
        xp = namespace_of(left)
        points = materialize(_divide(left, right, 4))
        logs = xp.asarray(_evaluate(log_density, points))
        # A pole counts as zero at its one point; refining then closes in on it.
        is_infinite = (logs[1:4] == np.inf).all(0) & (points[1] < points[3])
        logs = xp.where(logs < np.inf, logs, -np.inf)
        log_scale = xp.where(left < right, logs.max(0), -np.inf)
        p0, p1, p2, p3, p4 = xp.where(log_scale > -np.inf, xp.exp(logs - log_scale), 0) * (
            right - left
        )

        first, second = (p0 + 4 * p1 + p2) / 12, (p2 + 4 * p3 + p4) / 12
        mass = first + second
        tilt = xp.clip(xp.where(mass > 0, 2 * (first - second) / mass, 0), -1, 1)
        shape_error = xp.maximum(
            abs((5 * p0 + 8 * p1 - p2) / 48 - mass * (4 + 3 * tilt) / 16),
            abs((5 * p4 + 8 * p3 - p2) / 48 - mass * (4 - 3 * tilt) / 16),
        )
        bends = 2 * logs[1:4] - logs[:3] - logs[2:]
        hidden = xp.where(xp.isfinite(bends) & (bends > 1), bends, 0).max(0)
        mass_error = mass - (p0 + 4 * p2 + p4) / 6
        has_edge = (logs == -np.inf).any(0)
        return cls(
            left,
            right,
            log_scale,
            mass,
            tilt,
            mass_error,
            shape_error,
            hidden,
            has_edge,
            is_infinite,
        )

    @property
    def log_hidden_mass(self) -> Array:
        """What an unresolved peak could hold."""
        xp = namespace_of(self.left)
        is_open = (self.hidden > 0) & self._can_split
        return xp.where(
            is_open, self.log_scale + self.hidden + xp.log(self.right - self.left), -np.inf
        )

    @property
    def urgency(self) -> Array:
        # All of a cell on the edge of the support is in doubt, so that no draw lands outside.
        xp = namespace_of(self.left)
        error = abs(self.mass_error) + self.shape_error + self.has_edge * self.mass
        urgency = xp.maximum(self.log_scale + xp.log(error), self.log_hidden_mass)
        return xp.where(self._can_split, urgency, -np.inf)

    @property
    def _can_split(self) -> Array:
        finfo = np.finfo(self.left.dtype)
        size = namespace_of(self.left).maximum(abs(self.left), abs(self.right))
        return self.right - self.left > finfo.eps * size + 1e3 * finfo.tiny


def cut_into_cells(
    log_density: TracedFunction, lower: Array, upper: Array, near: Float[Array, " n"], count: int
) -> Cells:
    """About `count` cells in order: half from a scan of the whole range, half from splitting."""
    xp = namespace_of(lower)
    edges = _scan(lower, upper, near, count // 2)
    scanned = Cells.between(log_density, edges[:-1], edges[1:])
    num_scanned, num_split = len(scanned.left), count // (2 * _ROUNDS * _PIECES)
    added = num_split * (_PIECES - 1)

    def split_worst(turn: Array, cells: Cells) -> Cells:
        _, worst = top_k(cells.urgency, num_split)
        edges = materialize(_divide(cells.left[worst], cells.right[worst], _PIECES))
        pieces = Cells.between(log_density, edges[:-1].ravel(), edges[1:].ravel())
        places = xp.concatenate([worst, num_scanned + turn * added + xp.arange(added)])
        return jax.tree.map(lambda old, new: set_at(old, places, new), cells, pieces)

    # Cells with no width stand in for those still to come.
    spare = jax.tree.map(lambda leaf: xp.zeros_like(leaf, shape=_ROUNDS * added), scanned)
    spare = spare.replace(log_scale=spare.log_scale - np.inf)
    cells = jax.tree.map(lambda *parts: xp.concatenate(parts), scanned, spare)
    cells = repeat(_ROUNDS, split_worst, cells)
    order = xp.argsort(cells.left, stable=True)
    return jax.tree.map(lambda leaf: leaf[order], cells)


def _scan(lower: Array, upper: Array, near: Array, count: int) -> Array:
    """Edges at even steps, and at every scale around zero, the ends and the points `near`."""
    xp = namespace_of(lower)
    start = xp.where(xp.isinf(lower), xp.minimum(-REACH, 2 * upper), lower)
    stop = xp.where(xp.isinf(upper), xp.maximum(REACH, 2 * lower), upper)

    def around(centres: Array, smallest: float, largest: float, size: int) -> Array:
        offsets = np.geomspace(smallest, largest, size // 2)
        return (centres[:, None] + np.concatenate([-offsets, offsets]).astype(start.dtype)).ravel()

    middle = xp.clip(xp.zeros_like(start), start, stop)
    centres = xp.concatenate([xp.stack([middle, start, stop]), near])
    even = start + (stop - start) * xp.linspace(0, 1, count // 2, dtype=start.dtype)
    is_bounded = xp.isfinite(lower) & xp.isfinite(upper)
    edges = [
        centres,
        xp.where(is_bounded, even, around(middle[None], 1e-1, 1e5, count // 2)),
        around(middle[None], 1e-34, REACH, count // 4),
        around(centres[1:], 1e-16, REACH, count // 16),
    ]
    return xp.sort(xp.clip(xp.concatenate(edges), start, stop))


def _divide(left: Array, right: Array, pieces: int) -> Float[Array, "edge n"]:
    xp = namespace_of(left)
    shares = (np.arange(pieces) / pieces).astype(left.dtype)[:, None]
    return xp.concatenate([xp.minimum(left + shares * (right - left), right), right[None]])


@tuned_jit()
def _evaluate(log_density: TracedFunction, points: Array) -> Array:
    logs = map_batches(jax.vmap(log_density), (points.ravel(),), batch_size(log_density))
    return logs.astype(points.dtype).reshape(points.shape)
