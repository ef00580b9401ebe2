import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._core import loop
from jaxsample._core.batches import work_per_example
from jaxsample._core.tracing.functions import trace_function
from tests.helpers import KEY, assert_mean, compilations, standard_normal

INIT = {"a": 0.0, "b": np.zeros(2)}


def target(x):
    return -((x["a"] - 1) ** 2) / 2 + jnp.sum(2 * x["b"] - jnp.exp(x["b"]))


def sample(key=KEY, **keywords):
    return js.mcmc.sample(key, target, INIT, **keywords)


@pytest.fixture(scope="module")
def result():
    return sample()


def test_the_default_reaches_its_aim(result):
    assert result.ok
    assert result.summary().ess_bulk.min() >= 10_000
    assert result.draws["b"].shape == (result.num_chains, result.num_draws, 2)
    assert_mean(jnp.exp(result.draws["b"]), 2)


def test_it_prints_as_a_table(result):
    lines = repr(result).splitlines()
    num_chains = 64 if jax.default_backend() == "cpu" else 1024
    assert lines[0].startswith(f"ok: {num_chains} chains x")
    assert [line.split()[0] for line in lines[2:5]] == ["a", "b[0]", "b[1]"]


def test_samples_are_distinct_and_spread():
    result = sample(num_chains=64)
    flat = result.samples(640)["a"]
    chain, draw = np.nonzero(np.isin(result.draws["a"], flat))
    assert flat.shape == (640,)
    assert len(set(chain)) == 64
    assert draw.max() > 0.9 * result.num_draws
    np.testing.assert_array_equal(
        np.sort(result.samples()["a"]), np.sort(result.draws["a"].ravel())
    )
    with pytest.raises(ValueError, match="only"):
        result.samples(10**9)


def test_export_takes_a_likelihood_function(result):
    tree = result.to_arviz(log_likelihood=lambda x: -(x["b"] ** 2))
    np.testing.assert_allclose(tree["log_likelihood"]["y"], -(result.draws["b"] ** 2), rtol=1e-6)
    with pytest.raises(TypeError, match="pass a function"):
        result.to_arviz(log_likelihood=True)


def test_chunking_changes_no_bit(result, monkeypatch):
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)
    monkeypatch.setattr(loop, "_FIRST_CHUNK_STEPS", 3)
    chex.assert_trees_all_equal(sample().draws, result.draws)


def test_light_steps_may_be_cut_and_thinned_anywhere(monkeypatch):
    """An accelerator takes them in whole blocks."""
    settings = {"kernel": js.mcmc.RandomWalk(1.0), "num_chains": 256, "num_warmup": 200}
    full = sample(num_draws=345, **settings)
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)
    monkeypatch.setattr(loop, "_FIRST_CHUNK_STEPS", 7)
    thinned = sample(num_draws=115, thin=3, **settings)
    every_third = jax.tree.map(lambda x: x[:, 2::3], (full.draws, full.stats))
    chex.assert_trees_all_equal((thinned.draws, thinned.stats), every_third)
    assert thinned.acceptance_rate == full.acceptance_rate
    np.testing.assert_allclose(full.acceptance_rate, full.stats["acceptance"].mean(), rtol=1e-4)


def test_thinning_changes_no_bit():
    full, thinned = sample(num_draws=768), sample(num_draws=256, thin=3)
    chex.assert_trees_all_equal(thinned.draws, jax.tree.map(lambda x: x[:, 2::3], full.draws))
    assert thinned.acceptance_rate == full.acceptance_rate


def test_recorded_sizes_reproduce_a_run_that_grew_to_its_ess():
    doubled = sample(num_chains=64, ess=100_000)
    assert doubled.num_draws >= 2048
    assert 100_000 < doubled.summary().ess_bulk.min() < 400_000
    again = sample(num_chains=64, num_warmup=doubled.num_warmup, num_draws=doubled.num_draws)
    chex.assert_trees_all_equal(again.draws, doubled.draws)


def test_doubling_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr("jaxsample.mcmc._driver.lengths._USUAL_ESS", 10**9)
    monkeypatch.setattr("jaxsample.mcmc._driver.lengths._MOST_DOUBLINGS", 2)
    doubled = sample(num_chains=64)
    assert doubled.num_draws == 1024
    assert "doubled 2 times" in doubled.stop_reason


