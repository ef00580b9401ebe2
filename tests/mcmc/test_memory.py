"""`keep`, `store` and `batch_size`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.tree_util import Partial
from scipy import stats

import jaxsample as js
from jaxsample.mcmc import _tables
from jaxsample.mcmc._checks.verdict import _judge
from jaxsample.mcmc._driver import draw_buffer, programs
from jaxsample.mcmc._driver.moments import Sums
from jaxsample.mcmc._driver.thinned import Thinned
from tests.hard_targets import REGRESSION_MEAN, conjugate_regression
from tests.helpers import FALSE_ALARM_RATE, KEY, assert_mean, compilations

WALK = js.mcmc.RandomWalk(1.7)


def pair(x, gap=0.0):
    """With a gap, `b` has two modes."""
    return -((x["a"] - 3) ** 2) / 2 - (abs(x["b"]) - gap) ** 2 / 2


def run(key=KEY, gap=0.0, a=3.0, **settings):
    settings = {"kernel": WALK, "num_warmup": 100, "num_draws": 300, "thin": 2} | settings
    target = Partial(pair, gap=gap)
    return js.mcmc.sample(key, target, {"a": a, "b": 0.0}, **settings)


@pytest.fixture(scope="module")
def whole():
    return run()


@pytest.mark.slow(optimised=False)
def test_the_host_gets_the_same_draws_and_verdict_through_a_short_ring(whole, monkeypatch):
    monkeypatch.setattr(draw_buffer, "_LONGEST_RING", 7)
    monkeypatch.setattr(_tables, "largest_intermediate", lambda: 1)
    result = run(store="host")
    assert isinstance(result.draws["a"], np.ndarray)
    np.testing.assert_equal(
        (result.draws, result.stats), jax.device_get((whole.draws, whole.stats))
    )
    assert repr(result) == repr(whole)


def test_only_chosen_quantities_are_kept_but_all_are_judged(whole):
    result = run(keep="a")
    np.testing.assert_equal(jax.device_get(result.draws), {"a": np.asarray(whole.draws["a"])})
    with pytest.warns(js.SamplingWarning, match="not mixed in b"):
        run(keep="a", gap=10.0)
    with pytest.raises(ValueError, match="Sample without keep="):
        js.mcmc.cross_check(KEY, pair, result)


def test_moments_are_those_of_the_draws(whole):
    result, table = run(store="moments"), whole.summary()
    assert result.draws is None
    for name in "ab":
        row, draws = result.summary()[name], np.asarray(whole.draws[name], float)
        assert result.moments.mean[name] == pytest.approx(draws.mean(), abs=1e-6)
        assert result.moments.variance[name] == pytest.approx(draws.var(ddof=1), rel=1e-5)
        assert row["mcse"] == pytest.approx(stats.sem(draws.mean(1)), rel=1e-3)
        assert row["rhat"] == pytest.approx(table[name]["rhat"], abs=0.02)
    assert "nested R-hat" in repr(result)
    with pytest.raises(ValueError, match="Sample without store='moments'"):
        result.samples()


def test_a_longer_run_of_moments_holds_no_more(monkeypatch):
    held, draw = [], programs.draw

    def measured(*arguments):
        outputs = draw(*arguments)
        held.append(sum(leaf.nbytes for leaf in jax.tree.leaves(outputs)))
        return outputs

    run(store="moments")
    monkeypatch.setattr(programs, "draw", measured)
    with compilations() as compiled:
        run(store="moments", num_draws=300 * 64)
    assert len(set(held)) == 1
    assert "jit(draw)" not in compiled


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gap": 10.0}, "not mixed in b"),
        ({"a": 300.0}, "drifting in a"),
        ({"keep": lambda draw: draw["a"] / draw["b"]}, "tail of keep is heavy"),
    ],
)
def test_moments_that_cannot_be_trusted_are_reported(settings, message):
    with pytest.warns(js.SamplingWarning, match=message):
        run(store="moments", **settings)


@pytest.mark.slow
def test_with_few_snapshots_a_short_transient_is_still_seen(monkeypatch):
    monkeypatch.setattr(draw_buffer, "_SNAPSHOT_NUMBERS", 1)
    sizes = {"store": "moments", "num_chains": 2048, "num_draws": 4000}
    assert run(**sizes).ok
    with pytest.warns(js.SamplingWarning, match="drifting in a"):
        run(a=1000.0, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("num_chains", [2, 64])
def test_the_error_of_moments_is_honest_and_false_alarms_are_rare(num_chains):
    def one(key):
        return run(key, store="moments", num_chains=num_chains, num_draws=20_000 // num_chains)

    runs = jax.vmap(one)(jax.random.split(KEY, 300))
    scores = np.asarray((runs.moments.mean["a"] - 3) / runs.moments.mcse["a"])
    assert_mean(scores[:, None], 0)
    assert 0.85 < scores.std() < 1.2
    assert np.sum(~runs.ok) <= stats.binom.isf(FALSE_ALARM_RATE, 300, 1e-3)


def test_sums_stay_right_over_many_draws_far_from_zero_and_at_any_scale():
    count, centres, scales = 3_000_000, np.array([1e4, 0, 0]), np.array([0.01, 1e-25, 1e25])
    cycle = (centres + scales * np.random.default_rng(0).standard_normal((2, 100, 3))).astype("f")

    @jax.jit
    def moments(cycle):
        def record(n, sums):
            return sums.record(n + 1, cycle[:, n % 100].T)

        sums = jax.lax.fori_loop(0, count, record, Sums.empty(cycle[:, 0].T, 32))
        return sums.moments(jnp.array(count), None, None, 2, False)

    found, exact = moments(cycle), cycle.astype(float).reshape(-1, 3)
    np.testing.assert_allclose(found.sd, exact.std(0), rtol=1e-5)
    assert (abs(found.mean - exact.mean(0)) < np.array([0.06, 1e-5, 1e-5]) * scales).all()


def test_more_divergences_than_an_integer_holds_are_reported():
    history, ones = js.random.normal(KEY, (4, 9)), jnp.ones(4)
    counts = jnp.full(4, 2**30)
    verdict = _judge(history, {}, history[:, 0], ones, ones, counts, 2**31 - 1, False, 4)
    assert "4294967296 transitions (50.00%)" in verdict.divergence.describe()[0]
    assert verdict.num_divergences == 2**31 - 1


def test_a_thinned_series_holds_evenly_spaced_rows_at_every_length():
    def record(series, count):
        series = series.record(count, count)
        return series, series.rows

    series, held = jax.lax.scan(record, Thinned.empty(jnp.int32(0), 3), jnp.arange(1, 200))
    for count, rows in enumerate(np.asarray(held), 1):
        stride = series.stride(count)
        expected = sorted({1, *range(stride, count + 1, stride)})
        assert rows[series.slots(count, with_first=True)].tolist() == expected
        assert min(count, 3) <= len(series.slots(count)) <= 7


@pytest.mark.slow(optimised=False)
def test_a_model_keeps_a_function_of_its_sites_under_jit_and_in_parts():
    target = js.from_numpyro(conjugate_regression)

    def sample(key):
        return js.mcmc.sample(key, target, keep=lambda draw: 2 * draw["weights"], batch_size=24)

    result = jax.jit(sample)(KEY)
    assert result.ok
    assert_mean(result.draws, 2 * REGRESSION_MEAN)
    assert result.samples(5).shape == (5, 3)


@pytest.mark.parametrize(
    "kernel",
    [
        js.mcmc.HMC(),
        js.mcmc.Gibbs({"x": js.mcmc.RandomWalk()}),
        js.mcmc.ParallelTempering({"x": dist.Normal(0.0, 5.0)}, js.mcmc.RandomWalk(), 3),
    ],
    ids=["HMC", "Gibbs", "ParallelTempering"],
)
@pytest.mark.cpu_only
def test_a_costly_target_never_sees_all_chains_at_once(kernel):
    data = np.zeros(2**20 + 1, "f")

    def sample(key):
        target = Partial(lambda data, x: -jnp.sum((data - x["x"]) ** 2), data)
        return js.mcmc.sample(key, target, {"x": 0.0}, kernel=kernel, num_chains=1024)

    lowered = jax.jit(sample).lower(KEY)
    assert lowered.out_info.batch_size == 16
    text = lowered.as_text()
    assert f"16x{data.size}x" in text
    assert f"1024x{data.size}x" not in text
    assert f"{data.size}x1024x" not in text


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"store": "disk"}, ValueError, "store must be one of"),
        ({"keep": "moments"}, ValueError, "pass store='moments'"),
        ({"keep": 3}, TypeError, "keep must be names"),
        ({"keep": []}, ValueError, "at least one"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"store": "host", "num_draws": 10**9}, ValueError, "do not fit in memory"),
        ({"store": "moments", "num_chains": 2**30}, ValueError, "chains would take"),
    ],
)
def test_bad_settings_are_refused(settings, error, message, monkeypatch):
    monkeypatch.setattr("jaxsample._core.parallel.devices.free_memory", lambda: 10**10)
    with pytest.raises(error, match=message):
        run(**settings)


def test_the_host_cannot_be_reached_under_jit():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda key: run(key, store="host"))(KEY)
