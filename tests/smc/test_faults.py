import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxsample as js
from tests.helpers import KEY

BOUNDED, INFINITE, SOME_NANS, EXPLODES = range(1, 5)


def transition(key, x, mode):
    return jnp.where((mode == EXPLODES) & (x > 0), jnp.inf, x + 0.1 * jax.random.normal(key))


def log_likelihood(y, x, mode):
    """One model for every fault, chosen by the input, so that it compiles once."""
    normal = -0.5 * ((y - x) ** 2).sum()
    return jnp.select(
        [mode == BOUNDED, mode == INFINITE, mode == SOME_NANS, mode == EXPLODES],
        [jnp.log(1.0 * (abs(y[0] - x) < 1)), jnp.inf, jnp.log(x), 0.0],
        normal,
    )


MODEL = js.smc.StateSpaceModel(dist.Normal(0.0, 1.0), transition, log_likelihood)


def with_step_3(y, mode):
    observations, modes = np.zeros((6, 2)), np.zeros(6, int)
    observations[3], modes[3] = y, mode
    return observations, modes


@pytest.mark.parametrize(
    ("y", "mode", "message"),
    [
        (50, BOUNDED, "No particle can explain"),
        (np.inf, 0, "No particle can explain"),
        ([0, np.nan], 0, "only when all of it is NaN"),
        (0, INFINITE, r"\+inf"),
    ],
)
def test_an_invalid_step_is_named(y, mode, message):
    with pytest.raises(js.SamplingError, match=f"^At step 3: .*{message}[^\n]*$"):
        js.smc.particle_filter(KEY, MODEL, *with_step_3(y, mode))


@pytest.mark.parametrize(
    ("y", "mode", "message"),
    [
        (40, 0, "Almost no particle can explain"),
        (1e12, 0, "No particle can explain"),
        (0, SOME_NANS, "were NaN"),
        (0, EXPLODES, "NaN or inf"),
    ],
)
def test_a_doubtful_step_is_named(y, mode, message):
    with pytest.warns(js.SamplingWarning, match=f"At step 3 .*{message}"):
        result = js.smc.particle_filter(KEY, MODEL, *with_step_3(y, mode))
    assert not result.ok
    # Particles that have lost their weight no longer count, whatever they hold.
    assert np.isfinite(result.mean[4:]).all()


@pytest.mark.slow(optimised=False)
def test_under_vmap_a_run_fails_alone_and_from_its_step():
    batch = jax.tree.map(lambda *rows: np.stack(rows), with_step_3(0, 0), with_step_3(50, BOUNDED))
    runs = jax.vmap(lambda y, u: js.smc.particle_filter(KEY, MODEL, y, u))(*batch)
    assert runs.ok.tolist() == [True, False]
    assert np.isnan(runs.log_evidence).tolist() == [False, True]
    assert np.isnan(runs.mean[1]).tolist() == [False] * 3 + [True] * 3
    assert runs.problems[0].startswith("Run [1]: At step 3")


def test_an_online_step_reports_and_does_not_raise():
    online = js.smc.ParticleFilter(MODEL, 100)
    spent, info = online.step(KEY, [50.0, 0], online.init(KEY), input=BOUNDED)
    assert "No particle can explain" in info.problems[0]
    assert "earlier step" in online.step(KEY, [0.0, 0], spent, input=0)[1].problems[0]


def test_frames_lists_and_masked_arrays_are_arrays():
    y, modes = with_step_3(np.nan, 0)
    expected = js.smc.particle_filter(KEY, MODEL, y, modes).log_evidence
    for same in (y.tolist(), pd.DataFrame(y), np.ma.array(np.nan_to_num(y), mask=np.isnan(y))):
        assert js.smc.particle_filter(KEY, MODEL, same, pd.Series(modes)).log_evidence == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": np.zeros(5)}, "one row for each of the 6 steps"),
        ({"observations": np.zeros((0, 2))}, "one or more"),
        ({"observations": ["1", "2"]}, "must hold numbers"),
        ({"num_particles": 0}, "num_particles"),
        ({"resample_below": 50}, "at most 1"),
        ({"model": transition}, "StateSpaceModel"),
        ({"model": MODEL.replace(transition=lambda key, x, u: x[None])}, "state like the one"),
        ({"model": MODEL.replace(log_likelihood=lambda y, x, u: y - x)}, "jnp.sum"),
        (
            {"observations": np.zeros((10**7, 2), "f"), "inputs": np.zeros(10**7, "i")},
            "history would take",
        ),
    ],
)
def test_bad_input(changes, message):
    arguments = {"model": MODEL, "observations": np.zeros((6, 2)), "inputs": np.zeros(6, int)}
    with pytest.raises((ValueError, TypeError), match=message):
        js.smc.particle_filter(KEY, **arguments | changes, keep_particles=True)


def test_proposals_need_their_densities():
    with pytest.raises(ValueError, match="needs log_transition"):
        MODEL.replace(proposal=lambda x, y, u: dist.Normal(x))
    with pytest.raises(ValueError, match="initial must be a distribution"):
        MODEL.replace(initial=jax.random.normal, initial_proposal=lambda y, u: dist.Normal())


@pytest.mark.slow(optimised=False)
def test_a_fixed_parameter_is_reported_once_few_of_its_values_are_left():
    model = js.smc.StateSpaceModel(
        lambda key: 10 * jax.random.normal(key, (3,)),
        lambda key, x, u: x,
        lambda y, x, u: -((y - x) ** 2).sum() / 200,
    )
    observations = 10 * np.random.default_rng(0).normal(size=(2000, 3))
    assert js.smc.particle_filter(KEY, model, observations[:10], num_particles=2000).ok
    with pytest.warns(js.SamplingWarning, match="never changes part of the state"):
        js.smc.particle_filter(KEY, model, observations, num_particles=2000)


def test_moves_lost_in_rounding_turn_to_float64_and_a_large_constant_does_not():
    def run(step):
        model = js.smc.StateSpaceModel(
            lambda key: 5.4e6, lambda key, x, u: x + u, lambda y, x, u: 0 * x
        )
        return js.smc.particle_filter(KEY, model, np.zeros(20), np.full(20, step))

    assert run(0.0).float64_reason is None
    assert run(50.0).float64_reason is None
    # The first is lost, and the second is rounded to 0.5.
    for step in (0.1, 0.7):
        result = run(step)
        assert "lost in rounding" in result.float64_reason
        np.testing.assert_allclose(result.mean[-1] - 5.4e6, 19 * step, rtol=1e-6)
