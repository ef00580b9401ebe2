"""What a plain call works out on NumPy is what the compiled programs would give."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxsample as js
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.numerics.namespace import namespace_of, on_host
from jaxsample._core.parallel.devices import Devices
from jaxsample.mcmc._driver import job
from jaxsample.mcmc._driver.run import Driver, RunPlan
from jaxsample.mcmc._tuning.hmc import HMCTuning
from jaxsample.mcmc._tuning.metric import KINDS
from tests.helpers import KEY, assert_mean, compilations, standard_normal


@pytest.mark.cpu_only
def test_a_first_call_compiles_only_what_holds_the_model():
    with compilations() as names:
        assert "ok" in str(js.mcmc.sample(KEY, dist.Gamma(np.full(7, 3.0), 1.5).to_event(1)))
    assert names.count("jit(draw)") == 1
    assert not {"jit(warm_up)", "jit(_judge)", "jit(_near_bounds)"} & set(names)


def test_a_step_of_size_zero_evaluates_the_starts_and_leaves_them_alone():
    starts = np.random.default_rng(0).normal(size=(64, 3)).astype("f")
    task = job.set_up(standard_normal, None, Devices(), starts=starts)
    chains = Driver(KEY, task, 1, ChunkedLoop(False)).start(RunPlan(0, 32)).chains
    np.testing.assert_array_equal(chains.state.position.T, starts)
    np.testing.assert_allclose(chains.state.gradient.T, -starts, rtol=1e-6)
    np.testing.assert_allclose(chains.state.log_density, -(starts**2).sum(1) / 2, rtol=1e-6)
    assert not np.any(chains.acceptance)
    assert np.all(chains.tuning.step_size > 0)


def two_modes(x):
    return jnp.logaddexp(-200 * (x[0] - 1) ** 2, -200 * (x[0] + 1) ** 2) - x[1] ** 2


@pytest.mark.parametrize(
    ("target", "scale"), [(standard_normal, 1.7), (standard_normal, 0.01), (two_modes, 0.1)]
)
def test_both_verdicts_agree(target, scale, monkeypatch):
    def sample():
        kernel = js.mcmc.RandomWalk(scale)
        with warnings.catch_warnings(action="ignore", category=js.SamplingWarning):
            return js.mcmc.sample(KEY, target, np.zeros(2), kernel=kernel, num_draws=600)

    on_numpy = sample()
    monkeypatch.setattr(job, "_MOST_JUDGED_ON_HOST", 0)
    compiled = sample()
    np.testing.assert_array_equal(on_numpy.draws, compiled.draws)
    assert on_numpy.ok == (scale == 1.7)
    assert on_numpy.problems == compiled.problems
    assert isinstance(on_numpy.acceptance_rate, jax.Array)


def tuning_after(draws, gradients, kind):
    tuning = HMCTuning.initial(jnp.asarray(draws[0]), kind, 1024)
    history = tuning.history
    for flat, gradient in zip(draws, gradients, strict=True):
        history = history.record(jnp.asarray(flat), jnp.asarray(gradient))
    return tuning.replace(history=history)


@pytest.mark.parametrize("progress", [0.1, 0.6])
@pytest.mark.parametrize("kind", KINDS)
def test_both_refits_agree(kind, progress):
    rng = np.random.default_rng(0)
    root = np.tril(rng.normal(size=(5, 5)), -1) + np.diag([1, 0.5, 2, 3, 1])
    draws = (root @ rng.normal(size=(6, 5, 64))).astype("f")
    tuning = tuning_after(draws, -np.linalg.solve(root @ root.T, draws).astype("f"), kind)

    def covariance(tuning, progress):
        factor = tuning.refit_if_due(progress).metric.push(namespace_of(progress).eye(5))
        return factor @ factor.T

    on_numpy = covariance(on_host(tuning), np.float32(progress))
    compiled = jax.jit(covariance)(tuning, np.float32(progress))
    assert isinstance(on_numpy, np.ndarray)
    assert abs(on_numpy - np.eye(5)).max() > 0.5
    np.testing.assert_allclose(on_numpy, compiled, atol=1e-3 * abs(compiled).max())


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_refit_that_overflows_leaves_the_metric_as_it_was(kind):
    draws = np.random.default_rng(0).normal(size=(3, 5, 64)).astype("f")
    tuning = on_host(tuning_after(draws, np.full_like(draws, np.nan), kind))
    with np.errstate(all="ignore"):
        chex.assert_trees_all_equal(tuning.refit_if_due(np.float32(0.6)).metric, tuning.metric)


@pytest.mark.cpu_only
def test_a_wholly_compiled_warm_up_tunes_alike(monkeypatch):
    sds = np.array([0.01, 1.0, 100.0], "f")

    def sample():
        return js.mcmc.sample(KEY, lambda x: standard_normal(x / sds), np.zeros(3))

    with_host = sample()
    monkeypatch.setattr(job, "_MOST_REFITTED_ON_HOST", 0)
    for result in (with_host, sample()):
        assert result.ok
        assert_mean((result.draws / sds) ** 2, 1)
        np.testing.assert_allclose(result.tuning.metric.scale, sds, rtol=0.05)
        assert int(result.tuning.history.num_steps) == result.num_warmup
        assert abs(result.acceptance_rate - 0.85) < 0.05


def test_running_sums_take_their_origin_after_warm_up():
    result = js.mcmc.sample(KEY, lambda x: standard_normal((x - 1) / 1e-4), 0.0, store="moments")
    np.testing.assert_allclose(result.moments.sd, 1e-4, rtol=0.05)


def test_a_result_stays_on_the_device_of_its_inputs():
    device = jax.devices()[-1]
    key, init = jax.device_put((KEY, 0.0), device)
    result = js.mcmc.sample(key, standard_normal, init)
    outputs = result.draws, result.stats, result.acceptance_rate, result.tuning
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(outputs))


class Padded(js.Struct):
    rows: jax.Array
    log_density: jax.Array

    @property
    def position(self):
        return self.rows.at[:1].get()


class Independent(js.mcmc.Kernel):
    def init(self, target, positions):
        return Padded(jnp.tile(positions, (2, 1)), js.mcmc.log_densities(target, positions))

    def noise(self, key, state):
        return js.random.normal(key, state.position.shape)

    def move(self, noise, target, state, tuning):
        return self.init(target, noise), js.mcmc.Info(jnp.ones(noise.shape[-1]), None)


def test_a_users_own_state_holds_jax_arrays():
    assert js.mcmc.sample(KEY, standard_normal, np.zeros(1), kernel=Independent()).ok
