import pytest

import jaxsample as js
from benchmarks import hard_posteriors, posteriors
from tests.helpers import KEY


@pytest.mark.slow
@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("name", posteriors.NAMES)
def test_defaults_match_the_reference(name):
    posterior = posteriors.load(name)
    result = js.mcmc.sample(KEY, js.from_numpyro(posterior.model, *posterior.args))
    mean_error, sd_error = posteriors.errors(posterior, result.draws)
    assert result.ok
    assert mean_error < 0.06
    assert sd_error < 0.05


@pytest.mark.slow
@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("name", ["eight_schools", "radon", "peregrines", "brownian", "lynx_hare"])
def test_hard_posteriors_as_they_are_written(name):
    posterior = hard_posteriors.load(name)
    result = js.mcmc.sample(KEY, js.from_numpyro(posterior.model, *posterior.args), ess=4000)
    mean_error, sd_error = posteriors.errors(posterior, result.draws)
    assert mean_error < hard_posteriors.MOST_MEAN_ERROR
    assert sd_error < hard_posteriors.MOST_SD_ERROR


@pytest.mark.slow
@pytest.mark.usefixtures("real_data")
@pytest.mark.full_compiler
def test_the_funnels_of_a_sparse_regression():
    posterior = posteriors.load("sparse_german_credit")
    result = js.mcmc.sample(KEY, js.from_numpyro(posterior.model, *posterior.args))
    assert posteriors.errors(posterior, result.draws)[0] < 0.1
