import gc
import os
import signal

import jax
import pytest
from jaxtyping import install_import_hook

from tests import typechecker

# Shapes in annotations are checked where no user's input arrives: the public functions have to
# answer bad input with their own messages.
CHECKED = {
    "decoding": ["_blocks", "_race", "_rejection", "_search", "_shortlist"],
    "diagnostics": ["_ranks", "_screen"],
    "direct": ["_bound", "_cells"],
    "_core": ["numerics.moments"],
    "estimate": ["_verdict", "_weighted"],
    "mcmc": [
        "_flat",
        "_tuning.history",
        "_tuning.hmc",
        "_tuning.metric",
        "_tuning.step_size",
        "_tuning.trajectory",
    ],
    "robotics": ["_update"],
    "smc": ["_evidence"],
    "random": ["_threefry", "_transforms"],
    "weights": ["_shares"],
}
install_import_hook(
    [f"jaxsample.{package}.{name}" for package, names in CHECKED.items() for name in names],
    f"{typechecker.__name__}.check",
)

# Most of a test's time is compiling, and these more than halve it. `make test-slow` takes every
# sampler's contract, and the tests that run longest, through the compiler as users have it.
QUICK_COMPILER = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"

jax.config.update("jax_num_cpu_devices", 4)
# Source locations in compiled programs, and frequent collections, would only cost time.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--full-compiler", action="store_true", help="compile with XLA's defaults")
    parser.addoption(
        "--accelerator", action="store_true", help="run an accelerator's programs on the CPU"
    )


def pytest_report_header():
    return f"JAX {jax.__version__}"


def pytest_configure(config):
    if not config.option.full_compiler:
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILER)
    if config.option.accelerator:
        jax.default_backend = lambda: "gpu"
    # A false alarm on a healthy run fails the test that raised it.
    config.addinivalue_line("filterwarnings", "error::jaxsample.SamplingWarning")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Short tests are quicker unoptimised. That also rounds differently, which finds faults."""
    if item.get_closest_marker("cpu_only") and jax.default_backend() != "cpu":
        pytest.skip("this is about a CPU's programs")
    slow, optimised = map(item.get_closest_marker, ("slow", "optimised"))
    runs_long = optimised or (slow and slow.kwargs.get("optimised", True))
    is_off = not (runs_long or item.config.option.full_compiler)
    jax.config.update("jax_disable_most_optimizations", is_off)
    # For the processes that the test starts.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_off)


@pytest.fixture(autouse=True, scope="session")
def shared_programs():
    """Tests far apart share programs, so the caches start as large as they may grow."""
    from jaxsample._core.xla import program_cache, tuned_jit

    tuned_jit._COMPILED.capacity = tuned_jit._TRACED.capacity = program_cache._LARGEST_CAPACITY


@pytest.fixture(autouse=True, scope="session")
def usual_allocator():
    """The processes that tests start, as to measure memory, get the one that users have."""
    os.environ.pop("LD_PRELOAD", None)


@pytest.fixture(scope="session")
def mesh():
    """Four devices, which a CPU simulates."""
    if jax.device_count() < 4:
        pytest.skip("this needs four devices")
    return jax.make_mesh((2, 2), ("rows", "columns"))


@pytest.fixture
def usual_ctrl_c():
    """A job in the background starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def real_data():
    if not os.environ.get("JAXSAMPLE_DATA"):
        pytest.skip("JAXSAMPLE_DATA does not name the folder of real data")
