import chex
import jax
import numpy as np

from jaxsample.random._draws import draw_batch, trace_sampler
from tests.helpers import KEY, assert_moments


def test_a_users_sampler_gets_the_bits_that_jax_would_give_it():
    def sample(key):
        first, second = jax.random.split(jax.random.fold_in(key, 7))
        return (
            jax.random.normal(first, (2, 3)),
            jax.random.gamma(second, 0.5),
            jax.random.bits(key, (3,), "uint8"),
        )

    traced = trace_sampler("sample", sample)
    assert "key<fused>" in str(traced.program.jaxpr)
    chex.assert_trees_all_close(traced(KEY), sample(KEY), rtol=1e-6)


def test_neighbouring_draws_are_independent():
    draws = draw_batch(jax.random.normal, KEY, 400_000)
    assert_moments(draws.reshape(100, 1000, 4), 0, np.eye(4))
