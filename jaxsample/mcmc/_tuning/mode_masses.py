"""Weighing the modes in which chains are stuck, by Laplace's approximation, on NumPy.

A gradient shows only a lower bound on a mode's width, as one stiff direction can hide many loose
ones. Its curvature shows them all.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsample.mcmc._tuning.stragglers import copy_better_chains, has_stalled, log_mass_gaps, margin

# From positions, dimension x point, to their log densities and gradients.
Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_MOST_DIMENSIONS = 128
# In sds of a coordinate given the others.
_STEP = 0.05


def leave_light_modes(state: Any, earlier: Any, evaluate: Evaluate) -> Any:
    """As `restart_stragglers` for HMC, where a mode is too high for that to be sure of it."""
    gaps, good = log_mass_gaps(state)
    suspects = np.flatnonzero((gaps > 0) & has_stalled(state, earlier))
    if not len(suspects) or len(state.flat) > _MOST_DIMENSIONS:
        return state
    usual_slopes = abs(state.gradient[:, good]).mean(1)

    def log_masses(chain: Any) -> np.ndarray:
        steps = _STEP / np.maximum(abs(state.gradient[:, chain]), usual_slopes)
        return state.log_density[chain] + _log_volumes(state.flat[:, chain], steps, evaluate)

    negligible = log_masses(state.log_density.argmax())[0] - margin(len(state.flat))
    stuck = np.zeros_like(good)
    stuck[suspects] = [log_masses(chain)[1] < negligible for chain in suspects]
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
