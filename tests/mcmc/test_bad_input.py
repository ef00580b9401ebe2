import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxsample as js
from tests.helpers import KEY, compilations, standard_normal


def with_while_loop(x):
    return -jax.lax.while_loop(lambda y: y > 1, lambda y: y / 2, x**2)


def black_box(x):
    result = jax.ShapeDtypeStruct((), np.float32)
    return jax.pure_callback(lambda x: -(x**2) / 2, result, x, vmap_method="expand_dims")


def nan_gradient(x):
    return jnp.where(x < 1e9, -(x**2), jnp.sqrt(x - 1e9))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"target": lambda x: -(x**2), "init": np.zeros(3)}, ValueError, r"scalar.*jnp\.sum"),
        ({"target": lambda x: None}, TypeError, "one scalar"),
        ({"target": 3.0}, TypeError, "target must be a function"),
        ({"target": lambda x: -x.astype(jnp.bfloat16)}, TypeError, "float32"),
        ({"target": with_while_loop}, TypeError, "(?s)gradient.*RandomWalk"),
        ({"target": black_box}, TypeError, "(?s)gradient.*RandomWalk"),
        ({"target": nan_gradient}, js.SamplingError, "gradient is NaN.*RandomWalk"),
        ({"target": lambda x: x - jnp.inf}, js.SamplingError, "No start"),
        ({"init": None}, TypeError, "init is needed.*from_numpyro"),
        ({"init": 0}, TypeError, "Write 0.0"),
        ({"init": np.nan}, ValueError, "init must be finite"),
        ({"init": "0"}, TypeError, "init must hold numbers"),
        ({"init": np.zeros(0)}, ValueError, "nothing to sample"),
        ({"kernel": js.mcmc.HMC}, TypeError, r"js\.mcmc\.HMC\(\)"),
        ({"kernel": js.mcmc.RandomWalk(np.ones(3))}, ValueError, "shaped like the position"),
        ({"kernel": js.mcmc.MetropolisHastings(lambda k, x: x[None])}, ValueError, "propose must"),
        ({"num_chains": 0}, ValueError, "num_chains must be at least 1"),
        ({"num_draws": 1e3}, TypeError, "num_draws must be a Python integer"),
        ({"ess": 0}, ValueError, "ess must be at least 1"),
        ({"ess": 500, "num_draws": 100}, ValueError, "ess or num_draws, not both"),
        ({"reparameterize": "no"}, TypeError, "reparameterize must be True or False"),
        ({"num_warmup": -1}, ValueError, "num_warmup"),
        ({"thin": 0}, ValueError, "thin"),
        ({"thin": 10**9}, ValueError, "may not exceed"),
        ({"judge": ["y"]}, ValueError, r"judge names \['y'\]"),
        ({"starts": np.zeros(4)}, ValueError, "not both"),
        ({"init": None, "starts": 0.0}, ValueError, "one row per chain"),
        ({"init": None, "starts": np.r_[np.nan, 1]}, ValueError, "^starts must be finite"),
        ({"init": None, "starts": np.zeros(4), "num_chains": 5}, ValueError, "4 rows"),
        ({"init": None, "starts": np.r_[1, -1.0], "target": jnp.log}, js.SamplingError, "at 1 of"),
    ],
)
def test_sample(keywords, error, message):
    with pytest.raises(error, match=message):
        js.mcmc.sample(KEY, **{"target": standard_normal, "init": 0.0} | keywords)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: js.mcmc.RandomWalk(0.0), ValueError, "scale must be positive"),
        (lambda: js.mcmc.HMC(1.0), ValueError, "target_acceptance"),
        (lambda: js.mcmc.HMC(metric="full"), ValueError, "low_rank"),
        (lambda: js.mcmc.MetropolisHastings(0.5), TypeError, "propose must be a function"),
    ],
)
def test_kernels(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_run_too_large_for_memory_is_refused_before_it_starts():
    init = jnp.zeros(100)
    with compilations() as compiled, pytest.raises(ValueError, match=r"memory.*thin"):
        js.mcmc.sample(KEY, standard_normal, init, num_chains=100_000, num_draws=10**6)
    assert compiled == []


@pytest.mark.slow(optimised=False)
def test_the_suggested_fix_for_a_black_box_works():
    assert js.mcmc.sample(KEY, black_box, 0.0, kernel=js.mcmc.RandomWalk(2.4), num_draws=200).ok


def test_a_complex_site_is_named_unless_it_is_left_out():
    def model():
        numpyro.deterministic("phase", jnp.exp(1j * numpyro.sample("x", dist.Normal())))

    with pytest.raises(TypeError, match="phase is complex"):
        js.mcmc.sample(KEY, js.from_numpyro(model))
    assert js.mcmc.sample(KEY, js.from_numpyro(model), keep="x").ok


def test_a_traced_length_of_warm_up_is_named():
    with pytest.raises(TypeError, match="num_warmup must be a Python integer"):
        jax.jit(lambda n: js.mcmc.sample(KEY, standard_normal, 0.0, num_warmup=n))(100)
