import jax
import numpy as np

from tests.helpers import KEY

RUNS = 1000


def repeat(estimate):
    """`estimate(key)` for a thousand keys."""
    return jax.jit(lambda keys: jax.lax.map(estimate, keys))(jax.random.split(KEY, RUNS))


def assert_covers(results, truth, most=0.98, alarms=0.02):
    """A right interval covers 95%; it falls outside 92% to 98% once in 50,000 tries."""
    errors = np.abs(np.asarray(results.value, float) - truth)
    covered = np.mean(errors <= 1.96 * np.asarray(results.stderr), 0)
    assert np.all((covered >= 0.92) & (covered <= most)), f"covered {covered}"
    assert np.mean(~results.ok) <= alarms, results.problems[:3]
