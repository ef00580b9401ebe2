"""The search for peaks, and their weights, which both kinds of tempering share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxsample._core.tracing.functions import trace_function
from jaxsample.mcmc._modes.search import find_maxima
from tests.hard_targets import normal_mixture
from tests.helpers import KEY


def search(target, dimension, key=KEY):
    draw_key, search_key = jax.random.split(key)
    draws = 5 * jax.random.normal(draw_key, (dimension, 512))
    return find_maxima(search_key, trace_function("target", target, draws[:, 0]), draws, 2**17)


def assert_found(maxima, means, sds):
    assert maxima.count == len(means)
    # The narrowest is the highest.
    offsets = np.asarray(maxima.flat).T[: len(means)] - means[np.argsort(sds)]
    assert (abs(offsets) < 0.1 * np.sort(sds)[:, None]).all()


def test_each_component_of_a_nested_mixture_is_found_however_narrow():
    rng = np.random.default_rng(0)
    means, sds = rng.normal(0, 5, (3, 40)), np.array([1, 0.01, 0.1])

    def target(x):
        first_two = normal_mixture(means[:2], sds[:2], np.ones(2), x)
        return jnp.logaddexp(first_two, normal_mixture(means[2:], sds[2:], np.ones(1), x))

    assert_found(search(target, 40), means, sds)


def _opaque(means, sds, x):
    """Not written as a mixture, so only the trial points can find its modes."""
    first, second = -((((x - means) / sds[:, None]) ** 2).sum(1)) / 2 - len(x) * jnp.log(sds)
    return jnp.where(first > second, first, second)


ONES, FIRST = np.ones(10), np.eye(10)[0]
ANYWHERE = np.random.default_rng(1).normal(0, 5, (2, 10))


@pytest.mark.parametrize(
    ("means", "width"),
    [
        ([ANYWHERE[0], -ANYWHERE[0]], 0.05),
        ([0 * ONES, 5 * ONES], 0.1),
        ([ANYWHERE[0], ANYWHERE[0] + 8 * FIRST], 0.05),
        (ANYWHERE / 2, 0.4),
    ],
    ids=["mirrored", "shifted", "shifted in one coordinate", "anywhere"],
)
def test_a_basin_that_the_draws_miss_is_found(means, width):
    means, sds = np.array(means), np.array([1, width])
    for key in jax.random.split(KEY, 5):
        assert_found(search(Partial(_opaque, means, sds), 10, key), means, sds)


def test_a_target_with_no_gradient_is_left_alone():
    def target(x):
        output = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(np.sum, output, -(x**2), vmap_method="sequential")

    assert search(target, 2) is None
