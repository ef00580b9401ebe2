import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import special

import jaxsample as js


@pytest.mark.parametrize("size", [100, 4_000, 200_000])
def test_k_and_smoothed_weights_agree_with_arviz(size):
    z = np.random.default_rng(0).standard_normal(size)
    log_weights = np.stack([0.32 * z**2, z, -(z**2), 5 * z - 300]).astype("f")
    # ArviZ takes the negated log weights.
    expected, expected_k = array_stats.psislw(-log_weights.astype(float))
    smoothed, k = js.diagnostics.pareto_smooth(log_weights)
    np.testing.assert_allclose(k, expected_k, atol=0.01)
    np.testing.assert_allclose(
        special.log_softmax(np.asarray(smoothed, float), 1), expected, atol=0.02
    )
    np.testing.assert_array_equal(js.diagnostics.pareto_k(log_weights), k)


def test_tied_zero_and_broken_weights():
    rows = np.zeros((4, 5_000), "f")
    rows[1, :4_000], rows[2, 10:], rows[3, 77] = -1, -np.inf, np.nan
    rows[2, :10] = np.arange(10)
    smoothed, k = js.diagnostics.pareto_smooth(rows)
    np.testing.assert_array_equal(k[:2], -np.inf)
    np.testing.assert_array_equal(smoothed[:2], rows[:2])
    assert k[2] > 0.7
    assert (smoothed[2, 10:] == -np.inf).all()
    assert np.isnan(k[3])
    with pytest.raises(ValueError, match="takes 25 weights"):
        js.diagnostics.pareto_k(np.zeros(24))
