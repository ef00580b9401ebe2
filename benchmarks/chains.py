"""Steps per second of many chains on a standard normal."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks import limits
from benchmarks.harness import (
    in_new_process,
    is_installed,
    over_limit,
    peak_megabytes,
    print_header,
    print_row,
    race,
    require,
)

NUM_STEPS = 2000


def log_density(x: jax.Array) -> jax.Array:
    return -0.5 * jnp.sum(x**2)


def random_walk() -> None:
    num_chains = 4096
    print_header("Job", "jaxsample, M steps/s", "Compile, s", "NumPy", "BlackJAX", "Time over C")
    for dimension, thin in ((2, 20), (32, 20), (2, 1)):
        starts = np.random.default_rng(99).standard_normal((num_chains, dimension), np.float32)
        job = (starts, 2.38 / dimension**0.5, thin)
        contenders = {"ours": our_walk(*job), "NumPy": functools.partial(numpy_walk, *job)}
        if is_installed("blackjax"):
            contenders["BlackJAX"] = blackjax_walk(*job)
        if limits.library():
            contenders["C"] = functools.partial(limits.random_walk, *job, NUM_STEPS)
        timings = race(contenders, check, rounds=5)
        rates = {name: num_chains * NUM_STEPS / t.seconds / 1e6 for name, t in timings.items()}
        print_row(
            f"{num_chains:,} chains, d = {dimension}, keeping 1 in {thin}",
            f"{rates['ours']:.1f}",
            f"{timings['ours'].compile_seconds:.1f}",
            *(
                f"{rates[peer]:.1f} ({rates['ours'] / rates[peer]:.1f}x)"
                if peer in rates
                else "skipped"
                for peer in ("NumPy", "BlackJAX")
            ),
            over_limit(timings),
        )


def scaling() -> None:
    """The row with 64 chains shows the memory that Python, JAX and the compiler take."""
    print_header("Kernel, d = 10", "Chains", "Seconds", "Peak memory, MB")
    for kernel in ("RandomWalk", "HMC"):
        for num_chains in (64, 4096, 40_960):
            seconds, megabytes = in_new_process(time_and_memory, kernel, num_chains)
            print_row(kernel, f"{num_chains:,}", f"{seconds:.2f}", f"{megabytes:,.0f}")


def time_and_memory(kernel: str, num_chains: int) -> tuple[float, float]:
    def run(seed: int) -> jax.Array:
        return js.mcmc.sample(
            jax.random.key(seed),
            log_density,
            jnp.zeros(10),
            kernel=getattr(js.mcmc, kernel)(),
            num_chains=num_chains,
            num_warmup=160 if kernel == "HMC" else 1000,
            num_draws=200,
            progress=False,
        ).draws

    return race({kernel: run}, check, rounds=3)[kernel].seconds, peak_megabytes()


def our_walk(starts: np.ndarray, scale: float, thin: int) -> Callable[[int], jax.Array]:
    def run(seed: int) -> jax.Array:
        result = js.mcmc.sample(
            jax.random.key(seed),
            log_density,
            kernel=js.mcmc.RandomWalk(scale),
            starts=starts,
            num_warmup=0,
            num_draws=NUM_STEPS // thin,
            thin=thin,
            progress=False,
        )
        require(result.ok, str(result.problems))
        return result.draws

    return run


def numpy_walk(
    starts: np.ndarray, scale: float, thin: int, seed: int, num_steps: int = NUM_STEPS
) -> np.ndarray:
    rng = np.random.default_rng(seed)
    x = starts.T.copy()
    proposal, draws = np.empty_like(x), np.empty((num_steps // thin, *x.shape), np.float32)
    energy = 0.5 * np.einsum("ij,ij->j", x, x)
    for step in range(num_steps):
        rng.standard_normal(dtype=np.float32, out=proposal)
        proposal *= scale
        proposal += x
        new_energy = 0.5 * np.einsum("ij,ij->j", proposal, proposal)
        accepted = rng.random(len(energy), np.float32) < np.exp(energy - new_energy)
        x, energy = np.where(accepted, proposal, x), np.where(accepted, new_energy, energy)
        if (step + 1) % thin == 0:
            draws[step // thin] = x
    return draws.transpose(2, 0, 1)


def plain_walk(starts: np.ndarray, scale: float, thin: int) -> Callable[[int], jax.Array]:
    def step(state: tuple[jax.Array, jax.Array], key: jax.Array) -> tuple[Any, None]:
        (x, log_p), (move_key, accept_key) = state, jax.random.split(key)
        proposal = x + scale * jax.random.normal(move_key, x.shape)
        log_q = jax.vmap(log_density, 1)(proposal)
        accepted = jax.random.uniform(accept_key, log_p.shape) < jnp.exp(log_q - log_p)
        return (jnp.where(accepted, proposal, x), jnp.where(accepted, log_q, log_p)), None

    def kept_step(state: Any, keys: jax.Array) -> tuple[Any, jax.Array]:
        state = jax.lax.scan(step, state, keys)[0]
        return state, state[0]

    @jax.jit
    def run(key: jax.Array, starts: jax.Array) -> jax.Array:
        keys = jax.random.split(key, (NUM_STEPS // thin, thin))
        first = starts.T, jax.vmap(log_density)(starts)
        return jax.lax.scan(kept_step, first, keys)[1].transpose(2, 0, 1)

    return lambda seed: run(jax.random.key(seed), starts)


def blackjax_walk(starts: np.ndarray, scale: float, thin: int) -> Callable[[int], jax.Array]:
    import blackjax

    algorithm = blackjax.normal_random_walk(log_density, jnp.full(starts.shape[1], scale))

    def step(state: Any, key: jax.Array) -> tuple[Any, None]:
        return jax.vmap(algorithm.step)(jax.random.split(key, len(starts)), state)[0], None

    def kept_step(state: Any, keys: jax.Array) -> tuple[Any, jax.Array]:
        state = jax.lax.scan(step, state, keys)[0]
        return state, state.position

    @jax.jit
    def run(key: jax.Array, starts: jax.Array) -> jax.Array:
        keys = jax.random.split(key, (NUM_STEPS // thin, thin))
        return jax.lax.scan(kept_step, jax.vmap(algorithm.init)(starts), keys)[1].swapaxes(0, 1)

    return lambda seed: run(jax.random.key(seed), starts)


def check(draws: Any) -> None:
    first, last = np.asarray(draws[:, 0]), np.asarray(draws[:, -1])
    error = 5 * last.size**-0.5
    require(abs(last.mean()) < error and abs(last.std() - 1) < error, "the draws are not normal")
    require(abs(np.mean(first * last)) < error, "the chains did not mix")
