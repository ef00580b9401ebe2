import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.diffusion.test_sample import COSINE, LINEAR, normal_denoiser
from tests.helpers import KEY, assert_count, assert_mean, assert_moments

D = js.diffusion


def test_the_schedules_follow_their_formulas():
    betas = np.linspace(1e-4, 0.02, 1000)
    np.testing.assert_allclose(LINEAR.betas, betas, rtol=1e-5)
    np.testing.assert_allclose(LINEAR.alpha_bar, np.cumprod(1 - betas), rtol=1e-5)
    curve = np.cos((np.arange(1000) / 1000 + 0.008) / 1.008 * np.pi / 2) ** 2
    np.testing.assert_allclose(COSINE.alpha_bar[:-1], curve[1:] / curve[0], rtol=1e-5)
    for length in (1, 2, 19, 10**6):
        assert 1e-5 < D.linear_schedule(length).alpha_bar[-1] < 1e-4
    for bad in ([0, 0.1], [1, 0.1], [0.1, np.nan], [], [[0.1]]):
        with pytest.raises(ValueError, match="betas must be"):
            D.schedule_from_betas(bad)


def test_half_precision_leaves_noise_at_the_first_step():
    schedule = D.schedule_from_betas(jnp.full(100, 1e-8, jnp.bfloat16))
    noisy, noise = D.add_noise(KEY, jnp.zeros(5, jnp.bfloat16), 0, schedule=schedule)
    np.testing.assert_allclose(noisy, 1e-4 * noise, rtol=0.01)


@pytest.mark.parametrize("spacing", ["log_snr", "time"])
@pytest.mark.parametrize("count", [1, 7, 90, 100])
def test_time_steps_are_distinct(count, spacing):
    for schedule in (D.linear_schedule(100), D.cosine_schedule(100)):
        times = np.asarray(D.time_steps(schedule, count, spacing=spacing))
        assert (len(times), times[0]) == (count, 99)
        assert (np.diff(times, append=-1) < 0).all()


def test_time_steps_are_even_in_log_snr_and_skip_pure_noise():
    gaps = np.diff(LINEAR.log_snr[D.time_steps(LINEAR, 10)])
    np.testing.assert_allclose(gaps, gaps[0], rtol=0.1)
    assert D.time_steps(COSINE, 10)[0] == 998


def test_the_forward_process_has_each_examples_mean_and_variance():
    times = np.tile([0, 300, 999], (100, 500, 1))
    noisy, _ = D.add_noise(KEY, np.full(times.shape, 2), times, schedule=LINEAR)
    left = np.exp(LINEAR.log_alpha_bar[[0, 300, 999]])
    assert_moments(noisy, 2 * left**0.5, np.diag(1 - left))
    traced = jax.jit(lambda t: D.add_noise(KEY, np.ones(3), t, schedule=LINEAR)[0])
    assert np.isnan(traced(np.array([5, 1000, -1]))).tolist() == [False, True, True]
    with pytest.raises(ValueError, match="one for each example"):
        D.add_noise(KEY, np.ones((3, 2)), [1, 2], schedule=LINEAR)


@pytest.mark.parametrize("prediction", ["noise", "data", "v"])
def test_the_exact_denoiser_has_the_least_loss(prediction):
    data = 5 + np.random.default_rng(0).standard_normal((50_000, 2))

    def losses(mean):
        denoiser = normal_denoiser(COSINE, mean, prediction=prediction)
        return D.loss(KEY, denoiser, data, schedule=COSINE, prediction=prediction)

    left = COSINE.alpha_bar.mean()
    values, slopes = jax.jvp(losses, (5.0,), (1.0,))
    assert_mean(values[:, None], {"noise": left, "data": 1 - left, "v": 1}[prediction])
    assert_mean(slopes[:, None], 0)


def test_conditions_are_dropped_at_their_rate():
    options = {"condition": np.zeros(10_000, int), "null_condition": 3, "prediction": "data"}
    losses = D.loss(KEY, lambda x, t, c: 1.0 * c, np.zeros(10_000), schedule=LINEAR, t=5, **options)
    assert np.isin(losses, (0, 9)).all()
    assert_count(np.sum(losses == 9), 10_000, 0.1)
