"""Our programs and plain JAX's, compiled for an H100 on a machine with no GPU, and counted."""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import jaxsample as js
from benchmarks import chains, gradients, robots
from benchmarks import decoding_peers as peers
from benchmarks.gpu.counts import Counts, count
from benchmarks.harness import print_header, print_row
from jaxsample._core.parallel.devices import Devices
from jaxsample.mcmc._driver import programs
from jaxsample.mcmc._driver.job import set_up

LOGITS = jax.ShapeDtypeStruct((128, 128_256), np.float32)


class Row(NamedTuple):
    """Both functions take a key and arrays of these shapes."""

    ours: Callable[..., Any]
    plain: Callable[..., Any]
    shapes: tuple[jax.ShapeDtypeStruct, ...] = ()


class Census(NamedTuple):
    counts: Counts
    temporary_bytes: int
    compile_seconds: float


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _tokens(plain: Callable[..., Any], *arguments: Any, **settings: Any) -> Row:
    return Row(
        lambda key, logits: js.decoding.sample(key, logits, **settings).tokens,
        lambda key, logits: plain(key, logits, *arguments),
        (LOGITS,),
    )


def _motion(name: str) -> Row:
    model, _, control = robots.MOTIONS[name]
    return Row(
        lambda key, *arrays: js.robotics.propagate(key, model, *arrays),
        functools.partial(robots.plain_motion, name),
        (_floats(10**7, 3), _floats(robots.STEPS, len(control))),
    )


def _our_walk(key: jax.Array, starts: jax.Array, counts: jax.Array) -> Any:
    """The program for the draws. Its loop over blocks of steps counts as one turn."""
    kernel = js.mcmc.RandomWalk(1.7)
    job = set_up(chains.log_density, np.zeros(2), Devices(), kernel=kernel)
    state = job.transition.init(starts.T)
    zeros = jnp.zeros(len(starts))
    totals = zeros, zeros.astype(int), None
    first = programs.Chains(state, kernel.init_tuning(state), None, None, *totals)
    store = programs.empty_segment(job.transition, first, num_draws=1)
    return programs.draw(key, job.transition, first, store, None, *counts)


def _blackjax_walk(key: jax.Array, starts: jax.Array, counts: jax.Array) -> Any:
    import blackjax

    algorithm = blackjax.normal_random_walk(chains.log_density, jnp.full(2, 1.7))

    def step(state: Any, key: jax.Array) -> tuple[Any, None]:
        return jax.vmap(algorithm.step)(jax.random.split(key, len(starts)), state)[0], None

    return jax.lax.scan(step, jax.vmap(algorithm.init)(starts), jax.random.split(key, 16))[0]


def _with_gradient(draw: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda key, logits: (draw(key, logits) ** 2).sum(), 1)


ROWS = {
    "10⁸ normals": Row(
        *(functools.partial(m.normal, shape=(10**8,)) for m in (js.random, jax.random))
    ),
    **{name: _motion(name) for name in robots.MOTIONS},
    "RandomWalk": Row(
        _our_walk, _blackjax_walk, (_floats(65_536, 2), jax.ShapeDtypeStruct((4,), np.int32))
    ),
    "Gumbel-Softmax": Row(
        *map(_with_gradient, gradients.DRAWS["`gumbel_softmax`"]), (_floats(65_536, 256),)
    ),
    "Temperature": _tokens(peers.jax_categorical, 0.8, temperature=0.8),
    "Top-k, then top-p": _tokens(peers.jax_top_k, 1.0, 50, 0.9, top_k=50, top_p=0.9),
    "Top-p": _tokens(peers.jax_sort, 1.0, np.zeros(128, int), 0.9, top_p=0.9),
}


def census(function: Callable[..., Any], *shapes: jax.ShapeDtypeStruct) -> Census:
    key = jax.eval_shape(jax.random.key, 0)
    arguments = [shape.update(sharding=_h100()) for shape in (key, *shapes)]
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        lowered = jax.jit(function).lower(*arguments)
    began = time.perf_counter()
    # The library that sorts long rows would ask the device how much memory it needs.
    program = lowered.compile({"xla_gpu_deviceless_cub_mode": "DEVICELESS_CUB_WITH_FALLBACK"})
    seconds = time.perf_counter() - began
    return Census(count(program.as_text()), program.memory_analysis().temp_size_in_bytes, seconds)


@functools.cache
def _h100() -> jax.NamedSharding:
    description = Path(os.environ["JAXSAMPLE_DATA"], "gpu", "h100_sxm.txtpb").read_text()
    found = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(np.array(found.devices), ("gpu",)), jax.P())


def main() -> None:
    print("Each cell is jaxsample's, then plain JAX's.\n")
    print_header("Program", "Launches", "Host waits", "MB moved", "Temporary MB", "Compile, s")
    for name, row in ROWS.items():
        pair = (census(function, *row.shapes) for function in (row.ours, row.plain))
        figures = [(*counts[:2], counts.bytes / 1e6, held / 1e6, s) for counts, held, s in pair]
        print_row(name, *(f"{a:,.0f}; {b:,.0f}" for a, b in zip(*figures, strict=True)))


if __name__ == "__main__":
    main()
