import json
import shutil
import signal
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxsample as js
from jaxsample._core import loop
from jaxsample._core.storage import checkpoint
from jaxsample.mcmc._driver import lengths
from jaxsample.mcmc._driver.run import Driver
from tests.hard_targets import far_modes, wide
from tests.helpers import KEY, assert_mean, assert_moments
from tests.mcmc.saved_runs import (
    DEATHS,
    MEAN,
    STORED,
    by_hmc,
    by_the_other_kernels,
    on_the_circle,
    shifted,
)

# As in the processes that it starts, whose draws it compares bit for bit.
pytestmark = pytest.mark.optimised


@pytest.fixture(scope="module")
def unbroken():
    return by_hmc(None)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    by_hmc(folder)
    return folder


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(loop, "_MOST_GROWTH", 1)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_same(result, expected):
    fields = ("draws", "stats", "moments", "tuning", "acceptance_rate", "outputs")
    chex.assert_trees_all_equal(
        *([getattr(r, name) for name in fields] for r in (result, expected))
    )
    assert (result.num_warmup, result.problems) == (expected.num_warmup, expected.problems)


def press_ctrl_c(monkeypatch, stage, calls):
    """During the given chunk of a stage."""
    function, made = getattr(Driver, stage), []

    def pressing(*arguments):
        made.append(None)
        if len(made) == calls:
            signal.raise_signal(signal.SIGINT)
        return function(*arguments)

    monkeypatch.setattr(Driver, stage, pressing)


def test_a_finished_run_is_read_back_without_a_step_or_a_write(finished, unbroken, monkeypatch):
    before = contents(finished)
    monkeypatch.setattr(Driver, "_warm_up", None)
    monkeypatch.setattr(Driver, "_draw", None)
    assert_same(by_hmc(finished), unbroken)
    assert contents(finished) == before
    np.testing.assert_array_equal(js.mcmc.read_draws(finished)["x"], unbroken.draws)


def test_a_finished_run_can_be_extended_but_not_shortened(tmp_path, unbroken):
    by_hmc(tmp_path, num_draws=50)
    assert_same(by_hmc(tmp_path, num_warmup=None, num_chains=None), unbroken)
    with pytest.raises(ValueError, match="Ask for 100 or more"):
        by_hmc(tmp_path, num_draws=50)


@pytest.mark.usefixtures("short_chunks", "usual_ctrl_c")
def test_ctrl_c_keeps_what_was_drawn(tmp_path, unbroken, monkeypatch):
    for stage in ("_warm_up", "_draw"):
        press_ctrl_c(monkeypatch, stage, calls=4)
        with pytest.raises(KeyboardInterrupt, match="The same call goes on"):
            by_hmc(tmp_path)
    drawn = js.mcmc.read_draws(tmp_path)["x"]
    assert 0 < drawn.shape[1] < 100
    np.testing.assert_array_equal(drawn, unbroken.draws[:, : drawn.shape[1]])
    assert_same(by_hmc(tmp_path), unbroken)


@pytest.mark.slow
def test_a_run_that_is_killed_three_times_equals_an_unbroken_one(tmp_path, unbroken):
    reached = []
    for when in DEATHS:
        command = [sys.executable, "-m", "tests.mcmc.saved_runs", "die", tmp_path, when]
        assert subprocess.run(command, cwd=STORED.parents[2]).returncode == -signal.SIGKILL
        assert bool(list(tmp_path.glob("*.partial"))) == (when == "saving")
        folder = checkpoint.Folder(tmp_path)
        reached.append(folder.read_record(folder.last)[DEATHS[when][0]])
    assert 0 < reached[0] <= 60 < reached[1] <= 100 < reached[2] <= 200
    assert_same(by_hmc(tmp_path), unbroken)


