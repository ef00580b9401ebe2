import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from examples.off_policy import DISCOUNT, NEW, OLD, collect, true_value
from tests.estimate.coverage import assert_covers, repeat
from tests.helpers import KEY

METHODS = ["trajectory", "per_decision", "weighted", "weighted_per_decision"]
REWARDS = [[1.0, 2.0], [3.0], [0.0, 1.0, 4.0], [2.0]]
RATIOS = [[2.0, 0.5], [0.5], [1.0, 1.0, 2.0], [1.0]]


def evaluate(key, count=2000, **options):
    *logs, lengths = collect(key, count, OLD, NEW)
    return js.estimate.off_policy(*logs, lengths=lengths, discount=DISCOUNT, **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow(optimised=False)
def test_intervals_cover_the_true_value(method):
    assert_covers(repeat(lambda key: evaluate(key, method=method)), true_value(NEW), alarms=0.1)


@pytest.mark.parametrize(
    ("options", "value", "ess"),
    [
        ({"method": "trajectory"}, (2 + 1.5 + 3 + 2) / 4, 4.5**2 / 6.25),
        ({"method": "per_decision"}, (3 + 1.5 + 2.5 + 2) / 4, 4.5**2 / 6.25),
        ({"method": "weighted"}, 8.5 / 4.5, 4.5**2 / 6.25),
        ({"method": "weighted_per_decision"}, 5.5 / 4.5 + 1.5 / 3.5 + 2 / 4.5, 4.5**2 / 6.25),
        ({"method": "trajectory", "clip": 1.5}, (2 + 1.5 + 2.25 + 2) / 4, 4**2 / 4.5),
    ],
)
def test_by_hand_on_trajectories_of_unequal_length(options, value, ess):
    old = [np.full(len(row), -1.0) for row in RATIOS]
    result = js.estimate.off_policy(
        REWARDS, [np.log(row) - 1 for row in RATIOS], old, discount=0.5, **options
    )
    np.testing.assert_allclose([result.value, result.ess], [value, ess], rtol=1e-5)
    assert result.biased == ("clip" in options) == ("BIASED" in repr(result))


def test_padding_may_hold_anything_on_either_side():
    *logs, lengths = collect(KEY, 500, OLD, NEW)
    mask = np.arange(logs[0].shape[1]) < lengths[:, None]
    moved = [
        np.pad(np.where(mask, x, np.nan), ((0, 0), (2, 0)), constant_values=-np.inf) for x in logs
    ]
    result = js.estimate.off_policy(*moved, mask=np.pad(mask, ((0, 0), (2, 0))), discount=DISCOUNT)
    np.testing.assert_allclose(result.value, evaluate(KEY, 500).value, rtol=1e-6)


def test_an_action_that_the_old_policy_could_not_take():
    old = np.zeros((5, 3), "f")
    old[3, 1] = -np.inf
    with pytest.raises(
        ValueError, match=r"could not have taken the logged action at index \[3, 1\]"
    ):
        js.estimate.off_policy(np.ones((5, 3)), np.zeros((5, 3)), old)
    result = jax.jit(js.estimate.off_policy)(np.ones((5, 3)), np.zeros((5, 3)), old)
    assert not result.ok
    assert np.isnan(result.value)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow(optimised=False)
def test_a_long_horizon_and_missing_actions_are_doubtful(method):
    is_left = np.random.default_rng(0).random((2000, 200)) < 0.5
    new, old = np.log(np.where(is_left, 0.8, 0.2)), np.full(is_left.shape, np.log(0.5))
    with pytest.warns(js.SamplingWarning):
        js.estimate.off_policy(is_left, new, old, method=method)
    # The new policy spends half its time on a third action that was never logged.
    with pytest.warns(js.SamplingWarning, match="mean weight is 0.5"):
        js.estimate.off_policy(is_left[:, :1], old[:, :1] - np.log(2), old[:, :1], method=method)


def test_ppo_by_hand_and_with_ratios_that_would_overflow():
    advantages = np.array([1, 1, 1, -1, -1, -1, 2, np.nan])
    new = jnp.append(jnp.log(jnp.array([0.5, 1.1, 2, 0.5, 0.9, 2])), jnp.array([500, np.nan]))

    def objective(new):
        return js.estimate.ppo_objective(advantages, new, np.zeros(8), lengths=7)

    value, gradient = jax.value_and_grad(objective)(new)
    np.testing.assert_allclose(value, (0.5 + 1.1 + 1.2 - 0.8 - 0.9 - 2 + 2.4) / 7, rtol=1e-5)
    np.testing.assert_allclose(gradient, np.array([0.5, 1.1, 0, 0, -0.9, -2, 0, 0]) / 7, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [1, 1, 1, 9]}, "lengths must be from 0"),
        ({"mask": np.ones(4)}, "mask must have the logs' shape"),
        ({"discount": 1.5}, "discount must be from 0 to 1"),
        ({"clip": 0.2}, "must be at least 1"),
        ({"rewards": np.ones((4, 3))}, "must have one shape"),
        ({"rewards": np.full((4, 2), np.nan)}, "rewards is NaN"),
    ],
)
def test_bad_logs_are_named(options, message):
    logs = dict.fromkeys(("rewards", "log_prob_new", "log_prob_old"), -np.ones((4, 2)))
    with pytest.raises(ValueError, match=message):
        js.estimate.off_policy(**logs | options)
