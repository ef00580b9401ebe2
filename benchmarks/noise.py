"""Normal draws."""

import functools
from typing import Any

import jax
import numpy as np

import jaxsample as js
from benchmarks import limits
from benchmarks.harness import over_limit, print_header, print_row, race, require


def run() -> None:
    print_header(
        "Normals", "jaxsample, ns", "Compile, s", "NumPy, ns", "`jax.random`, ns", "Time over C"
    )
    for power, rounds in ((7, 15), (8, 3)):
        size = 10**power
        peer = jax.jit(jax.random.normal, static_argnums=1)
        contenders = {
            "ours": lambda seed, n=size: js.random.normal(jax.random.key(seed), (n,)),
            "numpy": lambda seed, n=size: np.random.default_rng(seed).standard_normal(n, "f"),
            "jax": lambda seed, n=size, peer=peer: peer(jax.random.key(seed), (n,)),
        }
        if limits.library():
            contenders["C"] = functools.partial(limits.normals, size)
        timings = race(contenders, check, rounds)
        limit, ours = over_limit(timings), timings.pop("ours")
        print_row(
            f"1e{power}",
            f"{ours.seconds / size * 1e9:.2f}",
            f"{ours.compile_seconds:.1f}",
            *(
                f"{peer.seconds / size * 1e9:.1f} ({peer.seconds / ours.seconds:.1f}x)"
                for peer in timings.values()
            ),
            limit,
        )


def check(draws: Any) -> None:
    some = np.asarray(draws)[::10].astype(float)
    error = 5 * some.size**-0.5
    require(abs(some.mean()) < error and abs(some.std() - 1) < error, "the draws are not normal")
