import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from benchmarks import mixture
from tests.helpers import KEY, assert_follows, compilations

pytestmark = pytest.mark.optimised

D = js.diffusion
LINEAR, COSINE = D.linear_schedule(1000), D.cosine_schedule(1000)


def normal_denoiser(schedule, mean=5.0, spread=1.0, prediction="noise"):
    """For normal data. A condition takes the place of the mean."""

    def denoiser(x, t, mean=mean):
        signal, sd = schedule.scales(t)
        pull = (x - signal * mean) / ((signal * spread) ** 2 + sd**2)
        noise, data = sd * pull, mean + signal * spread**2 * pull
        return {"noise": noise, "data": data, "v": signal * noise - sd * data}[prediction]

    return denoiser


def flow(x, schedule, t, mean, spread):
    """Where the probability flow takes x, for normal data."""
    left = np.exp(schedule.log_alpha_bar[t])
    return mean + spread * (x - left**0.5 * mean) / (left * spread**2 + 1 - left) ** 0.5


@pytest.mark.parametrize("schedule", [LINEAR, COSINE], ids=["linear", "cosine"])
@pytest.mark.parametrize("solver", [D.DDPM(), D.DDPM("beta"), D.DDIM(), D.DDIM(0.5), None])
def test_every_solver_recovers_a_mixture(solver, schedule):
    denoiser = mixture.exact_denoiser(schedule)
    # DDIM's default of 200 steps moves a mean by three of these standard errors.
    settings = {"solver": solver, "num_steps": 1000 if isinstance(solver, D.DDIM) else None}
    samples = D.sample(KEY, denoiser, 2, 20_000, schedule=schedule, **settings, progress=False)
    # Four standard errors, and 2% for the steps' own error in the spreads.
    assert np.less(mixture.errors(samples), (0.015, 0.03, 0.065)).all()


@pytest.mark.parametrize(("solver", "order"), [(D.DDIM(), 1), (D.DPMSolver(), 2)])
def test_the_order_of_convergence(solver, order):
    start, counts = np.linspace(-2, 2, 9), np.array([10, 20, 40, 80, 160])
    options = {"schedule": LINEAR, "solver": solver, "start": start}
    errors = [
        D.sample(KEY, normal_denoiser(LINEAR), (), 9, num_steps=int(count), **options)
        - flow(start, LINEAR, 999, 5, 1)
        for count in counts
    ]
    slope = np.polyfit(np.log(counts), np.log(np.abs(errors).max(1)), 1)[0]
    assert abs(slope + order) < 0.2


@pytest.mark.parametrize("length", [10, 100, 4000])
def test_the_linear_schedule_reaches_noise_at_any_length(length):
    schedule = D.linear_schedule(length)
    samples = D.sample(
        KEY, normal_denoiser(schedule), (), 20_000, schedule=schedule, solver=D.DDPM()
    )
    assert abs(samples.mean() - 5) < 0.03


def test_a_schedule_that_does_not_reach_noise_warns():
    schedule = D.schedule_from_betas(np.linspace(1e-4, 0.02, 100))
    with pytest.warns(js.SamplingWarning, match="pulled toward zero"):
        jax.jit(lambda: D.sample(KEY, normal_denoiser(schedule), (), 9, schedule=schedule))()


@pytest.mark.parametrize("prediction", ["noise", "data", "v"])
def test_each_prediction_follows_the_flow_from_a_given_start(prediction):
    start = np.linspace(-2, 4, 60).reshape(3, 4, 5)
    denoiser = normal_denoiser(COSINE, 2.0, 0.5, prediction)
    options = {"schedule": COSINE, "prediction": prediction, "start": start, "batch_size": 2}
    for times in ({"start_time": 400}, {"times": np.arange(400, -1, -5)}):
        samples = D.sample(KEY, denoiser, (4, 5), 3, **options, **times)
        np.testing.assert_allclose(samples, flow(start, COSINE, 400, 2, 0.5), atol=0.01)


def test_a_schedule_may_end_with_no_signal():
    schedule = D.schedule_from_betas([*np.linspace(1e-3, 0.03, 199), 1])
    denoiser = normal_denoiser(schedule, prediction="v")
    samples = D.sample(KEY, denoiser, (), 1000, schedule=schedule, prediction="v")
    assert abs(samples.mean() - 5) < 0.13
    with pytest.raises(js.SamplingError, match='predict "v"'):
        D.sample(KEY, normal_denoiser(schedule), (), 1000, schedule=schedule)


def test_each_sample_has_its_own_condition_and_guidance():
    means, weights = np.float32([1, 2, 3, 4, 5]), np.float32([0, 1, 2, 3, -1])
    denoiser, start = normal_denoiser(LINEAR), np.zeros((5, 2))
    options = {"schedule": LINEAR, "start": start, "batch_size": 2, "condition": means.tolist()}
    for guided, centres in (
        ({}, means),
        ({"guidance": weights, "null_condition": 1}, 1 + weights * (means - 1)),
    ):
        samples = D.sample(KEY, denoiser, 2, 5, **options, **guided)
        np.testing.assert_allclose(
            samples, flow(start, LINEAR, 999, centres[:, None], 1), atol=2e-3
        )


