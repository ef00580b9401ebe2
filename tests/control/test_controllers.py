import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg

import jaxsample as js
from jaxsample.control import CEM, MPPI
from tests.helpers import KEY

A = np.kron(np.eye(2), [[1, 0.1], [0, 1]]) + 0.02 * np.eye(4, k=-2)
B, Q, R = np.kron(np.eye(2), [[0.005], [0.1]]), np.diag([1, 0.1, 2, 0.5]), np.diag([0.1, 0.3])
P = linalg.solve_discrete_are(A, B, Q, R)
START = np.array([2.0, 0, -1, 0.5])
both = pytest.mark.parametrize("kind", [MPPI, CEM])


def regulator(kind, scale=1.0, **settings):
    scale = jnp.asarray(scale)
    return kind(
        lambda x, u, t: A @ x + B @ u,
        lambda x, u, t: scale * (x @ Q @ x + u @ R @ u),
        terminal_cost=lambda x: scale * (x @ P @ x),
        **settings,
    )


@both
def test_within_five_per_cent_of_the_optimum_at_any_scale_of_cost(kind):
    for scale in (1e-6, 1.0, 1e6):
        run = js.control.simulate(KEY, regulator(kind, scale), START, np.zeros((20, 2)), 40)
        states, controls = np.vstack([START, run.states]), np.float64(run.controls)
        np.testing.assert_allclose(states[1:], states[:-1] @ A.T + controls @ B.T, atol=1e-5)
        total = run.costs.sum() / scale + states[-1] @ P @ states[-1]
        assert 0.9999 < total / (START @ P @ START) < 1.05
        assert 80 < np.median(run.ess) < 130
    bounded = regulator(kind, lower=-0.5, upper=0.25)
    controls = js.control.simulate(KEY, bounded, START, np.zeros((20, 2)), 40).controls
    assert -0.5 <= controls.min() < -0.4
    assert 0.15 < controls.max() <= 0.25


@both
def test_the_default_noise_finds_the_size_of_the_controls(kind):
    for size, bound in ((0.01, np.inf), (10, np.inf), (1, 100)):
        controller, x = regulator(kind, lower=-bound, upper=bound), size * START
        run = js.control.simulate(KEY, controller, x, np.zeros((20, 2)), 40)
        assert run.costs.sum() + run.states[-1] @ P @ run.states[-1] < 1.05 * (x @ P @ x)


def test_a_state_too_far_out_to_move_is_reported():
    controller = MPPI(lambda x, u, t: x + 0.1 * u, lambda x, u, t: u**2, lower=-1, upper=1)
    with pytest.warns(js.SamplingWarning, match="lost in rounding"):
        js.control.simulate(KEY, controller, 5.4e6, np.zeros(4), 20)


def tracking(kind, **settings):
    """The best control at t is t, and x says how to break the cost."""

    def cost(x, u, t):
        return (u - t) ** 2 + jnp.where(u > x["nan above"], jnp.nan, 1e3 * (abs(u) < x["gap"]))

    return kind(lambda x, u, t: x, cost, **settings)


@both
def test_a_step_gives_the_first_control_and_the_shifted_plan(kind):
    controller = tracking(kind)
    free, first = {"nan above": 99.0, "gap": 0.0}, controller.init(np.zeros(4))
    state, control = controller.step(KEY, free, first)
    np.testing.assert_allclose([control, *state.controls], [0, 1, 2, 3, 3], atol=0.05)
    assert state.ok
    assert state.cost < 0.01

    state, control = controller.step(KEY, free | {"nan above": 2.5}, first)
    assert state.ok
    assert state.num_ignored > 0
    assert state.controls.max() <= 2.5

    failed, control = controller.step(KEY, free | {"nan above": -99.0}, state)
    assert np.isnan(control)
    assert "No rollout had a finite cost" in failed.problems[0]
    assert controller.step(KEY, free, failed)[0].ok

    # The best rollouts pass on both sides of the gap, and their mean lies in it.
    assert abs(controller.step(KEY, free | {"gap": 0.3}, first)[1]) >= 0.3


def test_a_plant_that_breaks_is_reported_with_its_step():
    def plant(key, x, u):
        return x | {"nan above": x["nan above"] - 40 + jax.random.uniform(key)}

    with pytest.raises(js.SamplingError, match="At step 3: No rollout"):
        js.control.simulate(
            KEY, tracking(MPPI), {"nan above": 99.0, "gap": 0.0}, np.zeros(4), 6, plant=plant
        )


def test_weights_ignore_nan_and_need_no_small_costs():
    weights = js.control.mppi_weights([200, 201, 205, np.nan], 1.0)
    np.testing.assert_allclose(weights, [0.727, 0.268, 0.005, 0], atol=5e-4)
    assert js.control.elite_weights([1, np.nan, 2, 3], 2).tolist() == [0.5, 0, 0.5, 0]
    assert js.control.elite_weights([np.inf, np.nan, 2, -np.inf], 2).tolist() == [0, 0, 1, 0]
    assert np.isnan(js.control.elite_weights([np.nan] * 4, 2)).all()
    assert np.isnan(js.control.mppi_weights([np.nan] * 4, 1.0)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tracking(MPPI, lower=1, upper=0), "lower must be at most upper"),
        (lambda: tracking(MPPI, temperature=0), "temperature must be"),
        (lambda: tracking(MPPI, noise=0), "nothing new"),
        (lambda: tracking(CEM, num_elites=1024), "num_elites"),
        (lambda: tracking(CEM).init(50), "first plan"),
        (lambda: tracking(CEM, lower=[0, 0, 0]).init(np.zeros((5, 2))), "cannot be broadcast"),
        (lambda: tracking(CEM, num_rollouts=10**12).init(np.zeros(5)), "GB"),
        (lambda: tracking(CEM).step(KEY, 0.0, np.zeros(5)), "come from init"),
        (lambda: js.control.simulate(KEY, regulator(CEM), [0, 0, 0, 0], [[0, 0]], 1), "integer"),
        (
            lambda: js.control.simulate(KEY, tracking(CEM), {"nan above": 0, "gap": 0}, [[0]], 1),
            "one number",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
