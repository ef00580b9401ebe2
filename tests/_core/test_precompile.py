import contextlib
import threading

import jax
import jax.numpy as jnp
import pytest

import jaxsample as js
from jaxsample._core.tracing.functions import trace_function
from jaxsample._core.xla.precompile import precompile
from jaxsample._core.xla.tuned_jit import tuned_jit
from tests.helpers import KEY, compilations


@pytest.fixture
def compilers(monkeypatch):
    """The threads that have been asked to compile."""
    threads, compile_program = [], jax.stages.Lowered.compile

    def watched(lowered):
        threads.append(threading.current_thread())
        return compile_program(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", watched)
    return threads


def test_a_runs_programs_are_compiled_once_each_and_off_the_main_thread(compilers):
    settings = {"kernel": js.mcmc.RandomWalk(1.7), "num_chains": 37, "num_draws": 400}
    with compilations() as names:
        js.mcmc.sample(KEY, lambda x: -jnp.sum(x**2), jnp.zeros(1), **settings)
    assert sum("warm_up" in name for name in names) == sum("draw)" in name for name in names) == 1
    assert len(compilers) >= 5
    assert threading.main_thread() not in compilers


@pytest.mark.parametrize("has_x64", [False, True])
def test_each_new_program_is_rehearsed_and_compiled_once(has_x64):
    apply, rehearsed = tuned_jit()(lambda function, x: function(x)), []
    with jax.enable_x64() if has_x64 else contextlib.nullcontext():
        x = jnp.ones(11)
        with compilations() as names:
            for function in (jnp.sinh, jnp.cosh, jnp.sinh):
                job = trace_function("f", function, x), x
                precompile(lambda job=job: rehearsed.append(apply(*job)), job)
                assert apply(*job).shape == x.shape
    assert len(rehearsed) == len(names) == 2
