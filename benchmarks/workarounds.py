"""What each workaround in `_core/xla` is worth: a job with it, and with it taken out."""

import multiprocessing
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks import chains, decoding, diffusion, direct, robots
from benchmarks.harness import print_header, print_row, timed
from jaxsample._core.xla import batch_last, fast_functions, fusion, running_sum, tuned_jit

_ROUNDS = 7
_HOMES = (batch_last, fast_functions, fusion, running_sum, tuned_jit)
_NORMALS = np.random.default_rng(0).standard_normal((4096, 32), "f")


def _logistic(weights: jax.Array) -> jax.Array:
    return jax.nn.log_sigmoid(_NORMALS[:1000] @ weights).sum() - (weights**2).sum()


def _regression(x: jax.Array) -> jax.Array:
    errors = _NORMALS[:400, 0] - x[0] - x[1] * _NORMALS[:400, 1]
    return -(errors**2 * jnp.exp(-2 * x[2]) / 2 + x[2]).sum()


def _mixture(x: jax.Array) -> jax.Array:
    data = _NORMALS[:1000, 0] + 3 * np.sign(_NORMALS[:1000, 1])
    return jnp.logaddexp(-((data - x[0] - 3) ** 2) / 2, -((data - x[1] + 3) ** 2) / 2).sum()


def _tokens(**settings: Any) -> Callable[[int], Any]:
    logits = jnp.asarray(decoding.normal_logits(32, 128_256))
    return decoding.keyed(lambda key, rows: js.decoding.sample(key, rows, **settings), logits)


def _chains(target: Any, dimension: int, **sizes: int) -> Callable[[int], Any]:
    return lambda seed: js.mcmc.sample(jax.random.key(seed), target, np.zeros(dimension), **sizes)


def _mapped_filters() -> Callable[[int], Any]:
    model = js.smc.StateSpaceModel(
        jax.random.normal,
        lambda key, x, u: 0.9 * x + 0.3 * jax.random.normal(key),
        lambda y, x, u: chains.log_density(y - x),
    )
    run = jax.jit(jax.vmap(lambda key: js.smc.particle_filter(key, model, _NORMALS[:200, 0]).mean))
    return lambda seed: run(jax.random.split(jax.random.key(seed), 8))


# Each makes a function of a seed.
JOBS: dict[str, Callable[[], Callable[[int], Any]]] = {
    "`HMC`, regression": lambda: _chains(_regression, 3, num_draws=3000),
    "`HMC`, mixture": lambda: _chains(_mixture, 2),
    "`HMC`, logistic": lambda: _chains(_logistic, 32),
    "`ArcMotion`": lambda: robots.movers("ArcMotion", 10**6)["ours"],
    "Filters under `vmap`": _mapped_filters,
    "Resampling": lambda: direct.resample(10**7)[0]["ours"],
    "`importance`": lambda: direct.importance(10**6)[0]["ours"],
    "Top-k": lambda: _tokens(top_k=50, top_p=0.9),
    "Diffusion": lambda: diffusion.ours(10**4),
}


# A workaround's name, what takes its place, and the job that is timed.
REMOVALS: list[tuple[str, Any, str]] = [
    ("materialize", lambda values: values, "`ArcMotion`"),
    (
        "skip_unneeded_rows",
        lambda _, function, *args: function(*args),
        "Filters under `vmap`",
    ),
    ("short_loop", lambda n, body, x: jax.lax.fori_loop(0, n, body, x, unroll=True), "Top-k"),
    ("fused_sum_length", lambda length: length, "Top-k"),
    ("running_sum", lambda values: values.cumsum(dtype=values.dtype), "Resampling"),
    ("top_k", jax.lax.top_k, "`importance`"),
    ("_PLAIN_CPU_OPTIONS", {}, "`HMC`, regression"),
    ("over_last_axis", lambda f, *batches: jax.vmap(f, -1, -1)(*batches), "`HMC`, mixture"),
    (
        "vmap_last",
        lambda f, flags, *args: jax.vmap(f, [-1 if x else None for x in flags], -1)(*args),
        "Diffusion",
    ),
    ("with_fast_functions", lambda functions: functions, "`ArcMotion`"),
    ("with_fast_logaddexp", lambda functions: functions, "`HMC`, logistic"),
]


def run() -> None:
    print_header("Taken out", "Job", "With it, ms", "Without, ms", "Ratio")
    for row, (name, _, job) in enumerate(REMOVALS):
        kept, removed = compare(job, row)
        times = (f"{1e3 * seconds:.3g}" for seconds in (kept, removed))
        print_row(f"`{name}`", job, *times, f"{removed / kept:.1f}x")


def compare(job: str, row: int) -> np.ndarray:
    """Median seconds. Each version has a process of its own, and they take turns."""
    context, workers = multiprocessing.get_context("spawn"), []
    for removal in (None, row):
        near, far = context.Pipe()
        context.Process(target=_work, args=(job, removal, far), daemon=True).start()
        far.close()
        workers.append(near)

    def seconds(worker: Connection, seed: int) -> float:
        worker.send(seed)
        return worker.recv()

    for worker in workers:
        worker.recv()
    return np.median([[seconds(each, seed) for each in workers] for seed in range(_ROUNDS)], 0)


def _work(job: str, row: int | None, parent: Connection) -> None:
    if row is not None:
        _take_out(*REMOVALS[row][:2])
    call = JOBS[job]()
    parent.send(timed(call, _ROUNDS)[1])
    for _ in range(_ROUNDS):
        parent.send(timed(call, parent.recv())[1])


def _take_out(name: str, replacement: Any) -> None:
    for family in js.__all__:
        getattr(js, family)
    original = next(vars(each)[name] for each in _HOMES if name in vars(each))
    for key, module in list(sys.modules.items()):
        if key.startswith("jaxsample.") and vars(module).get(name) is original:
            setattr(module, name, replacement)
