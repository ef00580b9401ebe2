"""What every public sampler promises. A new sampler adds one entry to SAMPLERS."""

import types
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxsample as js
from tests.helpers import KEY, assert_mean, compilations

SHAPE = (64, 500)
SIZES = {"num_chains": SHAPE[0], "num_draws": SHAPE[1]}
NORMAL, WIDE = dist.Normal(0.0, 1.0), dist.Normal(0.0, 5.0)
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
        result = js.mcmc.sample(key, shifted_normal, 0.0, kernel=kernel(), **SIZES)
        return jnp.where(result.ok, result.draws, jnp.nan)

    return Sampler(run)


def swept(key, shift):
    captured.shift, kernel = shift, js.mcmc.RandomWalk(2.4)
    sizes = {"num_chains": SHAPE[0] // 2, "num_draws": SHAPE[1]}
    fits = js.experiments.sweep(
        key, lambda y: lambda x: shifted_normal(x - y), np.zeros(2), 0.0, kernel=kernel, **sizes
    )
    return fits.draws.reshape(SHAPE)


def enumerated(key, shift):
    captured.shift, kernel = shift, js.mcmc.Enumeration(np.arange(-9, 15))
    draws = js.mcmc.sample(key, shifted_normal, 0, kernel=kernel, **SIZES).draws
    return draws.astype(jnp.result_type(shift))


def blocked(key, shift):
    captured.shift, kernel = shift, js.mcmc.Gibbs({"x": draw_x, "y": js.mcmc.RandomWalk()})
    init = {"x": 0.0, "y": 0.0}
    return js.mcmc.sample(key, two_normals, init, kernel=kernel, **SIZES).draws["x"]


def draw_x(key, position):
    return captured.shift + jax.random.normal(key)


def two_normals(position):
    return shifted_normal(position["x"]) + shifted_normal(position["y"])


def tempered(key):
    result = js.smc.temper(key, WIDE, over_wide, num_particles=200, kernel=js.mcmc.RandomWalk())
    return types.SimpleNamespace(value=result.samples.mean())


def over_wide(x):
    return shifted_normal(x) - WIDE.log_prob(x)


def inverted(key, shift):
    captured.shift = shift
    return js.direct.inverse_cdf(key, lambda u: u + captured.shift, SHAPE)


def correlated(key, shape):
    return js.direct.multivariate_normal(key, np.zeros(2), [[1, 0.5], [0.5, 1]], shape)[..., 1]


def tabulated(key, shift):
    captured.shift = shift
    return js.direct.from_density(shifted_normal, -9, 14, num_cells=4096).sample(key, SHAPE)


def rejected(key, shift):
    captured.shift = shift
    samples = js.direct.rejection(
        key, shifted_normal, dist.Cauchy(0.0, 3.0), SHAPE[0] * SHAPE[1]
    ).samples
    return samples.reshape(SHAPE)


def point_sets(function):
    def run(key, shift):
        return (
            jax.vmap(lambda key: function(key, SHAPE[1])[:, 0])(jax.random.split(key, SHAPE[0]))
            + shift
        )

    return Sampler(run, 0.5)


def estimates(estimate):
    """Each row is one estimate of the same mean, repeated."""

    def run(key, shift):
        captured.shift = shift
        values = jax.vmap(lambda key: estimate(key).value)(jax.random.split(key, SHAPE[0]))
        return jnp.broadcast_to(values[:, None], SHAPE)

    return Sampler(run)


def shifted_waves(x):
    return jnp.sin(5 * x) + captured.shift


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


class Sliding(js.robotics.Motion):
    CONTROLS: ClassVar = ("distance",)
    NUM_NOISES: ClassVar = 1

    def change(self, pose, control, noise):
        return captured.shift + noise[0], 0, 0


def propagated(key, shift):
    captured.shift = shift
    poses = js.robotics.propagate(key, Sliding(), np.zeros((SHAPE[0] * SHAPE[1], 3)), [[0]])
    return poses[:, 0].reshape(SHAPE)


class Ruler(js.robotics.Sensor):
    def log_likelihood(self, observation, pose):
        return shifted_normal(pose[0] - observation)

    def fit(self, observation, pose):
        return 1.0 + observation

    def random_pose(self, key):
        return jnp.array([captured.shift + jax.random.uniform(key, minval=-5, maxval=5), 0, 0])


def localized(key):
    track = js.robotics.localize(key, Sliding(), Ruler(), [[0]], [0.0], num_particles=50)
    return types.SimpleNamespace(value=track.poses[0, 0])


RENEWING = js.smc.StateSpaceModel(
    lambda key: captured.shift + jax.random.normal(key),
    lambda key, x, u: captured.shift + jax.random.normal(key),
    lambda y, x, u: shifted_normal(x),
    lambda to, from_, u: shifted_normal(to),
)


def smoothed(key, shift):
    captured.shift = shift
    keys = jax.random.split(key)
    filtered = js.smc.particle_filter(
        keys[0], RENEWING, np.zeros(SHAPE[0]), num_particles=1000, keep_particles=True
    )
    return js.smc.smooth(keys[1], filtered, SHAPE[1], num_candidates=4).paths.T


def steered(key, shift):
    captured.shift = shift
    controller = js.control.CEM(
        lambda x, u, t: x, lambda x, u, t: -shifted_normal(u), noise=3.0, num_rollouts=64
    )
    controls = js.control.simulate(key, controller, 0.0, [0.0], SHAPE[0]).controls
    return jnp.broadcast_to(controls[:, None], SHAPE)


def minimized(key):
    found = js.control.minimize(key, lambda x: -shifted_normal(x), 1.0, tolerance=1e-3)
    return types.SimpleNamespace(value=found.x)


def shifted_normal(x):
    # The same function object on every call, reading a global that changes.
    return -0.5 * (x - captured.shift) ** 2


def one_hots(draw):
    return noise(lambda key, shape: draw(key, jnp.zeros((*shape, 2)), 0.5)[..., 0], 0.5)


def scored(key):
    estimator = js.gradients.ScoreFunction()
    value = js.gradients.expectation(key, shifted_waves, NORMAL, estimator, num_samples=50)
    return types.SimpleNamespace(value=value)


def bounded(bound):
    def run(key):
        value = bound(key, shifted_waves, NORMAL, NORMAL, num_samples=1)
        return types.SimpleNamespace(value=value)

    return estimates(run)


SCHEDULE = js.diffusion.cosine_schedule(50)


def denoised(key, shift):
    def denoiser(x, t):
        signal, sd = SCHEDULE.scales(t)
        return sd * (x - signal * captured.shift)

    captured.shift, solver = shift, js.diffusion.DDPM()
    return js.diffusion.sample(key, denoiser, SHAPE[1], SHAPE[0], schedule=SCHEDULE, solver=solver)


SAMPLERS = {
    "uniform": noise(js.random.uniform, 0.5),
    "normal": noise(js.random.normal, 0.0),
    "exponential": noise(js.random.exponential, 1.0),
    "gumbel": noise(js.random.gumbel, np.euler_gamma),
    "integers": noise(lambda key, shape: js.random.integers(key, 0, 7, shape), 3.0),
    "bernoulli": noise(lambda key, shape: js.random.bernoulli(key, 0.2, shape), 0.2),
    "inverse_cdf": Sampler(inverted, 0.5),
    "direct.exponential": noise(lambda key, shape: js.direct.exponential(key, 2.0, shape), 0.5),
    "cauchy": noise(lambda key, shape: jnp.arctan(js.direct.cauchy(key, shape=shape)), 0.0),
    "box_muller": noise(js.direct.box_muller, 0.0),
    "multivariate_normal": noise(correlated, 0.0),
    "truncated_normal": Sampler(
        lambda key, shift: js.direct.truncated_normal(key, shift - 1, shift + 1, SHAPE, loc=shift)
    ),
    "categorical": noise(lambda key, shape: js.direct.categorical(key, np.zeros(5), shape), 2.0),
    "gumbel_max": noise(lambda key, shape: js.direct.gumbel_max(key, np.zeros(5), shape), 2.0),
    "alias_table": noise(
        lambda key, shape: js.direct.alias_table(np.zeros(5)).sample(key, shape), 2.0
    ),
    "without_replacement": noise(
        lambda key, shape: js.direct.without_replacement(key, np.zeros((shape[0], 1001)), shape[1]),
        500.0,
    ),
    "resample": noise(
        lambda key, shape: (
            js.weights.resample(key, np.zeros((shape[0], 1001)), num_samples=shape[1]).indices
        ),
        500.0,
    ),
    "from_density": Sampler(tabulated),
    "rejection": Sampler(rejected),
    "qmc.stratified": point_sets(js.qmc.stratified),
    "latin_hypercube": point_sets(js.qmc.latin_hypercube),
    "sobol": point_sets(js.qmc.sobol),
    "integrate": estimates(lambda key: js.estimate.integrate(key, shifted_waves, -0.5, 0.5, 500)),
    "expectation": estimates(lambda key: js.estimate.expectation(key, shifted_waves, NORMAL, 500)),
    "importance": estimates(
        lambda key: js.estimate.importance(key, shifted_waves, NORMAL, NORMAL, 500)
    ),
    "estimate.stratified": estimates(
        lambda key: js.estimate.stratified(key, shifted_waves, [NORMAL] * 2, [0.5, 0.5], 500)
    ),
    "decoding.sample": tokens(lambda key, x: js.decoding.sample(key, x, top_p=0.9).tokens),
    "decoding.verify": tokens(verified),
    "decoding.generate": tokens(generated),
    "propagate": Sampler(propagated),
    "localize": estimates(localized),
    "particle_filter and smooth": Sampler(smoothed),
    "control.simulate": Sampler(steered),
    "control.minimize": estimates(minimized),
    "gaussian": Sampler(lambda key, shift: js.gradients.gaussian(key, shift, np.zeros(SHAPE))),
    "multivariate_gaussian": noise(
        lambda key, shape: js.gradients.multivariate_gaussian(key, np.zeros(shape), np.eye(500)), 0
    ),
    "pathwise": Sampler(
        lambda key, shift: js.gradients.pathwise(key, dist.Laplace(shift, np.ones(SHAPE)))
    ),
    "gumbel_softmax": one_hots(js.gradients.gumbel_softmax),
    "reinmax": one_hots(js.gradients.reinmax),
    "gumbel_rao": one_hots(js.gradients.gumbel_rao),
    "relaxed_bernoulli": one_hots(js.gradients.relaxed_bernoulli),
    "gradients.expectation": estimates(scored),
    "elbo": bounded(js.gradients.elbo),
    "importance_weighted_bound": bounded(js.gradients.importance_weighted_bound),
    "diffusion.sample": Sampler(denoised),
    "HMC": chains(js.mcmc.HMC),
    "RandomWalk": chains(js.mcmc.RandomWalk),
    "MetropolisHastings": chains(
        lambda: js.mcmc.MetropolisHastings(lambda key, x: x + 2 * jax.random.normal(key))
    ),
    "Gibbs": Sampler(blocked),
    "Enumeration": Sampler(enumerated),
    "Stretch": chains(js.mcmc.Stretch),
    "ParallelTempering": chains(lambda: js.mcmc.ParallelTempering(WIDE, js.mcmc.RandomWalk(), 4)),
    "temper": estimates(tempered),
    "sweep": Sampler(swept),
}


# With `--dist loadgroup`, a sampler's tests share their programs.
@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SAMPLERS]
)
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


@pytest.mark.slow
@pytest.mark.full_compiler
def test_a_plain_call_with_the_compiler_as_users_have_it(sampler):
    assert_mean(sampler.run(KEY, jnp.zeros(())), sampler.mean)


@pytest.mark.slow(optimised=False)
def test_under_jit_and_vmap(sampler):
    shifts = jnp.array([0.0, 5.0])
    draws = jax.jit(jax.vmap(sampler.run))(jax.random.split(KEY), shifts)
    assert_mean(jnp.moveaxis(draws, 0, -1), sampler.mean + shifts)


@pytest.mark.slow(optimised=False)
def test_in_float64(sampler):
    with jax.enable_x64():
        draws = sampler.run(KEY, jnp.zeros((), np.float64))
    assert draws.dtype == np.float64
    assert_mean(draws, sampler.mean)


@pytest.mark.skipif("not config.option.accelerator", reason="it would export the CPU's program")
def test_lowers_for_accelerators(sampler):
    # Export also refuses host callbacks.
    exported = jax.export.export(jax.jit(sampler.run), platforms=("cuda", "tpu"))(KEY, 0.0)
    assert exported.out_avals[0].shape == SHAPE