@pytest.mark.slow
@pytest.mark.usefixtures("short_chunks", "usual_ctrl_c")
def test_a_run_that_chooses_its_lengths_chooses_the_same_after_each_break(tmp_path, monkeypatch):
    def sample(folder):
        # So far out that the first warm-up is too short.
        kernel = js.mcmc.RandomWalk(1.0)
        init = np.array([500.0, 0.0])
        return by_hmc(folder, init=init, kernel=kernel, num_warmup=None, num_draws=None, thin=1)

    monkeypatch.setattr(lengths, "_MOST_DOUBLINGS", 2)
    expected, result, breaks = sample(None), None, 0
    assert (expected.num_warmup, expected.num_draws) == (4000, 2048)
    while result is None:
        with monkeypatch.context() as patch:
            press_ctrl_c(patch, "_draw", calls=25)
            try:
                result = sample(tmp_path)
            except KeyboardInterrupt:
                breaks += 1
    assert breaks >= 5
    assert_same(result, expected)
    assert result.stop_reason == expected.stop_reason


@pytest.mark.usefixtures("short_chunks")
def test_a_save_holds_only_the_new_draws_and_a_missing_one_is_noticed(tmp_path):
    by_hmc(tmp_path, checkpoint_seconds=0)
    records = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/record.json"))]
    sizes = [record["arrays"]["draws"][0][1][0] for record in records if record["arrays"]["draws"]]
    assert sum(sizes) == 100
    assert max(sizes) <= 6
    shutil.rmtree(sorted(tmp_path.iterdir())[3])
    with pytest.raises(ValueError, match=r"damaged: the draws after the first \d+ are missing"):
        by_hmc(tmp_path)


def test_after_a_failed_write_the_same_call_goes_on(tmp_path, unbroken, monkeypatch):
    by_hmc(tmp_path, num_draws=50)
    with monkeypatch.context() as patch:
        patch.setattr(json, "dump", None)
        with pytest.raises(OSError, match="Could not write a checkpoint"):
            by_hmc(tmp_path)
    assert js.mcmc.read_draws(tmp_path)["x"].shape[1] == 50
    assert_same(by_hmc(tmp_path), unbroken)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, r"the key is .*\[0, 0\] there, and .*\[0, 1\] here"),
        ({"mean": MEAN + np.float32(1e-3)}, "the target's log density is"),
        ({"init": np.zeros((3, 2))}, r"the shape of a position is x: float32\[2\] there"),
        ({"init": np.ones(2)}, "init is 0 there, and 1 here"),
        ({"num_chains": 64}, "num_chains is 32 there, and 64 here"),
        ({"num_warmup": 161}, "num_warmup is 160 there, and 161 here"),
        ({"thin": 1}, "thin is 3 there, and 1 here"),
        ({"store": "moments"}, "store is draws there"),
        ({"keep": lambda x: x}, "what is judged is"),
        ({"judge": lambda x: 2 * x}, "the judged value x is"),
        ({"kernel": js.mcmc.RandomWalk()}, "kernel is HMC there, and RandomWalk here"),
        ({"kernel": js.mcmc.HMC(0.9)}, "kernel.target_acceptance is 0.85 there, and 0.9 here"),
        ({"kernel": js.mcmc.HMC(metric="diagonal")}, "kernel.metric is None there"),
    ],
)
def test_another_run_is_refused_by_name_and_nothing_is_overwritten(finished, change, named):
    before = contents(finished)
    with pytest.raises(ValueError, match=named):
        by_hmc(finished, num_draws=200, **change)
    assert contents(finished) == before


def test_a_target_that_only_rounds_differently_is_the_same(finished, unbroken):
    def expanded(x):
        return -sum((x[i] - MEAN[i]) * (x[i] / 6 - MEAN[i] / 6) * 3 for i in (1, 0))

    sizes = {"num_chains": 32, "num_draws": 100, "thin": 3}
    result = js.mcmc.sample(KEY, expanded, np.zeros(2), checkpoint=finished, **sizes)
    np.testing.assert_array_equal(result.draws, unbroken.draws)


def test_a_change_that_only_rare_draws_would_show_is_refused(tmp_path):
    def tail(keep):
        return by_hmc(tmp_path, store="moments", keep=keep)

    assert tail(lambda x: x[0] > 50).moments.mean == tail(lambda x: x[0] > 50).moments.mean == 0
    with pytest.raises(ValueError, match="a number in keep is 50 there, and 60 here"):
        tail(lambda x: x[0] > 60)
    with pytest.raises(ValueError, match="the checksum of keep"):
        tail(lambda x: abs(x[0]) > 50)


