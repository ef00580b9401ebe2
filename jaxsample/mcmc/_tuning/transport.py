"""A change of variables that removes the funnels of scales which no site declares.

Given a few coordinates that act as log scales, the others are taken to be independent normals in
some basis. Each has a precision, and a slope at the centre, that is a constant plus a multiple of
each scale's power. Chains move in their standard scores. Any such map gives exact draws.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.numerics.rounding import imprecise
from jaxsample._core.report.problems import Problem
from jaxsample._core.struct import Struct, static
from jaxsample.mcmc._flat import Layout, flatten

# Points are rows here, so that one point needs no axis of its own.
Rows = Float[Array | np.ndarray, "*point dimension"]

# Past this power of the largest float, the gradient of a precision's inverse root could overflow.
_MOST_POWER = 0.45
# In standard scores, over all directions. It is low, as the fit has errors of its own.
_MOST_ROUNDING = 0.005
_NOTABLE_SHARE = 0.1


class Path(NamedTuple):
    """Coordinates from `start` on, of that shape, tied to their neighbours along `axes`."""

    start: int
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


class Basis(Struct):
    """Directions of unit precision: the columns of a matrix, or a vector of lengths.

    With lengths, the directions are the axes, but for `paths`, whose directions are cosines.
    """

    factor: Float[Array | np.ndarray, "dimension *dimension"]
    paths: tuple[Path, ...] = static(default=())

    def push(self, scores: Rows) -> Any:
        """From steps along the directions to steps of the coordinates."""
        if self.factor.ndim == 2:
            return scores @ self.factor.T
        return _with_cosines(self.factor * scores, self.paths, "idctn")

    def pull(self, gradients: Rows) -> Any:
        """Slopes along the directions."""
        if self.factor.ndim == 2:
            return gradients @ self.factor
        return self.factor * _with_cosines(gradients, self.paths, "dctn")

    def whiten(self, offsets: np.ndarray) -> np.ndarray:
        """The inverse of `push`."""
        if self.factor.ndim == 2:
            return np.linalg.solve(self.factor, offsets.T).T
        return _with_cosines(offsets, self.paths, "dctn") / self.factor


class Transport(Struct):
    """From standard scores to the target's own coordinates.

    Attributes:
        held: the coordinates that are only shifted. They have no shares or slopes.
        scales: those of them that are log scales.
        exponents: a scale's power is exp(exponent * (coordinate - centre)).
        shares: of each direction's precision at the centre, the part that follows each power.
        slopes: of the log density at the centre: first its constant part, then each power's.
    """

    centre: Float[Array | np.ndarray, " dimension"]
    basis: Basis
    exponents: Float[Array | np.ndarray, " scale"]
    shares: Float[Array | np.ndarray, "scale dimension"]
    slopes: Float[Array | np.ndarray, "scale+1 dimension"]
    scales: tuple[int, ...] = static()
    held: tuple[int, ...] = static()

    def __call__(self, position: PyTree) -> tuple[PyTree, Array]:
        """`original` for one position."""
        flat, unravel = ravel_pytree(position)
        original, log_det = self.original(flat)
        return unravel(original.astype(flat.dtype)), log_det

    def of_chains(self, positions: PyTree) -> tuple[PyTree, np.ndarray]:
        """`original` on the host, for positions that end in the chain axis."""
        flat = flatten(positions)
        original, log_det = self.original(flat.T.astype(float))
        return Layout.of(positions).unflatten(original.T), log_det.astype(flat.dtype)

    def original(self, scores: Rows) -> tuple[Any, Any]:
        """The target's own coordinates, and the log of the Jacobian, up to a constant."""
        xp, (precision, slope) = namespace_of(scores), self._given_scales(scores)
        log_sd = -xp.log(precision) / 2
        sd = xp.exp(log_sd)
        return self.centre + self.basis.push(sd * (scores + sd * slope)), log_sd.sum(-1)

    def scores(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `original`."""
        precision, slope = self._given_scales(offsets := points - self.centre)
        return (self.basis.whiten(offsets) - slope / precision) * precision**0.5

    def rounding(self, *positions: PyTree) -> Problem:
        """On the host: whether chains have come to where a neck is only a few floats wide.

        They could go no deeper, and nothing else would show it.
        """
        scores = np.hstack([flatten(each) for each in positions]).T.astype(float)
        rounded = self.original(scores)[0].astype(self.centre.dtype)
        errors = np.linalg.norm(self.scores(rounded.astype(float)) - scores, axis=1)
        return imprecise(
            errors.max() > _MOST_ROUNDING,
            "Where a scale is small, what it holds takes only a few floating-point values.",
            "Write the model non-centred, keep the scale further from zero",
        )

    def only(self, is_kept: np.ndarray) -> Self:
        """With the powers of the other scales fixed at 1."""
        fixed = self.slopes[0] + self.slopes[1:][~is_kept].sum(0)
        return self.replace(
            exponents=self.exponents[is_kept],
            shares=self.shares[is_kept],
            slopes=np.vstack([fixed, self.slopes[1:][is_kept]]),
            scales=tuple(np.compress(is_kept, self.scales).tolist()),
        )

    def rescaled_coordinates(self) -> np.ndarray:
        """A mask of those whose variance the scales set to a notable degree."""
        shares, squares = np.sum(self.shares, 0), np.square(self.basis.factor)
        if squares.ndim == 2:
            shares = squares @ shares / squares.sum(1)
        return shares >= min(_NOTABLE_SHARE, shares.max() / 2)

    def outline(self) -> dict[str, Any]:
        """What `blank` needs, as JSON can hold it."""
        return {
            "scales": self.scales,
            "held": self.held,
            "paths": self.basis.paths,
            "ndim": self.basis.factor.ndim,
        }

    @classmethod
    def blank(cls, outline: dict[str, Any], dimension: int, dtype: Any) -> Self:
        paths = (Path(start, tuple(shape), tuple(axes)) for start, shape, axes in outline["paths"])
        basis = Basis(np.zeros((dimension,) * outline["ndim"], dtype), tuple(paths))
        count = len(scales := tuple(outline["scales"]))
        shapes = dimension, count, (count, dimension), (count + 1, dimension)
        centre, exponents, shares, slopes = (np.zeros(shape, dtype) for shape in shapes)
        return cls(centre, basis, exponents, shares, slopes, scales, tuple(outline["held"]))

    def _given_scales(self, offsets: Rows) -> tuple[Any, Any]:
        xp, limit = namespace_of(offsets), _MOST_POWER * math.log(np.finfo(self.centre.dtype).max)
        precision, slope = xp.maximum(1 - self.shares.sum(0), 0), self.slopes[0]
        for i, scale in enumerate(self.scales):
            log_power = self.exponents[i] * offsets[..., scale : scale + 1]
            power = xp.exp(xp.clip(log_power, -limit, limit))
            precision = precision + power * self.shares[i]
            slope = slope + power * self.slopes[i + 1]
        return precision, slope


def _with_cosines(rows: Any, paths: tuple[Path, ...], transform: str) -> Any:
    """They are the eigenvectors of a random walk's precision, and nearly of any stationary one."""
    if not paths:
        return rows
    import scipy.fft

    xp, parts, done = namespace_of(rows), [], 0
    fft = jax.scipy.fft if xp is jnp else scipy.fft
    for path in paths:
        block = rows[..., path.start : path.stop].reshape(*rows.shape[:-1], *path.shape)
        axes = [rows.ndim - 1 + axis for axis in path.axes]
        block = getattr(fft, transform)(block, axes=axes, norm="ortho")
        parts += [rows[..., done : path.start], block.reshape(*rows.shape[:-1], -1)]
        done = path.stop
    return xp.concatenate([*parts, rows[..., done:]], -1)
