"""What every public sampler promises. A new sampler adds one entry to SAMPLERS."""

import types
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_mean, compilations

SHAPE = (64, 500)
captured = types.SimpleNamespace(shift=None)


class Sampler(NamedTuple):
    """`run(key, shift)` gives 64 independent rows whose mean is `mean + shift`."""

    run: Callable
    mean: float = 0.0


def noise(function, mean):
    return Sampler(lambda key, shift: function(key, SHAPE) + shift, mean)


def chains(kernel):
    def run(key, shift):
        captured.shift = shift
        result = js.mcmc.sample(key, shifted_normal, 0.0, kernel=kernel(), num_draws=SHAPE[1])
        return jnp.where(result.ok, result.draws, jnp.nan)

    return Sampler(run)


def tokens(draw):
    """`draw(key, logits)` on 200 tokens, with the three that are possible around 100 + shift."""

    def run(key, shift):
        logits = jnp.where(abs(jnp.arange(200) - 100 - shift) < 1.5, shift, -jnp.inf)
        return draw(key, jnp.broadcast_to(logits, (*SHAPE, 200))).astype(logits.dtype)

    return Sampler(run, 100.0)


def verified(key, logits):
    target = jnp.stack([logits, logits], -2)
    return js.decoding.verify(key, np.full((*SHAPE, 1), 100), None, target).tokens[..., 0]


def generated(key, logits):
    captured.logits = logits[0, 0]
    return js.decoding.generate(key, repeating, None, np.zeros((SHAPE[0], 1), int), SHAPE[1]).tokens


def repeating(cache, token):
    return captured.logits, cache


def shifted_normal(x):
    # The same function object on every call, reading a global that changes.
    return -0.5 * (x - captured.shift) ** 2


SAMPLERS = {
    "uniform": noise(js.random.uniform, 0.5),
    "normal": noise(js.random.normal, 0.0),
    "exponential": noise(js.random.exponential, 1.0),
    "gumbel": noise(js.random.gumbel, np.euler_gamma),
    "integers": noise(lambda key, shape: js.random.integers(key, 0, 7, shape), 3.0),
    "bernoulli": noise(lambda key, shape: js.random.bernoulli(key, 0.2, shape), 0.2),
    "decoding.sample": tokens(lambda key, x: js.decoding.sample(key, x, top_p=0.9).tokens),
    "decoding.verify": tokens(verified),
    "decoding.generate": tokens(generated),
    "HMC": chains(js.mcmc.HMC),
    "RandomWalk": chains(js.mcmc.RandomWalk),
    "MetropolisHastings": chains(
        lambda: js.mcmc.MetropolisHastings(lambda key, x: x + 2 * jax.random.normal(key))
    ),
}


@pytest.fixture(params=SAMPLERS)
def sampler(request):
    return SAMPLERS[request.param]


def test_a_key_decides_the_draws(sampler):
    shift = jnp.zeros(())
    draws = sampler.run(KEY, shift)
    assert_mean(draws, sampler.mean)
    chex.assert_trees_all_equal(draws, sampler.run(KEY, shift))
    chex.assert_trees_all_equal(draws, sampler.run(jax.random.key_data(KEY), shift))
    assert np.mean(draws != sampler.run(jax.random.key(1), shift)) > 0.3


def test_changed_data_are_used_and_compile_nothing(sampler):
    sampler.run(KEY, jnp.zeros(()))
    key, shift = jax.random.key(1), jnp.full((), 3, np.float32)
    with compilations() as compiled:
        draws = sampler.run(key, shift)
    assert compiled == []
    assert_mean(draws, sampler.mean + 3)


def test_under_jit_and_vmap(sampler):
    shifts = jnp.array([0.0, 5.0])
    draws = jax.jit(jax.vmap(sampler.run))(jax.random.split(KEY), shifts)
    assert_mean(jnp.moveaxis(draws, 0, -1), sampler.mean + shifts)


@pytest.mark.slow
def test_in_float64(sampler):
    with jax.enable_x64():
        draws = sampler.run(KEY, jnp.zeros((), np.float64))
    assert draws.dtype == np.float64
    assert_mean(draws, sampler.mean)


def test_lowers_for_accelerators(sampler):
    # Export also refuses host callbacks.
    exported = jax.export.export(jax.jit(sampler.run), platforms=("cuda", "tpu"))(KEY, 0.0)
    assert exported.out_avals[0].shape == SHAPE