def test_another_support_is_refused(finished):
    def bounded(x):
        return jnp.where(abs(x - MEAN).max() < 4.5, shifted(MEAN, x), -np.inf)

    with pytest.raises(ValueError, match=r"far from the chains, the target's log .* -inf here"):
        js.mcmc.sample(KEY, bounded, np.zeros(2), num_draws=100, thin=3, checkpoint=finished)


@pytest.mark.slow
def test_another_chance_in_an_exact_draw_is_refused(tmp_path):
    def coin(chance):
        kernel = js.mcmc.Gibbs({"k": lambda key, _: 1 * jax.random.bernoulli(key, chance)})
        return js.mcmc.sample(KEY, None, {"k": 0}, kernel=kernel, checkpoint=tmp_path)

    assert_same(coin(0.002), coin(0.002))
    with pytest.raises(ValueError, match=r"a number in kernel.updates\[0\].draw is 0.002 there"):
        coin(0.001)


# Format 3 holds these runs just as format 2 does.
FORMATS = pytest.mark.parametrize("version", ["format-1", "format-2"])


@FORMATS
def test_the_committed_draws_open_and_go_on(tmp_path, version):
    shutil.copytree(STORED / version / "draws", tmp_path / "copy")
    stored = js.mcmc.read_draws(tmp_path / "copy")["x"]
    assert stored.shape == (32, 10, 2)
    result = by_hmc(tmp_path / "copy")
    np.testing.assert_array_equal(result.draws[:, :10], stored)
    assert_moments(result.draws, MEAN, np.eye(2))


@FORMATS
@pytest.mark.slow(optimised=False)
def test_the_committed_angles_open_and_go_on(tmp_path, version):
    shutil.copytree(STORED / version / "circle", tmp_path / "copy")
    stored = js.mcmc.read_draws(tmp_path / "copy")["x"]
    on_the_circle(tmp_path / "copy", num_draws=100)
    draws = on_the_circle(tmp_path / "copy", num_draws=200).draws
    np.testing.assert_array_equal(draws[:, :10], stored)
    assert_mean(np.cos(draws), special.i1e(4) / special.i0e(4))


@FORMATS
@pytest.mark.slow
def test_the_committed_moments_open_and_go_on(tmp_path, version):
    shutil.copytree(STORED / version / "moments", tmp_path / "copy")
    moments = by_the_other_kernels(tmp_path / "copy", num_draws=3000).moments
    for name, mean in moments.mean.items():
        assert abs(mean - (1.25 if name == "k" else 1)) < 4.5 * moments.mcse[name]


@pytest.mark.slow
def test_the_other_kernels_resume_exactly_and_know_their_proposals(tmp_path):
    by_the_other_kernels(tmp_path / "new", num_draws=1500)
    with pytest.raises(ValueError, match=r"result of kernel.kernel.updates\[1\].propose"):
        by_the_other_kernels(tmp_path / "new", width=2.1, num_draws=3000)
    assert_same(*(by_the_other_kernels(at, num_draws=3000) for at in (tmp_path / "new", None)))


@pytest.mark.slow(optimised=False)
def test_a_run_saved_without_jumps_goes_on_with_them(tmp_path, monkeypatch):
    def run(num_draws):
        kernel = js.mcmc.ParallelTempering(wide(1), js.mcmc.RandomWalk(1.0), 6)
        sizes = {"num_warmup": 300, "num_draws": num_draws, "checkpoint": tmp_path}
        return js.mcmc.sample(jax.random.key(0), far_modes, np.zeros(1), kernel=kernel, **sizes)

    with monkeypatch.context() as patch:
        patch.setattr("jaxsample.mcmc._kernels.tempering.find_peaks", lambda *_: None)
        saved = run(1000).draws
    np.testing.assert_array_equal(run(2000).draws[:, :1000], saved)


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="needs a folder"):
        by_hmc(None, checkpoint_seconds=1)
    with pytest.raises(ValueError, match="0 or more"):
        by_hmc(tmp_path, checkpoint_seconds=np.nan)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda mean: by_hmc(tmp_path, mean=mean))(MEAN)
    with pytest.raises(ValueError, match="no checkpoint"):
        js.mcmc.read_draws(tmp_path)
