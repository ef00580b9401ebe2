import jax
import jax.numpy as jnp
import pytest

import jaxsample as js
from tests.helpers import KEY


def skewed(x):
    return jnp.sum(3 * x - jnp.exp(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dimension", "keywords"),
    [
        (20, {"num_warmup": 160, "num_draws": 100}),
        (5, {"num_chains": 4, "num_warmup": 640, "num_draws": 1000}),
        (5, {"num_chains": 1024, "num_warmup": 100, "num_draws": 10}),
        (
            3,
            {
                "num_chains": 1024,
                "num_warmup": 500,
                "num_draws": 100,
                "kernel": js.mcmc.RandomWalk(),
            },
        ),
    ],
    ids=["usual", "few chains", "many short chains", "random walk"],
)
def test_at_most_two_in_two_hundred_healthy_runs(dimension, keywords):
    def sample(key):
        return js.mcmc.sample(key, skewed, jnp.zeros(dimension), **keywords)

    # Compiled, the verdict is the same as on NumPy, as test_on_host.py shows, and far quicker.
    sample = jax.jit(sample)
    alarms = [problems for key in jax.random.split(KEY, 200) if (problems := sample(key).problems)]
    assert len(alarms) <= 2, alarms
