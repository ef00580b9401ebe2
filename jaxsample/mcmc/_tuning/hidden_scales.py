"""Finding the coordinates that act as scales, and fitting a `Transport` to them, on NumPy.

All is measured by differences of the gradient, so the target may be written in any way. Rows are
points. The probes' signs come from a fixed generator: they only design measurements.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxsample.mcmc._tuning.transport import Basis, Path, Transport

_MOST_SCALES, _MOST_DENSE, _NUM_PROBES = 8, 1024, 32
# Of a coordinate in its sds given the others, and of a log scale.
_STEP, _SCALE_STEP = 0.5, 0.5
# A log variance has an exponent of -1, and a log sd one of -2.
_EXPONENTS = 0.4, 4.5
# What a scale holds is about this share of its precision or more, and one whole coordinate.
_LEAST_PRECISION_SHARE, _LEAST_SENSITIVITY = 0.2, 0.7
_LEAST_KEPT_GAIN = 1.1
# A smaller share may be rounding, which a large power would magnify.
_LEAST_SHARE = 0.002
# The partial correlation of neighbours is 0.5 on a random walk, and 0.25 on a grid.
_LEAST_TIE, _SHORTEST_PATH = 0.15, 8


class Survey(NamedTuple):
    """Where some chains stand, and the means to look elsewhere.

    Attributes:
        evaluate: the log densities and the gradients at any points; NaN where there is no density.
        shapes: of the leaves of a position.
    """

    evaluate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    points: np.ndarray
    gradients: np.ndarray
    shapes: list[tuple[int, ...]]

    @property
    def centre(self) -> np.ndarray:
        return _midmean(self.points)

    @property
    def sds(self) -> np.ndarray:
        """Of each coordinate given the others. A slope is about 1 / sd."""
        return np.nan_to_num(0.67 / np.median(abs(self.gradients), 0), nan=1, posinf=1)

    def hessian_products(self, centre: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Each step times the Hessian of minus the log density."""
        behind, ahead = np.split(self.evaluate(np.vstack([centre - steps, centre + steps]))[1], 2)
        return (behind - ahead) / 2


@np.errstate(all="ignore")
def find_transport(survey: Survey, least_gain: float) -> Transport | None:
    """One that raises some scale's variance, given all else, at least `least_gain` times."""
    if not (suspects := _suspects(survey)):
        return None
    exponents, sensitivities = _powers(survey, suspects)
    # Those that are not scales stay as they are too, as the rest is far from normal with them.
    is_held = sensitivities > _LEAST_SENSITIVITY
    is_scale = is_held & (abs(exponents) > _EXPONENTS[0]) & (abs(exponents) < _EXPONENTS[1])
    if not is_scale.any():
        return None
    scales, held = (tuple(np.compress(each, suspects).tolist()) for each in (is_scale, is_held))
    if (transport := _fitted(survey, scales, exponents[is_scale], held)) is None:
        return None
    gains = _gains(survey, transport)
    return transport.only(gains > _LEAST_KEPT_GAIN) if gains.max() >= least_gain else None


@np.errstate(all="ignore")
def refit_transport(survey: Survey, transport: Transport) -> Transport:
    """For the same scales, where the chains stand now."""
    exponents = _powers(survey, transport.scales)[0]
    exponents = np.where(
        abs(exponents / transport.exponents - 1) < 0.5, exponents, transport.exponents
    )
    return _fitted(survey, transport.scales, exponents, transport.held) or transport


