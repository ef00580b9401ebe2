import chex
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxsample as js
from jaxsample.mcmc._driver import lengths
from jaxsample.mcmc._driver.run import Driver
from jaxsample.mcmc._flat import Layout
from jaxsample.mcmc._kernels.hmc import HMCState
from jaxsample.mcmc._tuning.mode_masses import leave_light_modes
from tests.helpers import KEY, assert_mean


def counts(rate, x):
    return (rate * x - jnp.exp(x)).sum()


def sample(init=0.0, **settings):
    return js.mcmc.sample(KEY, Partial(counts, jnp.array(5.0)), np.full(3, init), **settings)


def test_a_longer_warmup_goes_on_from_the_first_and_its_length_reproduces_it(monkeypatch):
    given = sample(num_warmup=640, num_draws=256)
    verdicts, steps, warm_up = iter([True, False]), [], Driver._warm_up

    def counted(driver, state, start, stop):
        steps.append(stop - start)
        return warm_up(driver, state, start, stop)

    monkeypatch.setattr(lengths, "_is_badly_tuned", lambda *_: next(verdicts))
    monkeypatch.setattr(Driver, "_warm_up", counted)
    grown = sample(num_draws=256)
    assert grown.num_warmup == sum(steps) == 640
    chex.assert_trees_all_equal(grown.draws, given.draws)


def test_the_search_goes_on_while_chains_climb():
    near, far = sample(), sample(70.0)
    assert near.tuning.history.num_steps == 160 < far.tuning.history.num_steps
    assert far.num_warmup == 160
    assert_mean(np.exp(far.draws), 5)


@pytest.mark.parametrize(
    ("sds", "is_left"),
    [
        (np.repeat([0.01, 0.1], 200), True),
        (np.repeat([0.01, 1e4], 200), False),
        (np.geomspace(1e-4, 1e4, 400), False),
    ],
)
def test_in_many_dimensions_a_steep_mode_is_left_only_if_it_is_light(sds, is_left):
    """The second mode is lower and far steeper, but half of its directions may be loose."""
    rng, dimension = np.random.default_rng(0), 400
    rotation = np.linalg.qr(rng.normal(size=(dimension, dimension)))[0]
    precision, far = rotation / sds**2 @ rotation.T, 1e6

    def evaluate(points):
        is_second = points[0] > far / 2
        offsets = points - far * is_second
        gradients = -np.where(is_second, precision @ offsets, offsets)
        return (offsets * gradients).sum(0) / 2 - 100 * is_second, gradients

    flat = rng.normal(size=(dimension, 16))
    flat[:, 0] = far + rotation @ (sds * flat[:, 0])
    log_density, gradient = evaluate(flat)
    state = HMCState(flat, log_density, Layout.of(flat), gradient)
    after = leave_light_modes(state, log_density, evaluate, precise=evaluate)
    assert (after.flat[0, 0] < far / 2) == is_left
    np.testing.assert_array_equal(after.flat[:, 1:], flat[:, 1:])
