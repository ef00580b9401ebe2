"""Timing and tables."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

Check = Callable[[Any], None]
# A contender whose runs have taken this long in all gets no more once it has three.
_ENOUGH_SECONDS = 4.0


class Timing(NamedTuple):
    """The median run, and how much longer the first one took."""

    seconds: float
    compile_seconds: float


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    output = jax.block_until_ready(function(*args))
    return output, time.perf_counter() - began


def race(
    contenders: dict[str, Callable[[int], Any]],
    check: Check | dict[str, Check],
    rounds: int = 7,
    burst_seconds: float = 0.0,
    every_round: bool = False,
    wakes: bool = False,
) -> dict[str, Timing]:
    """Time functions of a seed in turn, round after round, and check every output.

    In each round, a function is called with new seeds until `burst_seconds` have passed. A very
    short job would otherwise be timed in the cold caches that the one before it left. Unless
    `every_round` is set, a slow contender sits out the later rounds. With `wakes`, an untimed call
    comes first, so that none is timed on a GPU that has idled through a check.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, function in contenders.items():
            timed_runs = seconds[name][1:]
            if not every_round and len(timed_runs) >= 3 and sum(timed_runs) > _ENOUGH_SECONDS:
                continue
            if wakes:
                timed(function, 0)
            outputs, began = [], time.perf_counter()
            while not outputs or time.perf_counter() - began < burst_seconds:
                output, elapsed = timed(function, len(seconds[name]))
                outputs.append(output)
                seconds[name].append(elapsed)
            for output in outputs:
                (check[name] if isinstance(check, dict) else check)(output)
    medians = {name: float(np.median(times[1:])) for name, times in seconds.items()}
    return {name: Timing(m, max(seconds[name][0] - m, 0)) for name, m in medians.items()}


def over_limit(timings: dict[str, Timing]) -> str:
    """A cell with our time as a multiple of the C loop's, which it takes out of `timings`."""
    limit = timings.pop("C", None)
    return "skipped" if limit is None else f"{timings['ours'].seconds / limit.seconds:.1f}x"


def beside(timings: dict[str, Timing], calls: int = 1) -> tuple[str, str, str]:
    """Cells for "ours": milliseconds a call, seconds to compile, and each peer with its ratio."""
    ours, scale = timings["ours"], 1e3 / calls
    peers = (
        f"{name} {peer.seconds * scale:.4g} ({peer.seconds / ours.seconds:.1f}x)"
        for name, peer in timings.items()
        if name != "ours"
    )
    return f"{ours.seconds * scale:.3g}", f"{ours.compile_seconds:.1f}", "; ".join(peers)


def require(condition: Any, message: str) -> None:
    """A fast wrong answer fails the benchmark."""
    if not condition:
        raise SystemExit(f"Wrong answer: {message}")


def in_new_process(function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
    """Call a module-level function in a new interpreter; None if it runs out of time."""
    code = (
        f"import json; from {function.__module__} import {function.__name__} as function; "
        f"print(json.dumps(function(*{args!r})))"
    )
    try:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return None
    require(done.returncode == 0, done.stderr.decode())
    return json.loads(done.stdout.splitlines()[-1])


def in_fresh_pymc(function: Callable[..., Any], *args: Any, timeout: float) -> Any:
    """`in_new_process`, with empty caches for PyMC's compilers."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={folder}", "NUMBA_CACHE_DIR": folder}
        with mock.patch.dict(os.environ, caches):
            return in_new_process(function, *args, timeout=timeout)


def peak_megabytes() -> float:
    """The most memory that this process, or its accelerator, has held."""
    import resource

    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e6
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, `ru_maxrss` starts from the parent process's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def print_setting() -> None:
    packages = filter(
        is_installed,
        ("jax", "numpy", "scipy", "numpyro", "blackjax", "cuthbert", "emcee", "transformers"),
    )
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"Python {platform.python_version()}, {versions}")
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores", flush=True
    )


def print_header(*headings: str) -> None:
    print_row(*headings)
    print("|" + "---|" * len(headings))


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
