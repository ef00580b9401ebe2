"""The filters as their definitions read, by a sort in float64."""

import numpy as np
from scipy import special


def kept(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The ids of the kept tokens of one row, best first."""
    logits = np.asarray(logits).astype(float)
    order = np.argsort(-logits, kind="stable")
    order = order[logits[order] > -np.inf]
    if temperature == 0:
        return order[:1]
    order = order[: top_k or None]
    weights = np.exp((logits[order] - logits[order[0]]) / temperature)
    above = np.cumsum(weights) - weights
    survives = ((above < top_p * weights.sum()) | (top_p >= 1)) & (weights >= min_p)
    survives[0] = True
    return order[survives]


def renormalised(logits, ids, temperature=1.0):
    logits = np.asarray(logits).astype(float)
    probabilities = np.zeros(len(logits))
    probabilities[ids] = special.softmax(logits[ids] / (temperature or 1))
    return probabilities


def probabilities(logits, **settings):
    return renormalised(logits, kept(logits, **settings), settings.get("temperature", 1.0))
