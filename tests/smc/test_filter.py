import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxsample as js
from tests.helpers import KEY, assert_mean
from tests.smc import kalman

Y, U = kalman.series()
KEYS = jax.random.split(KEY, 200)


def assert_unbiased(runs, expected):
    assert_mean(np.asarray(runs)[:, None], expected)


@pytest.mark.parametrize("name", ["MODEL", "GUIDED"])
def test_it_matches_kalman_and_knows_its_own_error(name):
    def run(key, y):
        return js.smc.particle_filter(key, getattr(kalman, name), y, U, num_particles=4000)

    for y in (Y, kalman.series(missing=[3])[0]):
        runs, exact = jax.vmap(run, (0, None))(KEYS[:100], y), kalman.exact(y, U)
        assert runs.ok.all()
        assert_unbiased(np.exp(runs.log_evidence - exact.log_evidence), 1)
        assert_unbiased(runs.mean["cart"], exact.filtered[0])
        assert_unbiased(runs.variance["cart"], exact.filtered[1])
        np.testing.assert_allclose(runs.mean["age"][0], np.arange(len(y)), rtol=1e-6)
        assert 0.75 < runs.log_evidence.std() / runs.log_evidence_stderr.mean() < 1.3
        assert 0 < runs.resampled.mean() < 1
        assert not runs.log_likelihoods[:, np.isnan(y)].any()
    assert (runs.ess[:, 0] > 3999).all() == (name == "GUIDED")
    assert "100 ok" in repr(runs)


@pytest.mark.slow(optimised=False)
def test_the_evidence_of_a_few_particles_is_unbiased_at_any_threshold():
    def run(key, threshold):
        return js.smc.particle_filter(
            key, kalman.MODEL, Y[:6], U[:6], num_particles=10, resample_below=threshold
        )

    thresholds = np.array([0, 0.5, 1])
    runs = jax.vmap(jax.vmap(run, (None, 0)), (0, None))(jax.random.split(KEY, 20_000), thresholds)
    assert_unbiased(np.exp(runs.log_evidence - kalman.exact(Y[:6], U[:6]).log_evidence), 1)
    assert not runs.resampled[:, 0].any()
    assert runs.resampled[:, 2, 1:].all()


@pytest.mark.slow(optimised=False)
def test_many_settings_at_once_have_the_right_evidence_and_slope():
    def log_evidence(sd, key):
        model = kalman.MODEL.replace(
            log_likelihood=lambda y, x, u: norm.logpdf(y, x["cart"][0] + 0.2 * u, sd)
        )
        return js.smc.particle_filter(key, model, Y, U, num_particles=4000).log_evidence

    sds = np.tile([0.7, 1.5], 40)
    values, slopes = jax.vmap(jax.value_and_grad(log_evidence))(sds, KEYS[:80])
    exact = np.array(
        [[kalman.exact(Y, U, sd + h).log_evidence for h in (0, 1e-6)] for sd in sds[:2]]
    )
    assert_unbiased(np.exp(values.reshape(-1, 2) - exact[:, 0]), 1)
    assert_unbiased(slopes.reshape(-1, 2), (exact[:, 1] - exact[:, 0]) * 1e6)


@pytest.mark.slow(optimised=False)
def test_online_steps_equal_the_one_call():
    whole = js.smc.particle_filter(KEY, kalman.MODEL, Y, U, num_particles=500, keep_particles=True)
    online = js.smc.ParticleFilter(kalman.MODEL, 500)
    state = online.init(jax.random.fold_in(KEY, 0))
    for t, (y, u) in enumerate(zip(Y, U, strict=True)):
        state, info = online.step(jax.random.fold_in(KEY, t + 1), y, state, input=u)
        assert info.ok
        np.testing.assert_allclose(info.mean["cart"], whole.mean["cart"][t], atol=1e-4)
    last = jax.tree.map(lambda leaf: leaf[-1], whole.history.particles)
    chex.assert_trees_all_close(state.particles, last, atol=1e-4)
    np.testing.assert_allclose(state.log_evidence, whole.log_evidence, atol=1e-4)
    weighted = np.exp(state.log_weights) @ state.particles["cart"]
    np.testing.assert_allclose(weighted, info.mean["cart"], atol=1e-4)
    assert "cart[1]" in repr(whole)


def test_a_transition_may_draw_from_poisson():
    model = js.smc.StateSpaceModel(
        lambda key: 0, lambda key, x, u: x + jax.random.poisson(key, 3.0), lambda y, x, u: 0.0 * y
    )
    result = js.smc.particle_filter(jax.random.key(0, impl="rbg"), model, [0.0] * 5)
    assert abs(result.mean[-1] - 12) < 4 * (12 / 10_000) ** 0.5
    assert result.history is None


@pytest.mark.slow(optimised=False)
def test_a_long_series_far_from_zero_keeps_its_precision():
    model = js.smc.StateSpaceModel(
        lambda key: 1e4 + 0.01 * jax.random.normal(key), lambda key, x, u: x, lambda y, x, u: y
    )
    steps = np.full(100_000, -0.1, np.float32)
    result = js.smc.particle_filter(KEY, model, steps, num_particles=64, progress=False)
    np.testing.assert_allclose(result.log_evidence, -10_000, atol=0.05)
    np.testing.assert_allclose(result.variance, np.var(np.float64(result.state.particles)), 1e-3)


@pytest.mark.slow(optimised=False)
def test_memory_does_not_grow_with_the_steps():
    def temporaries(num_steps):
        run = jax.jit(lambda y: js.smc.particle_filter(KEY, kalman.MODEL, y, y))
        return run.lower(jnp.zeros(num_steps)).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(10_000) < temporaries(10) + 200 * 10_000
