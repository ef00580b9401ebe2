import numpy as np
import pytest
from arviz_stats.base import array_stats

import jaxsample as js
from tests.helpers import autoregressive

pytestmark = pytest.mark.usefixtures("each_namespace")


def awkward_draws(num_chains, num_draws):
    """Eight quantities, each hard in its own way."""
    shape = (num_chains, num_draws)
    slow, fast, antithetic = (autoregressive(i, shape, r) for i, r in enumerate((0.95, 0.3, -0.6)))
    chain = np.arange(num_chains)[:, None]
    columns = [slow, fast, antithetic, np.exp(2 * fast), np.round(fast), fast + chain % 2]
    return np.stack([*columns, fast * (1 + chain % 2), 1e4 + fast / 10], -1).astype(np.float32)


def mcse_sd(x):
    # By the delta method; before 1.0, arviz-stats took the wrong ESS for this one.
    squares = (x - x.mean((0, 1))) ** 2
    size = array_stats.ess(squares, 0, 1, method="mean")
    return np.sqrt(squares.var((0, 1)) / size / squares.mean((0, 1))) / 2


ARVIZ = {
    "rhat": lambda x: array_stats.rhat(x, 0, 1, method="rank"),
    "ess_bulk": lambda x: array_stats.ess(x, 0, 1, method="bulk"),
    "ess_tail": lambda x: array_stats.ess(x, 0, 1, method="tail", prob=(0.05, 0.95)),
    "ess_mean": lambda x: array_stats.ess(x, 0, 1, method="mean"),
    "mcse_mean": lambda x: array_stats.mcse(x, 0, 1, method="mean"),
    "mcse_sd": mcse_sd,
}


@pytest.mark.parametrize("name", ARVIZ)
def test_each_function(name):
    draws = awkward_draws(4, 501)
    ours = getattr(js.diagnostics, name)(draws)
    np.testing.assert_allclose(ours, ARVIZ[name](draws.astype(float)), rtol=2e-4)


@pytest.mark.parametrize("shape", [(64, 9), (32, 2000)])
def test_summary(shape):
    draws = awkward_draws(*shape)
    exact, superchains = draws.astype(float), np.arange(shape[0]) % 4
    expected = {name: ARVIZ[name](exact) for name in ("rhat", "ess_bulk", "ess_tail")} | {
        "mean": exact.mean((0, 1)),
        "sd": exact.std((0, 1), ddof=1),
        "lower": np.quantile(exact, 0.025, axis=(0, 1)),
        "upper": np.quantile(exact, 0.975, axis=(0, 1)),
        "mcse": ARVIZ["mcse_mean"](exact),
        "nested_rhat": array_stats.rhat_nested(exact, superchains, chain_axis=0, draw_axis=1),
    }
    for name, column in js.diagnostics.summary(draws, superchains).to_dict().items():
        np.testing.assert_allclose(column, expected[name], rtol=2e-4, atol=1e-5, err_msg=name)


def test_nested_rhat():
    draws, superchains = awkward_draws(32, 20), np.arange(32) % 4
    expected = array_stats.rhat_nested(draws.astype(float), superchains, chain_axis=0, draw_axis=1)
    np.testing.assert_allclose(js.diagnostics.nested_rhat(draws, superchains), expected, rtol=2e-4)


def test_autocorrelation():
    draws = awkward_draws(4, 501)
    expected = array_stats.autocorr(draws.astype(float), axis=1)
    np.testing.assert_allclose(js.diagnostics.autocorrelation(draws), expected, atol=1e-5)
