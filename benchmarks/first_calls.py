"""How long each family's first call takes, in a process that has compiled nothing."""

import os
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxsample as js
from benchmarks.harness import in_new_process, print_header, print_row, require, timed

_IMPORT = (
    "import time, jax; began = time.perf_counter(); import jaxsample; "
    "print(time.perf_counter() - began)"
)
_DATA = np.random.default_rng(0).standard_normal((100, 3), "f")


def regression(x: np.ndarray, y: np.ndarray) -> None:
    weights = numpyro.sample("weights", dist.Normal().expand([2]))
    noise = numpyro.sample("noise", dist.HalfNormal())
    numpyro.sample("y", dist.Normal(x @ weights, noise), obs=y)


def _posterior() -> object:
    return js.from_numpyro(regression, _DATA[:, :2], _DATA[:, 2])


def _fit(key: jax.Array) -> object:
    return js.mcmc.sample(key, _posterior())


def _cross_check(key: jax.Array, result: object) -> object:
    return js.mcmc.cross_check(key, _posterior(), result)


def _generate(key: jax.Array) -> object:
    table = np.resize(_DATA, (7, 50_257))

    def step(cache: None, token: jax.Array) -> tuple[jax.Array, None]:
        return jnp.asarray(table)[token % len(table)], cache

    return js.decoding.generate(key, step, None, np.zeros((8, 1), int), 16, top_k=50, top_p=0.9)


def _bell(x: jax.Array) -> jax.Array:
    return -jnp.sum(x**2) / 2


def _filter(key: jax.Array) -> object:
    model = js.smc.StateSpaceModel(
        jax.random.normal,
        lambda key, x, u: 0.9 * x + jax.random.normal(key),
        lambda y, x, u: _bell(y - x),
    )
    return js.smc.particle_filter(key, model, _DATA[:, 0], num_particles=10_000)


def _localize(key: jax.Array) -> object:
    landmarks = np.float32([[3, 0], [0, 4], [-2, -2]])
    seen = np.stack([np.arange(3), np.hypot(*landmarks.T), np.arctan2(*landmarks.T[::-1])], 1)
    motion = js.robotics.ArcMotion(0.05, 0.05)
    sensor = js.robotics.RangeBearing(landmarks, 0.1, 0.02)
    return js.robotics.localize(key, motion, sensor, np.zeros((1, 2)), seen[None])


def _control(key: jax.Array) -> object:
    controller = js.control.MPPI(
        lambda x, u, t: x + 0.1 * u, lambda x, u, t: x**2, lower=-1.0, upper=1.0
    )
    return controller.step(key, 1.0, controller.init(np.zeros(20)))[0]


CALLS = {
    "`mcmc.sample`": _fit,
    "`mcmc.cross_check`": _cross_check,
    "`smc.temper`": lambda key: js.smc.temper(
        key, dist.Normal(0, 3).expand([3]).to_event(1), _bell, num_particles=1000
    ),
    "`robotics.localize`": _localize,
    "`smc.particle_filter`": _filter,
    "`decoding.sample`": lambda key: js.decoding.sample(
        key, np.resize(_DATA, (8, 50_257)), top_k=50, top_p=0.9
    ),
    "`decoding.generate`": _generate,
    "`direct.from_density`": lambda key: js.direct.from_density(_bell).sample(key, 10_000),
    "`direct.rejection`": lambda key: js.direct.rejection(key, _bell, dist.Cauchy(), 10_000),
    "`estimate.integrate`": lambda key: js.estimate.integrate(key, jnp.exp, 0, 1, 10**6),
    "`control.MPPI.step`": _control,
    "`diffusion.sample`": lambda key: js.diffusion.sample(
        key, lambda x, t: x, (2,), 1000, schedule=js.diffusion.linear_schedule(1000)
    ),
    "`gradients.gumbel_softmax`": lambda key: js.gradients.gumbel_softmax(key, _DATA, 0.5),
    "`random.normal`": lambda key: js.random.normal(key, 10**6),
}


def first_call(name: str) -> float:
    key = jax.block_until_ready(jax.random.key(0))
    earlier = [_fit(key)] if CALLS[name] is _cross_check else []
    result, seconds = timed(CALLS[name], key, *earlier)
    require(np.all(result.ok if hasattr(result, "ok") else np.isfinite(result)), name)
    return seconds


def run() -> None:
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(3)]
    print(f"`import jaxsample` adds {np.median(imports):.3f} s to `import jax`.\n")
    print_header("Call", "First call, s", "With JAX's cache on disk, s")
    for name in CALLS:
        with tempfile.TemporaryDirectory() as folder:
            cache = {
                "JAX_COMPILATION_CACHE_DIR": folder,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            with mock.patch.dict(os.environ, cache):
                print_row(name, *(f"{in_new_process(first_call, name):.1f}" for _ in range(2)))
