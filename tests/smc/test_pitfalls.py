"""Filters that would be wrong and ok: behind the data, never mixing, or short of digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson
from jax.tree_util import Partial

import jaxsample as js
from benchmarks import series
from tests.helpers import KEY
from tests.smc import kalman

slow = pytest.mark.slow(optimised=False)
NOISE = np.random.default_rng(0).normal(size=(3, 200))
WALKED = NOISE[0, :40].cumsum() + NOISE[1, :40]


def walk(step, first=1.0, noise=1.0, origin=0.0, constant=0.0):
    """Its numbers are data, so that walks of one shape share a compiled program."""

    def initial(origin, sd, key):
        return origin + sd * jax.random.normal(key, jnp.shape(sd))

    def transition(sd, key, x, u):
        return x + sd * jax.random.normal(key, x.shape)

    def log_likelihood(sd, constant, y, x, u):
        return norm.logpdf(y, x, sd).sum() + constant

    return js.smc.StateSpaceModel(
        Partial(initial, origin, first),
        Partial(transition, step),
        Partial(log_likelihood, noise, constant),
        lambda to, from_, u: norm.logpdf(to, from_, step).sum(),
    )


def exact_walk(observations, step, first=1.0, noise=1.0):
    """The Kalman filter's log evidence, added over independent coordinates, and last mean."""
    mean, variance, total = 0, first**2, 0
    for y in observations:
        spread = variance + noise**2
        total -= np.sum((y - mean) ** 2 / spread + np.log(2 * np.pi * spread)) / 2
        mean, variance = (
            mean + variance / spread * (y - mean),
            variance * noise**2 / spread + step**2,
        )
    return total, mean


def jump(size):
    return np.repeat([0, size], 100)


def each_key(run, count):
    return jax.jit(lambda keys: jax.lax.map(run, keys))(jax.random.split(KEY, count))


@pytest.mark.parametrize(
    ("step", "observations"),
    [
        pytest.param(0.01, jump(3.0), id="jump"),
        pytest.param(0.01, jump(1.5) + NOISE[0], id="small jump in noise"),
        pytest.param(0.001, jump(2.0) + NOISE[0], id="nearly fixed"),
        pytest.param(0.1, jump(4.0) + NOISE[0], id="soon caught up"),
        pytest.param(0.01, 0.01 * np.arange(200) + NOISE[0], id="drift"),
        pytest.param(0.01, np.r_[np.zeros(170), np.full(30, 3.0)], id="at the end"),
        pytest.param(0.01, (jump(1.0) + NOISE).T, id="three dimensions", marks=slow),
    ],
)
def test_particles_that_fall_behind_are_reported(step, observations):
    model = walk(step, np.ones(observations.shape[1:]))
    for key in jax.random.split(KEY, 3):
        with pytest.warns(js.SamplingWarning, match="fallen behind"):
            result = js.smc.particle_filter(key, model, observations)
        assert not result.ok


def walks(count, step, shape):
    moves, noise = np.random.default_rng(0).normal(size=(2, count, *shape))
    return step * moves[..., :1].cumsum(1) + noise


def small_filters(model, datasets):
    return jax.lax.map(
        lambda row: js.smc.particle_filter(row[0], model, row[1], num_particles=1000),
        (jax.random.split(KEY, len(datasets)), datasets),
    )


@pytest.mark.slow
def test_a_jump_that_a_small_cloud_soon_catches_up_with_is_reported_or_in_the_stderr():
    datasets = walks(200, 0.3, (200, 1))[..., 0] + jump(6.0)
    runs = small_filters(walk(0.3), datasets)
    errors = runs.log_evidence - np.array([exact_walk(y, 0.3)[0] for y in datasets])
    assert np.sum(runs.ok & (abs(errors) > 4 * runs.log_evidence_stderr)) <= 6


@pytest.mark.slow
def test_a_burst_of_observations_is_no_jump():
    datasets = walks(200, 0.2, (100, 20))
    datasets[:, np.arange(100) % 50 < 40, 1:] = np.nan
    model = walk(0.2).replace(log_likelihood=lambda y, x, u: jnp.nansum(norm.logpdf(y, x)))
    assert np.sum(~small_filters(model, datasets).ok) <= 2


@slow
def test_falling_behind_is_reported_under_jit_online_and_in_a_long_series():
    observations = np.r_[np.tile(NOISE[1], 5), jump(3.0), np.full(1000, 3.0)]
    online = js.smc.ParticleFilter(walk(0.01), 1000)

    def run(key):
        def step(state, row):
            state, info = online.step(*row, state)
            return state, info.ok

        keys = jax.random.split(key, len(observations) + 1)
        return jax.lax.scan(step, online.init(keys[0]), (keys[1:], observations))[1]

    ok = np.asarray(each_key(run, 10))
    assert ok[:, :1100].all()
    assert not ok[:, 1100:1300].all(1).any()


@slow
def test_a_state_that_hardly_mixes_is_reported():
    model = js.smc.StateSpaceModel(
        lambda key: jax.random.normal(key, (2,)),
        lambda key, x, u: (
            x * jnp.array([0, 1]) + jnp.array([1, 1e-5]) * jax.random.normal(key, (2,))
        ),
        lambda y, x, u: norm.logpdf(y, x.sum(), 0.7),
    )
    with pytest.warns(js.SamplingWarning, match="few clumps"):
        js.smc.particle_filter(KEY, model, NOISE.ravel(), num_particles=2000)


