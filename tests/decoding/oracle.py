"""The filters as their definitions read, by a sort in float64."""

import numpy as np
from scipy import special, stats

from tests.helpers import FALSE_ALARM_RATE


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


def assert_frequencies(tokens, probabilities):
    """Chi-square. Rare tokens are pooled with the next likeliest until a bin expects about 20."""
    tokens = np.asarray(tokens).ravel()
    assert tokens.min() >= 0, "a row failed"
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any(), "an impossible token was drawn"
    order = np.argsort(-probabilities, kind="stable")[: np.count_nonzero(probabilities)]
    expected = probabilities[order] / probabilities.sum() * len(tokens)
    starts = np.minimum(np.cumsum(expected) - expected, len(tokens) - 20)
    _, bins = np.unique(starts // 20, return_inverse=True)
    if bins.max():
        p = stats.chisquare(np.bincount(bins, counts[order]), np.bincount(bins, expected)).pvalue
        assert p > FALSE_ALARM_RATE, f"chi-square p = {p:.2g}"
