"""Each family at a size that fills a GPU. A job's sizes are divided by `shrink`."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks import chains, decoding, filters, gradients, noise, robots, series
from benchmarks.harness import Check, is_installed, race, timed

HEADINGS = ("Job", "jaxsample, ms", "Peers, ms")
Rows = Iterator[tuple[str, ...] | None]
Contenders = dict[str, Callable[[int], Any]]

# NumPy does this share of a job, and its time is scaled up.
_NUMPY_SHARE = 0.02
_CALLS_IN_A_ROW = 50


def normals(shrink: int) -> Rows:
    size, keys = 10**8 // shrink, list(jax.random.split(jax.random.key(0), 64))
    peer = jax.jit(jax.random.normal, static_argnums=1)
    contenders = {
        "ours": lambda seed: js.random.normal(keys[seed], (size,)),
        "`jax.random`": lambda seed: peer(keys[seed], (size,)),
        "NumPy": lambda seed: np.random.default_rng(seed).standard_normal(_part(size), "f"),
    }
    yield _compile(contenders)
    yield _row(f"{size:,} normals", contenders, lambda draws: noise.check(draws[::10]), rounds=15)


def random_walk(dimension: int, thin: int, shrink: int) -> Rows:
    starts = np.random.default_rng(99).standard_normal((65_536 // shrink, dimension), np.float32)
    job = (jnp.asarray(starts), 2.38 / dimension**0.5, thin)
    contenders = {"ours": chains.our_walk(*job), "JAX": chains.plain_walk(*job)}
    if is_installed("blackjax"):
        contenders["BlackJAX"] = chains.blackjax_walk(*job)
    checks = dict.fromkeys(contenders, chains.check)
    contenders["NumPy"] = functools.partial(
        chains.numpy_walk, starts, *job[1:], num_steps=_part(chains.NUM_STEPS)
    )
    checks["NumPy"] = lambda draws: noise.check(draws[:, -1].ravel())
    yield _compile(contenders)
    title = f"`RandomWalk`, {len(starts):,} chains, d = {dimension}, keeping 1 step in {thin}"
    yield _row(title, contenders, checks)


def motion(name: str, shrink: int) -> Rows:
    size = 10**7 // shrink
    contenders = robots.movers(name, size) | {"NumPy": robots.movers(name, _part(size))["NumPy"]}
    like = robots.like(np.stack(robots.movers(name, 10**6)["NumPy"](99), 1))

    def check(poses: Any) -> None:
        like(jax.tree.map(lambda leaf: leaf[: 10**6], poses))

    yield _compile(contenders)
    yield _row(f"`{name}`, {size:,} particles", contenders, check, rounds=5)


def tokens(name: str, shrink: int) -> Rows:
    """Calls follow one another with no wait between them, as the steps of a model do."""
    host, job = decoding.normal_logits(max(128 // shrink, 2), 128_256), decoding.JOBS[name]

    def ours(key: jax.Array, logits: jax.Array) -> jax.Array:
        settings = {"temperature": job.temperature, "top_k": job.k, "top_p": job.p}
        return js.decoding.sample(key, logits, **settings).tokens

    def in_a_row(call: Callable[[int], Any], seed: int) -> list[int]:
        for turn in range(_CALLS_IN_A_ROW):
            drawn = call(seed * _CALLS_IN_A_ROW + turn)
        return drawn.tolist()

    logits = jnp.asarray(host)
    calls = {
        "ours": decoding.keyed(jax.jit(ours), logits),
        "outside `jit`": decoding.keyed(ours, logits),
    } | decoding.peers_on_device(logits, job)
    contenders = {name: functools.partial(in_a_row, call) for name, call in calls.items()}
    check = decoding.checker(host, job)
    yield _compile(calls)
    title = "A token from {} x {:,} logits, {}".format(*host.shape, name)
    yield _row(title, contenders, check, rounds=3, calls=_CALLS_IN_A_ROW)


def particle_filter(size: int, shrink: int) -> Rows:
    title = f"Particle filter, {(size := size // shrink):,} particles"
    if not os.environ.get("JAXSAMPLE_DATA"):
        yield from (None, (title, "skipped: no JAXSAMPLE_DATA"))
        return
    returns = series.pound_returns().astype("f")
    contenders = {
        "ours": filters.our_filter(returns, size),
        "JAX": filters.plain_filter(returns, size),
    }
    if is_installed("cuthbert"):
        contenders["cuthbert"] = filters.cuthbert_filter(returns, size)
    yield _compile(contenders)
    yield _row(title, contenders, filters.near_exact(size), rounds=3)


def draw_with_gradient(name: str, shrink: int) -> Rows:
    rows = max(16_384 // shrink, gradients.ROWS)
    contenders = gradients.draws_with_gradients(name, rows)
    like = gradients.like(contenders.pop("NumPy")(99))
    yield _compile(contenders)
    yield _row(f"{name} and its gradient, {rows:,} x {gradients.COLUMNS:,}", contenders, like)


def _part(size: int) -> int:
    return round(size * _NUMPY_SHARE)


def _compile(contenders: Contenders) -> None:
    for contender in contenders.values():
        timed(contender, 0)


def _row(
    title: str,
    contenders: Contenders,
    check: Check | dict[str, Check],
    rounds: int = 7,
    calls: int = 1,
) -> tuple[str, ...]:
    times = {
        name: 1e3 * timing.seconds / calls / (_NUMPY_SHARE if name == "NumPy" else 1)
        for name, timing in race(contenders, check, rounds, wakes=True).items()
    }
    ours = times.pop("ours")
    own = f"{ours:.3g}"
    if eager := times.pop("outside `jit`", None):
        own += f"; outside `jit` {eager:.3g}"
    peers = (f"{name} {time:,.4g} ({time / ours:,.1f}x)" for name, time in times.items())
    return title, own, "; ".join(peers)
