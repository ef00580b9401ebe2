import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.tree_util import Partial
from scipy import stats

import jaxsample as js
from tests.hard_targets import normal_mixture, wide
from tests.helpers import KEY, assert_count, assert_follows

WALK, PRIOR = js.mcmc.RandomWalk(), wide(10)
MEANS = np.array([[-5.0] * 10, [5.0] * 10, [5.0, -5.0] * 5])


def _likelihood(sds, weights, x):
    return normal_mixture(MEANS, sds, weights, x) - PRIOR.log_prob(x)


def three_modes(key, sds, weights, **keywords):
    """All of these share their compiled programs."""
    likelihood = Partial(_likelihood, jnp.array(sds, float), jnp.array(weights, float))
    return js.smc.temper(key, PRIOR, likelihood, **{"num_particles": 4000, **keywords})


def assert_right(result, weights):
    """Returns each sample's mode."""
    assert result.ok
    modes = np.linalg.norm(np.asarray(result.samples)[:, None] - MEANS, axis=-1).argmin(1)
    np.testing.assert_allclose(np.bincount(modes, minlength=3) / len(modes), weights, atol=0.025)
    assert abs(result.log_evidence) < 4 * result.log_evidence_stderr < 0.3
    return modes


@pytest.mark.parametrize(
    ("sds", "weights"),
    [
        ([1, 1 / 3, 1], [0.5, 0.5, 0]),
        ([1, 0.001, 1], [0.9, 0.1, 0]),
        ([2, 0.5, 0.1], [0.2, 0.3, 0.5]),
    ],
)
def test_narrow_modes_get_their_weights(sds, weights):
    for key in jax.random.split(KEY, 2):
        result = three_modes(key, sds, weights)
        modes = assert_right(result, weights)
    assert "modes reweighed" in repr(result)
    assert_follows(result.samples[modes == 1, 0], stats.norm(5, sds[1]))
    assert_count((modes[:200] == 1).sum(), 200, weights[1])


def test_a_high_spike_of_no_mass_changes_nothing():
    result = three_modes(KEY, [1, 0.01, 1], [1, 1e-6, 0])
    assert_right(result, [1, 0, 0])
    assert result.num_reweighed_modes == 0


@pytest.mark.slow(optimised=False)
def test_under_jit_and_vmap_on_a_mesh(mesh):
    def run(weights):
        return three_modes(KEY, [1, 1 / 3, 1], weights, kernel=WALK, mesh=mesh)

    weights = np.array([[0.5, 0.5, 0], [1, 0, 0]])
    results = jax.jit(jax.vmap(run))(weights)
    for index, own in enumerate(weights):
        assert_right(jax.tree.map(lambda leaf, at=index: leaf[at], results), own)


@pytest.mark.slow(optimised=False)
def test_skewed_modes_of_a_models_positive_site():
    def model():
        prior = dist.LogNormal(1.0, 2.0).expand([10]).to_event(1)
        x = numpyro.sample("x", prior)
        broad, narrow = (dist.Gamma(*pair).log_prob(x).sum() for pair in ((4, 4), (100, 10)))
        numpyro.factor("y", jnp.logaddexp(broad, narrow) - prior.log_prob(x))

    result = js.smc.temper(KEY, js.from_numpyro(model), num_particles=2000, kernel=WALK)
    assert np.mean(result.samples["x"].mean(1) > 5) == pytest.approx(0.5, abs=0.04)
    assert abs(result.log_evidence - np.log(2)) < 4 * result.log_evidence_stderr < 0.1


def _draw_funnel(key):
    z = jax.random.normal(key, (10,))
    return (z * jnp.exp(z[0])).at[0].set(2 * z[0])


def _funnel(x):
    """It has no peak, and its neck is far higher than any mode."""
    return (
        dist.Normal(0, 2).log_prob(x[0]) + dist.Normal(0, jnp.exp(x[0] / 2)).log_prob(x[1:]).sum()
    )


def _over_funnel(degrees, weight, x):
    narrow = dist.StudentT(degrees, 5.0, 0.01).log_prob(x).sum()
    return jnp.logaddexp(jnp.log1p(-weight) + _funnel(x), jnp.log(weight) + narrow) - _funnel(x)


def beside_a_funnel(degrees, weight):
    likelihood = Partial(_over_funnel, *jnp.array([degrees, weight]))
    return js.smc.temper(KEY, (_draw_funnel, _funnel), likelihood, num_particles=2000, kernel=WALK)


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_a_funnel_is_no_alarm_and_keeps_its_particles(weight):
    result = beside_a_funnel(100.0, weight)
    assert result.num_reweighed_modes == (weight > 0)
    assert abs(np.mean(abs(result.samples - 5).max(1) < 0.1) - weight) < 0.04
    assert abs(result.log_evidence) < 0.05


def _to_funnel(x):
    return _funnel(x) - PRIOR.log_prob(x)


@pytest.mark.slow
def test_particles_that_lag_behind_a_funnels_neck_start_again_or_are_reported(monkeypatch):
    # The search for peaks has no part in this, and is most of the compiling.
    monkeypatch.setattr("jaxsample.smc._temper.search", lambda *_: None)
    keys = jax.random.split(KEY, 5)
    for key in keys:
        result = js.smc.temper(key, PRIOR, _to_funnel, num_particles=1000)
        assert abs(result.log_evidence) < 4 * result.log_evidence_stderr < 0.4
    with pytest.warns(js.SamplingWarning, match="lagged behind") as reports:
        _ = [js.smc.temper(k, PRIOR, _to_funnel, num_particles=1000, max_moves=10) for k in keys]
    assert len(reports) >= 4


@pytest.mark.slow(optimised=False)
def test_a_missed_mode_that_no_component_fits_is_reported():
    with pytest.warns(js.SamplingWarning, match="passed by a mode"):
        beside_a_funnel(1.0, 0.5)