def _fitted(
    survey: Survey, scales: tuple[int, ...], exponents: np.ndarray, held: tuple[int, ...]
) -> Transport | None:
    centre = survey.centre
    # The centre, and then with each scale moved so that its power is e.
    centres = centre + np.vstack([0 * centre, _axes(scales, len(centre)) / exponents[:, None]])
    is_rest = ~np.isin(np.arange(len(centre)), held)
    fit = _eigenvectors if len(centre) <= _MOST_DENSE else _axes_and_cosines
    try:
        basis, precisions = fit(survey, centres, is_rest)
    except np.linalg.LinAlgError:
        return None
    gradients = is_rest * basis.pull(survey.evaluate(centres)[1])
    shares = np.clip((precisions[1:] - precisions[0]) / (math.e - 1), 0, 1)
    is_felt = shares > _LEAST_SHARE
    shares = is_felt * shares / np.maximum(shares.sum(0), 1)
    slopes = is_felt * (gradients[1:] - gradients[0]) / (math.e - 1)
    slopes = np.vstack([gradients[0] - slopes.sum(0), slopes])
    is_sound = np.isfinite(basis.factor.sum() + shares.sum() + slopes.sum())
    return Transport(centre, basis, exponents, shares, slopes, scales, held) if is_sound else None


def _suspects(survey: Survey) -> tuple[int, ...]:
    """A second difference of the gradient is the gradient of the curvature along the step.

    For a log scale, that is its exponent times the number of coordinates that it holds.
    """
    sds, points = survey.sds, survey.points
    steps = _STEP * sds * _signs(points.shape)
    behind, ahead = np.split(survey.evaluate(np.vstack([points - steps, points + steps]))[1], 2)
    skews = abs(_midmean(np.nan_to_num(behind + ahead - 2 * survey.gradients))) * sds / _STEP**2
    is_suspect = (skews > 1) & (skews * sds > _LEAST_PRECISION_SHARE)
    most_skewed = np.argsort(-skews * is_suspect, stable=True)[: min(_MOST_SCALES, len(sds) // 2)]
    return tuple(sorted(most_skewed[is_suspect[most_skewed]].tolist()))


def _powers(survey: Survey, scales: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """By the curvature of the rest at three values of each: its exponent or NaN, and its slope."""
    centre = survey.centre
    steps = _STEP * survey.sds * _signs((_NUM_PROBES // 8, len(centre)))
    steps[:, scales] = 0
    moves = _SCALE_STEP * _axes(scales, len(centre))
    centres = centre + np.vstack([0 * centre, -moves, moves])
    products = survey.hessian_products(
        np.repeat(centres, len(steps), 0), np.tile(steps, (len(centres), 1))
    )
    curvatures = (products.reshape(len(centres), *steps.shape) * steps).sum(2).mean(1) / _STEP**2
    below, above = np.split(curvatures[1:] - curvatures[0], 2)
    return np.log(-above / below) / _SCALE_STEP, abs(above - below) / (2 * _SCALE_STEP)


def _eigenvectors(
    survey: Survey, centres: np.ndarray, is_rest: np.ndarray
) -> tuple[Basis, np.ndarray]:
    """Directions in which the precision matrices at all centres are nearly diagonal, and those.

    With one scale they are exactly so, for any normal: nested, a walk, a field or a process.
    """
    steps = np.diag(_STEP * survey.sds)[is_rest]
    matrices = np.stack([survey.hessian_products(centre, steps) @ steps.T for centre in centres])
    matrices = (matrices + matrices.mT) / 2
    values, vectors = np.linalg.eigh(matrices[0])
    whitening = vectors / np.sqrt(np.maximum(abs(values), 1e-6 * _STEP**2))
    # Unlike weights keep the directions of different scales apart.
    weights = (-1.3) ** np.arange(len(centres) - 1)
    change = np.tensordot(weights, matrices[1:] - matrices[0], 1)
    directions = whitening @ np.linalg.eigh(whitening.T @ change @ whitening)[1]
    factor, precisions = np.eye(len(is_rest)), np.ones(centres.shape)
    factor[:, is_rest] = steps.T @ directions
    precisions[:, is_rest] = (matrices @ directions * directions).sum(1)
    return Basis(factor), precisions


def _axes_and_cosines(
    survey: Survey, centres: np.ndarray, is_rest: np.ndarray
) -> tuple[Basis, np.ndarray]:
    """The same in linear memory. Random signs cancel all but the diagonal (Hutchinson, 1990)."""
    signs = is_rest * _signs((2 * _NUM_PROBES, len(is_rest)))

    def precisions(basis: Basis, centre: np.ndarray) -> np.ndarray:
        products = basis.pull(survey.hessian_products(centre, basis.push(_STEP * signs)))
        return np.where(is_rest, (products * signs).mean(0) / _STEP, 1)

    lengths = np.where(is_rest, survey.sds, 1)
    basis = Basis(lengths, tuple(_paths(survey, centres[0], is_rest)))
    for path in basis.paths:
        lengths[path.start : path.stop] = np.median(lengths[path.start : path.stop])
    # The first probes are dominated by the narrowest directions.
    for _ in range(2):
        basis = basis.replace(factor=basis.factor / abs(precisions(basis, centres[0])) ** 0.5)
    found = np.stack([precisions(basis, centre) for centre in centres])
    return basis.replace(factor=basis.factor / abs(found[0]) ** 0.5), found / abs(found[0])


def _paths(survey: Survey, centre: np.ndarray, is_rest: np.ndarray) -> Iterator[Path]:
    """The leaves whose elements are tied to their neighbours; of a vector, the part that is."""
    signs = is_rest * _signs((8 * _NUM_PROBES, len(centre)))
    products = survey.hessian_products(centre, _STEP * survey.sds * signs) * survey.sds
    widths = abs((products * signs).mean(0)) ** -0.5
    ends = np.cumsum([math.prod(shape) for shape in survey.shapes]).tolist()
    for shape, start, stop in zip(survey.shapes, [0, *ends], ends, strict=False):
        own = [(widths * x)[:, start:stop].reshape(len(x), *shape) for x in (products, signs)]
        ties = [
            np.nan_to_num(-(own[0] * np.roll(own[1], -1, axis + 1)).mean(0))
            for axis in range(len(shape))
        ]
        axes = tuple(axis for axis, tie in enumerate(ties) if np.median(tie) > _LEAST_TIE)
        if axes and len(shape) == 1:
            tied = np.flatnonzero(ties[0][:-1] > np.median(ties[0]) / 2).tolist()
            start, shape = start + tied[0], (tied[-1] + 2 - tied[0],)
        path = Path(start, shape, axes)
        if axes and math.prod(shape) >= _SHORTEST_PATH and is_rest[start : path.stop].all():
            yield path


def _gains(survey: Survey, transport: Transport) -> np.ndarray:
    """Each scale's precision given all else, without the transport over with it.

    The second is measured, so a transport that does not suit the target shows no gain.
    """
    dimension, exponents = len(transport.centre), transport.exponents
    # What a linear map would leave of the precision, and this one removes.
    removed = exponents**2 * (transport.shares**2).sum(1) / 2
    steps = np.minimum(_SCALE_STEP, 2 / np.sqrt(removed))
    scores = np.random.default_rng(0).standard_normal((_NUM_PROBES, dimension))
    scores[:, transport.held] = 0
    moves = steps[:, None] * _axes(transport.scales, dimension)
    moved = scores + np.vstack([np.zeros(dimension), -moves, moves])[:, None]
    points, log_dets = transport.original(moved.reshape(-1, dimension))
    heights = (survey.evaluate(points)[0] + log_dets).reshape(len(moved), -1)
    below, above = np.split(heights[1:] - heights[0], 2)
    slopes = (above - below) / 2 / steps[:, None]
    slope, curvature = np.median(slopes, 1), abs(np.median(above + below, 1)) / steps**2
    spread = np.median(abs(slopes - slope[:, None]), 1) / 0.67
    # Far from its peak, a log scale's density is straight, and its slope shows the precision there.
    left = np.maximum(curvature, spread**2) + abs(slope)
    return np.nan_to_num(1 + removed / left)


def _axes(coordinates: tuple[int, ...], dimension: int) -> np.ndarray:
    return (np.arange(dimension) == np.array(coordinates)[:, None]).astype(float)


def _signs(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).choice([-1.0, 1.0], shape)


def _midmean(rows: np.ndarray) -> np.ndarray:
    """The mean of the middle half."""
    cut = len(rows) // 4
    return np.sort(rows, 0)[cut : len(rows) - cut].mean(0)
