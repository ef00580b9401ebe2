import jax
import numpy as np
from scipy import special

import jaxsample as js


def test_known_sizes():
    np.testing.assert_allclose(js.weights.ess(np.log([0.7, 0.1, 0.1, 0.1])), 1.923, atol=5e-4)
    assert js.weights.ess(np.full(1000, -1e7)) == 1000


def test_rows_at_any_offset():
    rows = np.random.default_rng(0).integers(-8, 8, (3, 50)) + np.array([[0], [-1e7], [500]])
    rows[:, 0] = -np.inf
    np.testing.assert_allclose(js.weights.normalize(rows), special.softmax(rows, 1), rtol=1e-5)
    np.testing.assert_allclose(
        js.weights.log_normalize(rows), special.log_softmax(rows, 1), atol=1e-5
    )
    np.testing.assert_allclose(
        js.weights.log_mean(rows), special.logsumexp(rows, 1, 1 / 50), rtol=1e-6
    )


def test_bad_rows_give_nan_and_spare_the_others():
    rows = np.zeros((4, 10_000), "f")
    rows[1], rows[2, 77], rows[3, 77] = -np.inf, np.nan, np.inf
    np.testing.assert_array_equal(js.weights.ess(rows), [10_000, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(np.isnan(js.weights.normalize(rows)).all(1), [0, 1, 1, 1])
    np.testing.assert_array_equal(js.weights.log_mean(rows), [0, -np.inf, np.nan, np.nan])


def test_the_gradient_of_the_log_mean_is_the_weights():
    log_weights = np.array([0, 1, -np.inf, 1], "f")
    np.testing.assert_allclose(
        jax.grad(js.weights.log_mean)(log_weights), special.softmax(log_weights), atol=1e-7
    )
