import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._core import memory
from jaxsample._core.tracing.functions import trace_function
from jaxsample._core.xla import jitted, program_cache, tuned_jit
from jaxsample._core.xla.program_cache import ProgramCache
from tests.helpers import KEY, compilations, standard_normal


@pytest.fixture
def small_cache(monkeypatch):
    for name in ("_COMPILED", "_TRACED"):
        monkeypatch.setattr(tuned_jit, name, ProgramCache(3))


def num_programs(name):
    gc.collect()
    programs = jax.devices()[0].client.live_executables()
    return sum(program.hlo_modules()[0].name == f"jit_{name}" for program in programs)


@tuned_jit.tuned_jit(static_argnames="power")
def applied(function, x, power=1):
    return function(x) ** power


def call(length=1, power=1, shift=0):
    x = np.ones(length, "f")
    return applied(trace_function("f", lambda x: x + shift, x), x, power)


@pytest.mark.usefixtures("small_cache")
@pytest.mark.parametrize("varied", ["length", "power", "shift"])
def test_ever_new_programs_are_let_go_and_one_in_use_is_kept(varied):
    call()
    with compilations() as names:
        for value in range(2, 9):
            call(**{varied: value})
            assert call() == 1
    assert sum("applied" in name for name in names) == 7
    assert num_programs("applied") == 3


@pytest.mark.usefixtures("small_cache")
def test_a_cycle_longer_than_the_cache_stops_compiling():
    for _ in range(3):
        with compilations() as names:
            for length in range(1, 7):
                call(length)
    assert names == []


@pytest.mark.parametrize(("num_maps", "kept"), [(49, 8), (51, 6)])
def test_programs_are_let_go_when_memory_maps_run_short(monkeypatch, tmp_path, num_maps, kept):
    for name, text in (("_MAPS", "map\n" * num_maps), ("_MOST_MAPS", "100\n")):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(memory, name, tmp_path / name)
    monkeypatch.setattr(program_cache, "_LEAST_CAPACITY", 2)
    monkeypatch.setattr(tuned_jit, "_COMPILED", ProgramCache(100))
    for length in range(1, 9):
        call(length)
    assert num_programs("applied") == kept


def test_fits_on_data_of_new_lengths_leave_no_programs_behind(monkeypatch):
    monkeypatch.setattr(tuned_jit, "_COMPILED", ProgramCache(12))
    before = num_programs("warm_up")
    for length in range(20, 24):
        y = np.linspace(-1, 1, length)
        js.mcmc.sample(KEY, lambda x, y=y: standard_normal(x - y), 0.0, kernel=js.mcmc.RandomWalk())
    assert num_programs("warm_up") - before in (1, 2)


@pytest.mark.usefixtures("small_cache")
@pytest.mark.cpu_only
def test_options_that_the_compiler_refuses_are_left_out(monkeypatch):
    monkeypatch.setattr(jitted, "_REFUSED_OPTIONS", set())
    monkeypatch.setitem(tuned_jit._CPU_OPTIONS, "xla_cpu_dropped", True)
    monkeypatch.setitem(tuned_jit._CPU_OPTIONS, "xla_cpu_enable_fast_min_max", "changed")
    doubled = tuned_jit.tuned_jit(donate_argnums=0)(lambda x: 2 * x)
    assert doubled(jnp.ones(2)).tolist() == [2, 2]
    assert {"xla_cpu_dropped", "xla_cpu_enable_fast_min_max"} == jitted._REFUSED_OPTIONS


def test_a_run_is_compiled_once_under_settings_of_its_own_thread():
    kernel = js.mcmc.RandomWalk(1.7)
    with jax.numpy_rank_promotion("raise"), compilations() as names:
        assert js.mcmc.sample(KEY, standard_normal, np.zeros(2), kernel=kernel, num_chains=41).ok
    assert sum("warm_up" in name for name in names) == 1


@pytest.mark.usefixtures("small_cache")
def test_threads_share_a_cache_that_is_evicting():
    together = threading.Barrier(4)

    def run(shift):
        together.wait()
        return [call(length, shift=shift % 2).sum() for length in range(1, 7)]

    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(run, range(4)))
    chex.assert_trees_all_equal(np.array(sums), np.outer([1, 2, 1, 2], np.arange(1, 7)))
