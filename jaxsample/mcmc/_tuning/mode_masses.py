"""Weighing the modes in which chains are stuck, by Laplace's approximation, on NumPy.

A gradient shows only a lower bound on a mode's width, as one stiff direction can hide many loose
ones. Its curvature shows them all.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxsample.mcmc._tuning.stragglers import copy_better_chains, has_stalled, log_mass_gaps, margin

# From positions, dimension x point, to their log densities and gradients.
Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# Ever tighter pairs of the least and the most that a number may be.
Bounds = Iterator[np.ndarray]

_MOST_DENSE = 128
# In sds of a coordinate given the others.
_STEP, _FINE_STEP = 0.05, 1e-4
_MOST_WEIGHED, _NUM_PROBES, _STEPS_PER_CHECK, _MOST_LANCZOS_STEPS = 4, 8, 32, 160


def leave_light_modes(
    state: Any, earlier: Any, evaluate: Evaluate, precise: Evaluate | None
) -> Any:
    """As `restart_stragglers` for HMC, where a mode is too high for that to be sure of it.

    Args:
        precise: `evaluate` in float64, which a large target needs; None to leave that as it is.
    """
    if len(state.flat) > _MOST_DENSE:
        return _leave_in_many_dimensions(state, earlier, precise) if precise else state
    gaps, good = log_mass_gaps(state)
    suspects = np.flatnonzero((gaps > 0) & has_stalled(state, earlier))

    def log_volumes(chain: Any) -> Bounds:
        usual_slopes = abs(state.gradient[:, good]).mean(1)
        steps = _STEP / np.maximum(abs(state.gradient[:, chain]), usual_slopes)
        yield _log_volumes(state.flat[:, chain], steps, evaluate)

    return _without_light(state, good, state.log_density.argmax(), suspects, log_volumes)


def _leave_in_many_dimensions(state: Any, earlier: Any, evaluate: Evaluate) -> Any:
    """There a region's width outweighs its height, so chains are ranked by both."""
    dimension, slopes = len(state.flat), abs(state.gradient.astype(float))
    usual = np.median(slopes, 1) + np.finfo(state.flat.dtype).tiny
    narrowness = np.nan_to_num(np.log(slopes / usual[:, None]), neginf=0).mean(0)
    guesses = state.log_density - dimension * narrowness
    is_behind = guesses < guesses.max() - margin(dimension)
    worst = np.argsort(guesses)
    suspects = worst[(is_behind & has_stalled(state, earlier))[worst]][:_MOST_WEIGHED]

    def log_volumes(chain: Any) -> Bounds:
        widths = np.exp(np.median(narrowness) - narrowness[chain]) / usual
        return _log_volumes_by_lanczos(state.flat[:, chain], widths, evaluate)

    return _without_light(state, ~is_behind, guesses.argmax(), suspects, log_volumes)


def _without_light(
    state: Any, good: Any, best: Any, suspects: np.ndarray, log_volumes: Callable[[Any], Bounds]
) -> Any:
    if not len(suspects):
        return state
    gap = margin(len(state.flat))
    negligible = state.log_density[best] + next(log_volumes(best))[0] - gap

    def is_light(chain: Any) -> bool:
        for least, most in (state.log_density[chain] + each for each in log_volumes(chain)):
            # Near the limit, tighter bounds would take long to settle it, if ever.
            if most < negligible or not least < negligible - gap:
                return most < negligible
        return False

    stuck = np.zeros_like(good)
    stuck[suspects] = [is_light(chain) for chain in suspects]
    return copy_better_chains(state, good, stuck)


def _log_volumes(point: np.ndarray, steps: np.ndarray, evaluate: Evaluate) -> np.ndarray:
    """The least and the most that it may be. The Hessian's asymmetry measures its error."""
    ahead, behind = (point[:, None] + np.diag(sign * steps) for sign in (1, -1))
    changes = np.subtract(*np.hsplit(evaluate(np.hstack([behind, ahead]))[1].astype(float), 2))
    hessian = changes / np.diag(ahead - behind)
    widths = abs(np.diag(hessian)) ** -0.5
    hessian *= np.outer(widths, widths)
    if not np.isfinite(hessian).all():
        return np.array([-np.inf, np.inf])
    error = np.linalg.norm(hessian - hessian.T, 2) + len(point) * np.finfo(point.dtype).eps
    curvatures = abs(np.linalg.eigvalsh(hessian + hessian.T)) / 2
    bounds = np.maximum([curvatures + error, curvatures - error], 0)
    return np.log(widths).sum() - np.log(bounds).sum(1) / 2


def _log_volumes_by_lanczos(point: np.ndarray, widths: np.ndarray, evaluate: Evaluate) -> Bounds:
    """The same in linear memory, by stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017)."""
    # The probes only design a measurement, so they need no key.
    vectors = np.random.default_rng(0).choice([-1.0, 1.0], (_NUM_PROBES, len(point)))
    basis = np.zeros((_NUM_PROBES, _MOST_LANCZOS_STEPS, len(point)))
    projected = np.zeros((_NUM_PROBES, _MOST_LANCZOS_STEPS, _MOST_LANCZOS_STEPS))
    for i in range(min(_MOST_LANCZOS_STEPS, len(point))):
        basis[:, i] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        lengths = _FINE_STEP / abs(basis[:, i]).max(1, keepdims=True)
        steps = lengths * widths * basis[:, i]
        behind, ahead = np.vsplit(evaluate((point + np.vstack([-steps, steps])).T)[1].T, 2)
        vectors = (behind - ahead) * widths / (2 * lengths)
        # Twice, as the differences' errors would bring the stiffest directions back.
        for _ in range(2):
            along = np.matvec(basis[:, : i + 1], vectors)
            vectors -= np.vecmat(along, basis[:, : i + 1])
            projected[:, i, : i + 1] += along
        if not np.isfinite(projected[:, i]).all():
            yield np.array([-np.inf, np.inf])
            return
        if (i + 1) % _STEPS_PER_CHECK == 0:
            means = _mean_log_curvatures(projected[:, : i + 1, : i + 1], np.finfo(point.dtype).eps)
            yield np.log(widths).sum() - len(point) * means / 2


def _mean_log_curvatures(projected: np.ndarray, eps: float) -> np.ndarray:
    """The most that it may be, by Gauss's rule, and the least, by Radau's with a node at zero."""
    # All but three diagonals would be zero, were the differences exact.
    error = np.linalg.norm(np.tril(projected, -2), 2, (1, 2))[:, None]
    nodes, vectors = np.linalg.eigh(projected)
    flattest = eps**2 * abs(nodes).max(1, keepdims=True)
    radau = projected.copy()
    radau[:, -1, -1] -= np.nan_to_num(1 / (vectors[:, -1] ** 2 / nodes).sum(1), posinf=0, neginf=0)
    low_nodes, low_vectors = np.linalg.eigh(radau)
    curvatures = np.maximum([abs(nodes) + error, abs(low_nodes) - error], flattest)
    weights = np.array([vectors[:, 0], low_vectors[:, 0]]) ** 2
    return (weights * np.log(curvatures)).sum(2).mean(1)
