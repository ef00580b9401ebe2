import jax
import numpy as np
import pytest

import jaxsample as js
from benchmarks import series
from tests.helpers import KEY, assert_mean

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real_data")]
KEYS = jax.random.split(KEY, 40)


def assert_evidence(runs, exact):
    assert all(run.ok for run in runs)
    errors = np.array([run.log_evidence for run in runs]) - exact
    assert_mean(np.exp(errors)[:, None], 1)
    assert 0.6 < errors.std() / np.mean([run.log_evidence_stderr for run in runs]) < 1.5


def test_the_pound():
    returns = series.pound_returns()
    runs = [js.smc.particle_filter(key, series.VOLATILITY, returns) for key in KEYS]
    assert_evidence(runs, series.POUND_LOG_LIKELIHOOD)


def test_the_nile():
    flows, model = series.nile_flows(), series.LOCAL_LEVEL
    runs = [js.smc.particle_filter(key, model, flows, keep_particles=True) for key in KEYS]
    assert_evidence(runs, series.NILE_LOG_LIKELIHOOD)
    assert_mean([[(run.mean[-1], run.variance[-1])] for run in runs], [798.3703, 4032.158])

    years = np.arange(len(flows))
    prior = series.FIRST_VARIANCE + series.LEVEL_VARIANCE * np.minimum.outer(years, years)
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.eye(len(flows)) / series.FLOW_VARIANCE)
    paths = np.stack(
        [js.smc.smooth(jax.random.key(i + 1), run).paths for i, run in enumerate(runs)]
    )
    offsets = paths - covariance @ flows / series.FLOW_VARIANCE
    assert_mean(offsets, 0)
    assert_mean(offsets**2, covariance.diagonal())
