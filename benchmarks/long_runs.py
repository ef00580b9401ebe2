"""The memory of a million chains, and the cost of checkpoints."""

import tempfile
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks.harness import (
    in_new_process,
    peak_megabytes,
    print_header,
    print_row,
    require,
    timed,
)
from jaxsample.mcmc._driver.checkpointer import Checkpointer

RUN_SECONDS = 60
_rng = np.random.default_rng(0)
FEATURES = _rng.standard_normal((1000, 25), "f")
OUTCOMES = (_rng.logistic(size=1000) < FEATURES @ _rng.normal(0, 0.3, 25)).astype("f")


def logistic(weights: jax.Array) -> jax.Array:
    logits = FEATURES @ weights
    return jnp.sum(OUTCOMES * logits - jax.nn.softplus(logits)) - weights @ weights / 2


def million_chains(kernel: str, num_warmup: int, num_draws: int) -> tuple[float, float]:
    result, seconds = timed(
        lambda: js.mcmc.sample(
            jax.random.key(0),
            lambda x: -jnp.sum(x**2) / 2,
            jnp.zeros(10),
            kernel=js.mcmc.HMC() if kernel == "HMC" else js.mcmc.RandomWalk(0.75),
            num_chains=10**6,
            num_warmup=num_warmup,
            num_draws=num_draws,
            store="moments",
            progress=False,
        )
    )
    moments = result.moments
    require(result.ok and (abs(moments.mean) < 5 * moments.mcse).all(), "a million chains' means")
    require((abs(moments.sd - 1) < 0.002).all(), "a million chains' spreads")
    return peak_megabytes(), seconds


def memory() -> None:
    print_header("Kernel", "Warm-up + draws", "Peak MB", "Seconds")
    for kernel, num_warmup, lengths in (("HMC", 60, (48, 384)), ("RandomWalk", 200, (96, 768))):
        for num_draws in lengths:
            peak, seconds = in_new_process(million_chains, kernel, num_warmup, num_draws)
            print_row(
                f"`{kernel}`", f"{num_warmup} + {num_draws:,}", f"{peak:,.0f}", f"{seconds:.0f}"
            )


def regression_run(num_draws: int, thin: int, is_saved: bool) -> tuple[float, list[float], float]:
    """Seconds in all, with compiling, and in each save; and a sum of the draws."""
    save, saves = Checkpointer._save, []

    def timed_save(*arguments: object) -> None:
        began = time.perf_counter()
        save(*arguments)
        saves.append(time.perf_counter() - began)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Checkpointer, "_save", timed_save),
    ):
        result, seconds = timed(
            lambda: js.mcmc.sample(
                jax.random.key(0),
                logistic,
                jnp.zeros(25),
                num_draws=num_draws,
                thin=thin,
                checkpoint=folder if is_saved else None,
                progress=False,
            )
        )
    require(result.ok, "the regression is not ok")
    return seconds, saves, float(np.ascontiguousarray(result.draws).sum(dtype=float))


def checkpoints() -> None:
    short, long = (in_new_process(regression_run, 1000, thin, False)[0] for thin in (1, 21))
    num_steps = int((RUN_SECONDS - short) * 20_000 / (long - short))
    print_header(
        "Draws kept", "Plain, s", "With checkpoints, s", "Share spent saving", "Each save, s"
    )
    for thin in (1, 20):
        runs = [
            in_new_process(regression_run, num_steps // thin, thin, is_saved)
            for is_saved in (False, True)
        ]
        require(len({total for *_, total in runs}) == 1, "checkpoints changed the draws")
        (plain, *_), (seconds, saves, _) = runs
        print_row(
            f"{64 * (num_steps // thin) * 25 * 4 / 1e6:,.0f} MB",
            f"{plain:.1f}",
            f"{seconds:.1f}",
            f"{sum(saves) / seconds:.1%}",
            ", ".join(f"{each:.2f}" for each in saves),
        )
