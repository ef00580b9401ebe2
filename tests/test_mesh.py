"""On four simulated devices."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsample as js
from jaxsample._core.parallel.devices import as_devices
from jaxsample.mcmc._driver import programs
from jaxsample.smc._cloud import pick_across
from tests import hard_targets
from tests.helpers import KEY, assert_mean, assert_moments, collectives, compilations
from tests.smc import kalman

MEAN, COVARIANCE = np.array([1.0, -2.0]), np.array([[1.0, 1.2], [1.2, 4.0]])
NORMAL = dist.MultivariateNormal(MEAN, COVARIANCE)
PRECISION = np.linalg.inv(COVARIANCE)


def log_density(position):
    offset = position["x"] - MEAN
    return -offset @ PRECISION @ offset / 2


def sample(mesh, key=KEY, **settings):
    return js.mcmc.sample(key, log_density, {"x": np.zeros(2)}, mesh=mesh, **settings)


def assert_split(array):
    assert {shard.data.shape[0] for shard in array.addressable_shards} == {len(array) // 4}


def assert_near(value, stderr, exact):
    assert np.all(abs(value - exact) < 4.2 * stderr), f"{value} +- {stderr}, against {exact}"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow(optimised=False))


@pytest.mark.parametrize(
    "kernel",
    [
        js.mcmc.HMC(),
        slow(js.mcmc.Stretch()),
        slow(
            js.mcmc.MetropolisHastings(lambda key, x: {"x": x["x"] + jax.random.normal(key, (2,))})
        ),
        slow(js.mcmc.Gibbs({"x": js.mcmc.RandomWalk()})),
        slow(js.mcmc.ParallelTempering({"x": hard_targets.wide(2, 4.0)}, js.mcmc.RandomWalk(), 4)),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_chains_are_right_and_distinct_and_their_steps_exchange_nothing(mesh, kernel, monkeypatch):
    draw, calls = programs.draw, []

    def watched(*arguments):
        calls.append(jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, arguments))
        return draw(*arguments)

    monkeypatch.setattr(programs, "draw", watched)
    with compilations() as compiled:
        result = sample(mesh, kernel=kernel)
    assert compiled.count("jit(warm_up)") == compiled.count("jit(draw)") == 1
    assert collectives(draw, *calls[0]) == []
    draws = result.draws["x"]
    assert_split(draws)
    by_group = np.asarray(draws).reshape(-1, result.num_groups, *draws.shape[1:]).swapaxes(0, 1)
    assert_moments(by_group.reshape(result.num_groups, -1, 2), MEAN, COVARIANCE)
    # Chains at the same place on two devices share a start, so shared noise would tie them.
    correlations = np.corrcoef(np.diff(draws[:: len(draws) // 64, :, 0])) - np.eye(64)
    assert abs(correlations).max() < 0.5


@pytest.mark.slow(optimised=False)
def test_tuning_and_the_verdict_see_every_device(mesh):
    def two_modes(x):
        return jnp.logaddexp(-(x**2) / 2, -((x - 50) ** 2) / 2)

    starts = np.where(np.arange(64) < 63, 0.0, 50.0)
    with pytest.warns(js.SamplingWarning, match="1 of the chains are stuck"):
        result = js.mcmc.sample(KEY, two_modes, starts=starts, mesh=mesh, store="moments")
    assert len(np.unique(result.tuning.step_size)) == 1


@pytest.mark.slow(optimised=False)
def test_a_device_whose_chains_all_straggle_gets_others(mesh):
    def with_a_trap(x):
        return jnp.logaddexp(-(x**2) / 2, -((x - 50) ** 2) / 2 - 100)

    starts = np.where(np.arange(64) < 48, 0.0, 50.0)
    result = js.mcmc.sample(KEY, with_a_trap, starts=starts, mesh=mesh, store="moments")
    assert_near(result.moments.mean, result.moments.mcse, 0)


@pytest.mark.slow(optimised=False)
def test_a_split_run_resumes_bit_for_bit_and_on_other_devices(mesh, tmp_path):
    sizes = {"kernel": js.mcmc.RandomWalk(), "num_warmup": 1000, "thin": 10}
    first = sample(mesh, checkpoint=tmp_path, num_draws=100, **sizes)
    second = sample(mesh, checkpoint=tmp_path, num_draws=200, **sizes).draws["x"]
    assert_split(second)
    np.testing.assert_array_equal(second, sample(mesh, num_draws=200, **sizes).draws["x"])
    third = sample(None, checkpoint=tmp_path, num_draws=400, **sizes).draws["x"]
    np.testing.assert_array_equal(third[:, :100], first.draws["x"])
    assert_moments(third, MEAN, COVARIANCE)


@pytest.mark.slow(optimised=False)
def test_it_works_inside_a_mesh_that_the_caller_has_set(mesh):
    kernel = js.mcmc.RandomWalk(2.0)
    with jax.set_mesh(mesh):
        result = js.mcmc.sample(KEY, dist.Normal(jnp.ones(()), 1), kernel=kernel, mesh=mesh)
        assert_mean(result.draws - jnp.ones(()), 0)
        y = jnp.zeros(3)
        with pytest.raises(ValueError, match="must not be on a mesh already"):
            js.mcmc.sample(KEY, lambda x: dist.Normal(x).log_prob(y).sum(), 0.0, mesh=mesh)


@pytest.mark.slow(optimised=False)
def test_tempering_finds_the_evidence(mesh):
    result = js.smc.temper(KEY, js.from_numpyro(hard_targets.conjugate_regression), mesh=mesh)
    assert_near(
        result.log_evidence, result.log_evidence_stderr, hard_targets.REGRESSION_LOG_EVIDENCE
    )
    weights = result.samples["weights"]
    assert_split(weights)
    assert_mean(np.asarray(weights).reshape(40, -1, 3), hard_targets.REGRESSION_MEAN)
    assert len(np.unique(weights, axis=0)) > 0.95 * len(weights)


@pytest.mark.slow(optimised=False)
def test_a_filter_matches_kalman_and_its_smoother_runs(mesh):
    y, u = kalman.series()
    exact = kalman.exact(y, u)

    def run(key, **settings):
        return js.smc.particle_filter(
            key, kalman.MODEL, y, u, num_particles=4000, mesh=mesh, **settings
        )

    runs = jax.device_get([run(key) for key in jax.random.split(KEY, 40)])
    assert_mean([[np.exp(one.log_evidence - exact.log_evidence)] for one in runs], 1)
    assert_mean([[one.mean["cart"]] for one in runs], exact.filtered[0])
    result = run(KEY, keep_particles=True)
    assert_split(result.state.particles["cart"])
    assert len(np.unique(result.state.particles["cart"], axis=0)) == 4000
    assert js.smc.smooth(KEY, result).ok


def test_particles_are_picked_from_any_device_with_their_gradient(mesh):
    values, devices = np.arange(24.0).reshape(2, 12), as_devices(mesh)
    indices = np.random.default_rng(0).integers(0, 12, 12)
    pick = jax.jit(lambda values: pick_across(devices, values, jnp.asarray(indices)))
    np.testing.assert_array_equal(pick(values), values[:, indices])
    slopes = jax.grad(lambda values: pick(values).sum())(values)
    np.testing.assert_array_equal(slopes[0], np.bincount(indices, minlength=12))


ESTIMATES = {
    "integrate": (lambda **k: js.estimate.integrate(KEY, jnp.sin, 0, np.pi, 600_001, **k), 2),
    "to a tolerance": (
        lambda **k: js.estimate.integrate(
            KEY, jnp.sin, 0, np.pi, 10**9, "sobol", tolerance=1e-5, **k
        ),
        2,
    ),
    "latin_hypercube": (
        lambda **k: js.estimate.integrate(KEY, jnp.sin, 0, np.pi, 5000, "latin_hypercube", **k),
        2,
    ),
    "expectation": (lambda **k: js.estimate.expectation(KEY, lambda x: x, NORMAL, 5000, **k), MEAN),
    "importance": (
        lambda **k: js.estimate.importance(
            KEY, lambda x: x, NORMAL.log_prob, hard_targets.wide(2, 4.0), 600_001, **k
        ),
        MEAN,
    ),
    "smoothed": (
        lambda **k: js.estimate.importance(
            KEY, lambda x: x, NORMAL, hard_targets.wide(2, 4.0), 5001, smooth=True, **k
        ),
        MEAN,
    ),
    "stratified": (
        lambda **k: js.estimate.stratified(
            KEY, jnp.square, [dist.Normal(), dist.Normal(0, 3)], [0.5, 0.5], 9001, "neyman", **k
        ),
        5,
    ),
}


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("name", ESTIMATES)
def test_estimates_are_right(mesh, name):
    estimate, exact = ESTIMATES[name]
    result = estimate(mesh=jax.devices()[:3])
    assert_near(result.value, result.stderr, exact)
    assert result.num_samples < 10**6
    if result.num_samples == 600_001:
        # With blocks to spare, the draws are those of one device.
        alone = estimate()
        np.testing.assert_allclose(result.value, alone.value, rtol=1e-6)
        np.testing.assert_allclose(result.stderr, alone.stderr, rtol=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_poses_stay_on_their_devices_with_noise_of_their_own(mesh, kind):
    rows = NamedSharding(jax.make_mesh((4,), ("robots",), (kind,)), PartitionSpec("robots"))
    poses = jax.device_put(np.zeros((4000, 3), "f"), rows)

    def propagate(poses):
        return js.robotics.propagate(KEY, js.robotics.ArcMotion(0.1, 0.1), poses, [[1.0, 0.5]] * 4)

    moved = propagate(poses)
    assert_split(moved)
    assert len(np.unique(moved, axis=0)) == 4000
    assert_mean(np.asarray(moved)[:, 2:], 2)
    assert collectives(propagate, poses) == []


@pytest.mark.slow(optimised=False)
def test_split_programs_lower_for_accelerators(mesh):
    y, u = kalman.series()

    def run(key):
        return (
            sample(mesh, key, store="moments").moments.mean,
            js.smc.temper(key, NORMAL, lambda x: -x @ x, mesh=mesh).samples,
            js.smc.particle_filter(key, kalman.MODEL, y, u, mesh=mesh).log_evidence,
            js.estimate.integrate(key, jnp.sin, 0, 1, 10**6, mesh=mesh).value,
            js.experiments.sweep(key, lambda y: dist.Normal(y), y, mesh=mesh).draws,
        )

    assert jax.export.export(jax.jit(run), platforms=("cuda", "tpu"))(KEY).nr_devices == 4


def test_sizes_that_do_not_divide_and_bad_meshes_are_refused(mesh):
    with pytest.raises(ValueError, match=r"num_chains is 10, .* 4 devices .* Use 12"):
        sample(mesh, num_chains=10)
    with pytest.raises(ValueError, match="On each of the 4 devices: Stretch needs"):
        sample(mesh, kernel=js.mcmc.Stretch(), num_chains=16)
    with pytest.raises(ValueError, match="num_particles is 101"):
        js.smc.ParticleFilter(kalman.MODEL, 101, mesh=mesh)
    with pytest.raises(TypeError, match="list of devices"):
        sample(4)
    with pytest.raises(ValueError, match="twice"):
        sample(jax.devices()[:1] * 2)
