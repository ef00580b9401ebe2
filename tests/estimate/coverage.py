import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import KEY

RUNS = 1000


def near_one(power):
    """Beta(1, power), clipped as NumPyro clips it. It compiles much sooner than NumPyro's."""

    def sample(key):
        x = 1 - jax.random.uniform(key) ** (1 / power)
        return jnp.minimum(x, 1 - jnp.finfo(x.dtype).eps)

    def log_prob(x):
        return jnp.where((x >= 0) & (x < 1), jnp.log(power) + (power - 1) * jnp.log1p(-x), -np.inf)

    return sample, log_prob


def repeat(estimate, runs=RUNS):
    """`estimate(key)` for many keys."""
    return jax.jit(lambda keys: jax.lax.map(estimate, keys))(jax.random.split(KEY, runs))


def assert_covers(results, truth, most=0.98, alarms=0.02):
    """A right interval covers 95%; it falls outside 92% to 98% once in 50,000 tries."""
    errors = np.abs(np.asarray(results.value, float) - truth)
    covered = np.mean(errors <= 1.96 * np.asarray(results.stderr), 0)
    assert np.all((covered >= 0.92) & (covered <= most)), f"covered {covered}"
    assert np.mean(~results.ok) <= alarms, results.problems[:3]