def test_tiles_get_their_own_noise_and_nothing_is_clipped_unless_asked():
    options = {"schedule": LINEAR, "solver": D.DDPM("beta"), "batch_size": 1000}
    samples = D.sample(KEY, normal_denoiser(LINEAR), (), 4001, **options)
    assert_follows(samples, stats.norm(5))
    assert abs(np.corrcoef(samples[:801], samples[801:1602])[0, 1]) < 0.14
    clipped = D.sample(KEY, normal_denoiser(LINEAR), (), 4001, clip=(-1, 5), **options)
    assert clipped.max() <= 5


def test_a_users_own_loop_gives_the_same_samples():
    denoiser, solver, start = mixture.exact_denoiser(LINEAR), D.DPMSolver(), np.eye(2)
    times, state = D.time_steps(LINEAR, 8).tolist(), solver.init(start)
    for t, next_t in zip(times, [*times[1:], -1], strict=True):
        output = jax.vmap(denoiser, (0, None))(state.x, t)
        state, _ = solver.step(KEY, output, t, next_t, state, schedule=LINEAR)
    samples = D.sample(KEY, denoiser, 2, 2, schedule=LINEAR, num_steps=8, start=start)
    np.testing.assert_allclose(state.x, samples, atol=1e-4)


def test_samples_are_differentiable_in_the_denoiser_with_a_traced_schedule():
    def mean_sample(mean, schedule):
        denoiser = normal_denoiser(schedule, mean)
        return D.sample(KEY, denoiser, (), 10, schedule=schedule, batch_size=4).mean()

    slope = jax.jit(jax.grad(mean_sample))(1.0, LINEAR)
    np.testing.assert_allclose(slope, 1 - LINEAR.alpha_bar[-1] ** 0.5, atol=1e-3)


@pytest.mark.parametrize("solver", [D.DPMSolver(), D.DDPM()])
def test_the_gradient_in_the_schedule_matches_differences(solver):
    @jax.jit
    @jax.value_and_grad
    def spread(scale):
        schedule = D.schedule_from_betas(scale * jnp.linspace(1e-3, 0.2, 100))
        options = {"schedule": schedule, "solver": solver, "times": [99, 60, 30, 10, 2]}
        return D.sample(KEY, normal_denoiser(schedule, 2, 0.5), 2, 50, **options).std()

    difference = (spread(1.02)[0] - spread(0.98)[0]) / 0.04
    np.testing.assert_allclose(spread(1.0)[1], difference, rtol=0.02, atol=1e-4)


def test_a_new_eta_or_schedule_compiles_nothing():
    def run(schedule, eta, **options):
        denoiser = normal_denoiser(schedule)
        D.sample(KEY, denoiser, (), 7, schedule=schedule, solver=D.DDIM(eta), **options)

    run(LINEAR, 0, start=0.0, start_time=500)
    with compilations() as compiled:
        run(COSINE, 0.3, start=1.0, start_time=700)
    assert compiled == []


def test_samples_that_are_not_finite_are_reported_even_when_clipped():
    def run(start):
        options = {"schedule": LINEAR, "start": start, "clip": (-1, 1), "num_steps": 1}
        return D.sample(KEY, lambda x, t: 1 / x, 2, 2, **options)

    start = np.float32([[0, 1], [1, 1]])
    with pytest.raises(js.SamplingError, match="1 samples are not finite"):
        run(start)
    assert np.isnan(jax.jit(run)(start)).tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_steps": 1001}, "num_steps must be at most 1,000"),
        ({"times": [10, 10]}, "must fall"),
        ({"times": [1000, 10]}, "from 0 to 999"),
        ({"times": [0.9, 0.1]}, "must be integers"),
        ({"times": [999], "num_steps": 1}, "leave them out"),
        ({"solver": "ddim"}, "solver must be"),
        ({"schedule": np.ones(9)}, "schedule must be"),
        ({"prediction": "epsilon"}, "prediction must be one of"),
        ({"guidance": 2.0}, "go together"),
        ({"condition": np.zeros(2)}, "a row for each of the 3"),
        ({"condition": np.arange(3), "null_condition": 0.5}, "like one row"),
        ({"condition": np.zeros(3, np.uint8), "null_condition": -1}, "uint8 cannot hold"),
        ({"start": np.zeros(3)}, "start, of shape"),
        ({"clip": True}, "clip must be"),
        ({"denoiser": lambda x, t: jnp.sum(x)}, "must return a prediction like"),
        ({"num_samples": 10**12}, "GB are free"),
    ],
)
def test_bad_arguments_are_named(options, message):
    arguments = {"denoiser": lambda x, t: x, "shape": 2, "num_samples": 3, "schedule": LINEAR}
    with pytest.raises((ValueError, TypeError), match=message):
        D.sample(KEY, **arguments | options)


def test_data_far_from_zero_are_right_or_reported():
    denoiser, options = normal_denoiser(LINEAR, mean=100.0), {"schedule": LINEAR}
    with pytest.warns(js.SamplingWarning, match="pulls the samples 0.6. sds"):
        samples = D.sample(KEY, denoiser, (), 2000, **options)
    assert samples.mean() < 99.5
    assert_follows(D.sample(KEY, denoiser, (), 2000, solver=D.DDPM(), **options), stats.norm(100))
    # An untrained network's samples are huge, but for its own reasons.
    D.sample(KEY, lambda x, t: jnp.ones_like(x), (), 2000, **options)