def test_doubling_stops_at_the_memory_limit(monkeypatch):
    monkeypatch.setattr("jaxsample._core.parallel.devices.free_memory", lambda: 64 * 300 * 60)
    assert "raise thin" in sample(num_chains=64, ess=10**6).stop_reason


@pytest.mark.cpu_only
def test_a_small_ess_is_a_quick_look(result):
    quick = sample(ess=400)
    assert quick.summary().ess_bulk.min() > 400
    assert quick.num_draws < result.num_draws / 2


@pytest.mark.cpu_only
def test_costly_steps_settle_for_less_unless_more_is_asked_for(monkeypatch):
    monkeypatch.setattr("jaxsample.mcmc._driver.job.work_per_example", lambda _: 1e7)
    settled, asked = sample(), sample(ess=10_000)
    assert settled.num_chains == 32
    assert 1000 < settled.summary().ess_bulk.min() < 10_000 < asked.summary().ess_bulk.min()
    assert "costly" in settled.stop_reason


def test_work_counts_what_is_read_and_not_the_whole_table():
    table = jnp.zeros(10**6)

    def work(function):
        return work_per_example(trace_function("target", function, jnp.zeros(())))

    assert work(lambda x: table[x.astype(int)]) < 100
    assert 10**6 <= work(lambda x: (x * table).sum()) <= 3 * 10**6
    assert work(lambda x: jax.lax.scan(lambda c, y: (c * y, None), x, table)[0]) == 10**6


def test_warm_up_is_longer_only_where_the_first_draws_need_it(result):
    assert sample(num_draws=1024).num_warmup == result.num_warmup
    # Too far to walk in one usual warm-up.
    far = js.mcmc.sample(
        KEY, standard_normal, 600.0, kernel=js.mcmc.RandomWalk(1.0), num_draws=3200
    )
    assert (far.num_warmup, far.num_draws) == (4 * 800, 3200)


def test_new_settings_compile_nothing():
    sample(num_warmup=160, num_draws=256)
    key = jax.random.key(1)
    with compilations() as compiled:
        sample(key, kernel=js.mcmc.HMC(0.95), num_warmup=333, num_draws=256, thin=2)
    assert compiled == []


def test_progress_on_request(capsys):
    sample(num_warmup=100, num_draws=256, progress=True)
    assert "356/356" in capsys.readouterr().err
    sample(ess=50_000, progress=True)
    assert re.search(r"ESS \d", capsys.readouterr().err)


@pytest.mark.slow(optimised=False)
def test_judge_chooses_what_counts():
    kernel = js.mcmc.RandomWalk({"a": 2.4, "b": 1e-4})
    with pytest.warns(js.SamplingWarning, match=r"b\[\d\]"):
        sample(kernel=kernel, num_draws=256)
    assert sample(kernel=kernel, num_draws=256, judge="a").ok
    assert sample(kernel=kernel, num_draws=256, judge=lambda x: {"a": x["a"] ** 2}).ok


def test_too_few_draws_and_chains_that_never_move_are_doubtful():
    def run(scale):
        kernel = js.mcmc.RandomWalk(scale)
        return js.mcmc.sample(
            KEY, standard_normal, starts=np.zeros(4), kernel=kernel, num_draws=100
        )

    with pytest.warns(js.SamplingWarning, match="under 400"):
        run(2.4)
    with pytest.warns(js.SamplingWarning, match="hardly move"):
        run(1e9)


@pytest.mark.slow(optimised=False)
def test_traced_runs_have_a_fixed_length_and_fail_one_by_one():
    def run(offset, scale):
        kernel = js.mcmc.RandomWalk(scale)
        return js.mcmc.sample(KEY, lambda x: standard_normal(x) + offset, 0.0, kernel=kernel)

    results = jax.jit(jax.vmap(run))(jnp.array([0, np.nan, 0]), jnp.array([2.4, 2.4, -1]))
    assert results.draws.shape == (3, 64, 1600)
    assert results.ok.tolist() == [True, False, False]
    assert np.isnan(results.draws).mean((1, 2)).tolist() == [0, 1, 1]
    assert results.problems[0].startswith("Run [1]: No start")
    assert results.problems[1].startswith("Run [2]: scale must be positive")
    assert repr(results).endswith("1 ok")
    with pytest.raises(ValueError, match="one run"):
        results.summary()