@pytest.mark.slow
def test_a_large_stderr_is_the_size_of_the_error():
    noise, model = np.random.default_rng(0).normal(size=(2, 60, 300, 4)), walk(0.1, np.full(4, 0.4))
    datasets = 0.1 * noise[0].cumsum(1) + noise[1]
    runs = jax.lax.map(
        lambda row: js.smc.particle_filter(row[0], model, row[1], num_particles=300),
        (jax.random.split(KEY, len(datasets)), datasets),
    )
    errors = runs.log_evidence - np.array([exact_walk(y, 0.1, 0.4)[0] for y in datasets])
    assert runs.log_evidence_stderr.mean() > 1
    assert 0.6 < np.sqrt(np.mean((errors / runs.log_evidence_stderr)[runs.ok] ** 2)) < 1.6


@pytest.mark.parametrize(
    ("settings", "observations", "cause"),
    [
        pytest.param({"origin": 1.7e9}, 1.7e9 + WALKED, "observations holds", id="far"),
        pytest.param(
            {"origin": 3e9, "scale": 1e3},
            (3e9 + 1e3 * WALKED).astype(int),
            "observations holds",
            id="int64",
        ),
        pytest.param(
            {"origin": 1e3, "scale": 1e-4},
            1e3 + 1e-4 * WALKED,
            "lost in rounding",
            id="small moves",
        ),
        pytest.param({"constant": -1e8}, WALKED, "too large to tell", id="constant"),
        pytest.param({"constant": -3e5}, WALKED, "log evidence is about", id="smaller constant"),
    ],
)
@slow
def test_float32_is_not_the_users_problem(settings, observations, cause):
    origin, scale, constant = ({"origin": 0.0, "scale": 1.0, "constant": 0.0} | settings).values()
    result = js.smc.particle_filter(KEY, walk(scale, scale, scale, origin, constant), observations)
    log_evidence, mean = exact_walk(observations - origin, scale, scale, scale)
    assert (
        abs(result.log_evidence - 40 * constant - log_evidence) < 4 * result.log_evidence_stderr < 1
    )
    assert abs(result.mean[-1] - origin - mean) < 0.1 * scale
    assert cause in repr(result)


@pytest.mark.parametrize("dtype", [float, pytest.param(int, marks=slow)])
def test_time_stamps_run_in_float64_and_are_refused_under_jit(dtype):
    stamps = (1.7e9 + np.arange(40)[:, None] + [0, 1]).astype(dtype)
    model = walk(1.0).replace(
        transition=lambda key, x, u: x + jnp.sqrt(1.0 * u[1] - u[0]) * jax.random.normal(key)
    )
    result = js.smc.particle_filter(KEY, model, WALKED, stamps)
    assert abs(result.log_evidence - exact_walk(WALKED, 1.0)[0]) < 4 * result.log_evidence_stderr
    if dtype is float:
        with pytest.raises(ValueError, match="first time stamp"):
            jax.jit(lambda: js.smc.particle_filter(KEY, model, WALKED, stamps))()


@slow
def test_what_follows_a_float64_filter_keeps_its_digits():
    model = walk(1.0, origin=1.7e9)
    result = js.smc.particle_filter(KEY, model, 1.7e9 + WALKED, keep_particles=True)
    assert abs(js.smc.smooth(KEY, result).mean[-1] - result.mean[-1]) < 0.2
    assert len(np.unique(result.state.particles)) > 9000
    with pytest.raises(ValueError, match="enable_x64"):
        js.smc.ParticleFilter(model, 10_000).step(KEY, 1.7e9, result.state)


@slow
def test_a_likelihood_whose_terms_cancel_turns_to_float64():
    model = walk(1e-4, 1e-4).replace(
        log_likelihood=lambda y, x, u: poisson.logpmf(y, 1e8 * (1 + x))
    )
    result = js.smc.particle_filter(KEY, model, np.round(1e8 + 1e4 * WALKED))
    exact, _ = exact_walk(1e4 * WALKED, 1e4, 1e4, 1e4)
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr


def simulated(key, model, observe, num_steps, inputs=None):
    """A filter on data from its own model."""

    def step(x, row):
        move_key, seen_key = jax.random.split(row[0])
        return model.transition(move_key, x, row[1]), observe(seen_key, x)

    keys = jax.random.split(key, num_steps + 2)
    _, observations = jax.lax.scan(step, model.initial(keys[0]), (keys[2:], inputs))
    return js.smc.particle_filter(keys[1], model, observations, inputs, num_particles=1000)


def with_noise(key, x):
    return x + jax.random.normal(key, x.shape)


def switch(key, x, u):
    return jnp.where(jax.random.uniform(key) < 0.02, 1 - x, x)


REGIMES = js.smc.StateSpaceModel(
    lambda key: 1.0 * jax.random.bernoulli(key), switch, lambda y, x, u: poisson.logpmf(y, 0.1 + x)
)
HEALTHY = {
    "slow walk": lambda key: simulated(key, walk(0.01), with_noise, 300),
    "three walks": lambda key: simulated(key, walk(0.1, np.full(3, 0.5)), with_noise, 100),
    "volatility": lambda key: simulated(
        key, series.VOLATILITY, lambda key, x: jnp.exp(x / 2) * jax.random.normal(key), 200
    ),
    "regimes": lambda key: simulated(
        key, REGIMES, lambda key, x: jax.random.poisson(key, 0.1 + x), 200
    ),
    "guided": lambda key: js.smc.particle_filter(
        key, kalman.GUIDED, *kalman.series(), num_particles=1000
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_false_alarms_are_at_most_2_in_200(name):
    runs = each_key(HEALTHY[name], 200)
    assert np.sum(~runs.ok) <= 2, runs.problems
