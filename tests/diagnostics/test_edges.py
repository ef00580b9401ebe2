import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample.diagnostics._screen import screen
from tests.helpers import autoregressive, compilations


@pytest.mark.usefixtures("each_namespace")
def test_summary_names_constants_and_nan():
    healthy = autoregressive(0, (4, 100, 2, 2), 0)
    broken = healthy[..., 0, 0].copy()
    broken[1, 7] = np.nan
    table = js.diagnostics.summary({"a": {"w": healthy}, "b": np.full((4, 100), 3), "c": broken})
    assert table.names == ("a.w[0,0]", "a.w[0,1]", "a.w[1,0]", "a.w[1,1]", "b", "c")
    assert table["a.w[1,0]"]["mean"] == pytest.approx(healthy[..., 1, 0].mean(), abs=1e-6)
    assert [table["b"][column] for column in ("mean", "sd", "rhat", "ess_bulk")] == [3, 0, 1, 400]
    assert np.isnan(list(table["c"].values())).all()
    assert str(table).splitlines()[0].split()[:5] == ["mean", "sd", "2.5%", "97.5%", "MCSE"]


@pytest.mark.usefixtures("each_namespace")
def test_summary_says_when_chains_are_too_short_for_it():
    table = js.diagnostics.summary(autoregressive(0, (64, 3), 0))
    assert np.isfinite(table.mean)
    assert np.isnan(table.ess_bulk)
    assert "With under 12 draws" in str(table)


@pytest.mark.usefixtures("each_namespace")
def test_outlying_chains_are_those_stuck_far_out_and_not_a_heavy_tail():
    stuck = autoregressive(0, (1024, 50), 0.5)
    heavy = np.exp(2 * stuck)
    stuck[:5] += 20
    found = js.diagnostics.outlying_chains({"stuck": stuck, "heavy": heavy})
    assert np.flatnonzero(found["stuck"]).tolist() == [0, 1, 2, 3, 4]
    assert not found["heavy"].any()


@pytest.mark.parametrize("screened", [screen, jax.jit(screen)], ids=["NumPy", "compiled"])
def test_the_screen_is_close_to_the_exact_statistics(screened):
    normal = autoregressive(0, (64, 257), 0.5)
    history = np.stack([normal, np.exp(normal), 1e4 + normal, normal + np.arange(64)[:, None] % 2])
    history = history.astype(np.float32).transpose(1, 2, 0)
    found = screened(history, None)
    exact = js.diagnostics.summary(history[:, 1:])
    np.testing.assert_allclose(found.ess_bulk, exact.ess_bulk, rtol=0.01)
    np.testing.assert_allclose(found.ess_tail, exact.ess_tail, rtol=0.1)
    np.testing.assert_allclose(found.rhat, exact.rhat, atol=0.002)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.diagnostics.rhat(np.zeros(100)), r"draws\[None\]"),
        (lambda: js.diagnostics.ess_bulk(np.zeros((4, 3))), "4 or more"),
        (lambda: js.diagnostics.rhat([np.zeros((4, 9)), np.zeros((2, 9))]), "same chains"),
        (lambda: js.diagnostics.nested_rhat(np.zeros((4, 9)), [0, 1]), "each of the 4 chains"),
        (lambda: js.diagnostics.summary(np.zeros((4, 9)), [0, 0, 0, 0]), "two labels"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.usefixtures("each_namespace")
def test_one_nan_among_long_constant_chains_is_not_hidden():
    draws = np.ones((8, 1000), np.float32)
    draws[3, 77] = np.nan
    assert np.isnan(js.diagnostics.rhat(draws))
    assert np.isnan(js.diagnostics.nested_rhat(draws, np.arange(8) // 2))


@pytest.mark.usefixtures("each_namespace")
def test_float64_draws_far_from_zero_keep_their_spread():
    near = np.random.default_rng(0).standard_normal((4, 100))
    far = js.diagnostics.summary(near + 1.7e9)
    assert f"{1.7e9 + near.mean():.2f}" in repr(far)
    np.testing.assert_allclose(far.sd, near.std(ddof=1), rtol=1e-2)
    np.testing.assert_allclose(js.diagnostics.ess_bulk(near + 1.7e9), far.ess_bulk)


def test_a_summary_compiles_nothing():
    draws = jax.device_put({"x": autoregressive(0, (32, 77, 3), 0.5), "n": np.ones((32, 77), "i")})
    with compilations() as compiled:
        table = js.diagnostics.summary(draws, np.arange(32) % 4)
        sizes = js.diagnostics.ess_bulk(draws)
        repr(table)
    assert compiled == []
    assert (type(table.mean), table.mean.dtype) == (type(draws["x"]), np.float32)
    np.testing.assert_allclose(sizes["x"], table.ess_bulk[1:])


@pytest.mark.parametrize("shape", [(1, 2), (1, 5), (2, 4), (8, 33)])
@pytest.mark.filterwarnings("error")
def test_awkward_values_give_one_table_inside_and_outside_jit(shape):
    normal = autoregressive(0, shape, 0)
    columns = [normal, normal > 0, 0 * normal, 1e30 * normal, np.where(normal > 1, np.inf, normal)]
    draws = np.stack(columns, -1).astype("f")
    compiled = jax.jit(js.diagnostics.summary)(draws).to_dict()
    for name, column in js.diagnostics.summary(draws).to_dict().items():
        np.testing.assert_allclose(column, compiled[name], rtol=1e-3, err_msg=name)


def test_scores_without_a_table_are_the_same(monkeypatch):
    draws = np.round(autoregressive(0, (4, 100), 0.5), 1)
    tabled = js.diagnostics.rhat(draws)
    monkeypatch.setattr("jaxsample.diagnostics._ranks._LONGEST_TABLE", 0)
    assert js.diagnostics.rhat(draws) == tabled
