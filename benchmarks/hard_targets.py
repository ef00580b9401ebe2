"""Gibbs against NumPy, the ensemble against emcee, and tempering against BlackJAX."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks import posteriors
from benchmarks.harness import (
    in_new_process,
    is_installed,
    peak_megabytes,
    print_header,
    print_row,
    race,
    require,
    timed,
)

SIDE, LATTICES, SWEEPS, TEMPERATURE, ENERGY = 64, 64, 500, 3.0, -0.8173
WALKERS, DIMENSION, WARMUP, STEPS, THIN = 1024, 10, 1000, 3000, 10
_ROOT = np.float32(np.random.default_rng(1000).standard_normal((DIMENSION, DIMENSION)))
PARTICLES, REPEATS = 1000, 100
# BlackJAX's share of the ESS, moves in a stage, leapfrog steps and step size.
PEER_SETTINGS = ((0.5, 3, 3, 0.5), (0.8, 1, 3, 0.5), (0.9, 1, 3, 0.5))


def gibbs() -> None:
    print_header("jaxsample, M updates/s", "Compile, s", "NumPy", "Ten times as many, s", "Peak MB")
    timings = race({"ours": _our_ising(LATTICES), "NumPy": _numpy_ising}, _has_energy, rounds=5)
    ours, theirs = (LATTICES * SIDE**2 * SWEEPS / t.seconds / 1e6 for t in timings.values())
    seconds, megabytes = in_new_process(measure_ising, 10 * LATTICES)
    print_row(
        f"{ours:.0f}",
        f"{timings['ours'].compile_seconds:.1f}",
        f"{theirs:.0f} ({ours / theirs:.1f}x)",
        f"{seconds:.2f}",
        f"{megabytes:,.0f}",
    )


def measure_ising(count: int) -> tuple[float, float]:
    timed(_our_ising(count), 0)
    return timed(_our_ising(count), 1)[1], peak_megabytes()


def _ising() -> Any:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import ising

    return ising


def _our_ising(count: int) -> Callable[[int], Any]:
    ising, sizes = _ising(), {"num_warmup": SWEEPS // 5, "num_draws": 16, "thin": SWEEPS // 20}
    kernel, start = ising.checkerboard(TEMPERATURE), ising.aligned(SIDE)

    def run(seed: int) -> Any:
        options = {"kernel": kernel, "judge": ising.observe, "progress": False, **sizes}
        return js.mcmc.sample(jax.random.key(seed), None, start, num_chains=count, **options).draws

    return run


def _numpy_ising(seed: int) -> dict[str, np.ndarray]:
    """The same colours in int8, with the lattices last, comparing in place."""
    rng, shape = np.random.default_rng(seed), (SIDE, SIDE // 2, LATTICES)
    colours, (uniform, chance) = np.ones((2, *shape), np.int8), np.empty((2, *shape), "f")
    for sweep in range(2 * SWEEPS):
        own, other, parity = colours[sweep % 2], colours[1 - sweep % 2], sweep % 2
        field = other + np.roll(other, 1, 0) + np.roll(other, -1, 0)
        field[parity::2] += np.roll(other[parity::2], 1, 1)
        field[1 - parity :: 2] += np.roll(other[1 - parity :: 2], -1, 1)
        np.exp(np.multiply(field, np.float32(-2 / TEMPERATURE), out=chance), out=chance)
        chance += 1
        chance *= rng.random(dtype="f", out=uniform)
        own[:] = 2 * (chance < 1).view(np.int8) - 1
    return dict(zip(("black", "white"), np.moveaxis(colours, -1, 1)[:, :, None], strict=True))


def _has_energy(draws: Any) -> None:
    energy = jax.vmap(jax.vmap(_ising().observe))(draws)["energy"].mean()
    require(abs(energy - ENERGY) < 0.015, f"the energy is {energy}")


def ensemble() -> None:
    """A correlated normal. Warm-up counts, and the ESS is the least bulk one, by ArviZ."""
    from arviz_stats.base import array_stats

    contenders, sizes = (
        {"jaxsample": _our_walkers(0.8), "jaxsample, stretch alone": _our_walkers(0.0)},
        {},
    )
    if is_installed("emcee"):
        contenders |= {"emcee, stretch alone": _emcee(0.0), "emcee, 80% differential": _emcee(0.8)}

    def check_of(name: str) -> Callable[[Any], None]:
        def check(draws: Any) -> None:
            white = np.asarray(draws) @ _ROOT
            require(abs(white.reshape(-1, DIMENSION).std(0) - 1).max() < 0.05, "an sd is off")
            sizes[name] = array_stats.ess(np.asarray(draws), chain_axis=0, draw_axis=1).min()

        return check

    timings = race(contenders, {name: check_of(name) for name in contenders}, rounds=2)
    print_header("Sampler", "ESS per second", "Run, s", "Compile, s")
    for name, timing in timings.items():
        print_row(name, f"{sizes[name] / timing.seconds:,.0f}", *(f"{t:.2f}" for t in timing))


def _our_walkers(differential: float) -> Callable[[int], Any]:
    sizes = {"num_chains": WALKERS, "num_warmup": WARMUP, "num_draws": STEPS // THIN, "thin": THIN}
    kernel = js.mcmc.Stretch(differential=differential)

    def log_density(x: jax.Array) -> jax.Array:
        return -((x @ _ROOT) ** 2).sum() / 2

    return lambda seed: (
        js.mcmc.sample(
            jax.random.key(seed),
            log_density,
            np.zeros(DIMENSION),
            kernel=kernel,
            progress=False,
            **sizes,
        ).draws
    )


def _emcee(differential: float) -> Callable[[int], Any]:
    import emcee

    def log_densities(x: np.ndarray) -> np.ndarray:
        white = x @ _ROOT
        return -np.einsum("ij,ij->i", white, white) / 2

    def run(seed: int) -> np.ndarray:
        moves = [
            (emcee.moves.StretchMove(), 1 - differential),
            (emcee.moves.DEMove(), differential),
        ]
        sampler = emcee.EnsembleSampler(
            WALKERS, DIMENSION, log_densities, moves=moves, vectorize=True
        )
        starts = np.random.default_rng(seed).uniform(-2, 2, (WALKERS, DIMENSION))
        sampler.run_mcmc(sampler.run_mcmc(starts, WARMUP, store=False), STEPS // THIN, thin_by=THIN)
        return sampler.get_chain().swapaxes(0, 1)

    return run


def tempering() -> None:
    """Variance falls as 1 / particles, so the time to an sd of 0.1 is time x variance / 0.01."""
    if posteriors.data_folder() is None:
        print("Skipped: JAXSAMPLE_DATA does not name the folder of real data.")
        return
    import numpyro.distributions as dist

    features, bad = map(np.float32, posteriors.load("german_credit").args)
    signed, prior = features * (2 * bad - 1)[:, None], dist.Normal().expand([25]).to_event(1)

    def log_likelihood(weights: jax.Array) -> jax.Array:
        return jax.nn.log_sigmoid(signed @ weights).sum()

    contenders = {
        "jaxsample": lambda seed: (
            js.smc.temper(
                jax.random.key(seed), prior, log_likelihood, num_particles=PARTICLES, progress=False
            ).log_evidence
        )
    }
    for settings in PEER_SETTINGS if is_installed("blackjax") else ():
        contenders[f"BlackJAX {settings}"] = _blackjax(prior, log_likelihood, *settings)
    values: dict[str, list[float]] = {name: [] for name in contenders}
    checks = {name: own.append for name, own in values.items()}
    timings = race(contenders, checks, REPEATS - 1, every_round=True)
    print_header("Sampler", "Log evidence", "sd", "Run, s", "Compile, s", "Time to sd 0.1, s")
    for name, timing in timings.items():
        mean, sd = np.mean(values[name]), np.std(values[name], ddof=1)
        require(abs(mean - np.mean(values["jaxsample"])) < 1, f"{name} finds {mean}")
        cells = (mean, sd, *timing, timing.seconds * sd**2 / 0.01)
        print_row(name, *(f"{cell:.2f}" for cell in cells))


def _blackjax(
    prior: Any, log_likelihood: Any, ess: float, num_moves: int, num_steps: int, step_size: float
) -> Callable[[int], Any]:
    """HMC whose metric is the particles' covariance, refitted at each stage."""
    import blackjax
    from blackjax.smc import extend_params, resampling

    def sampler(particles: jax.Array) -> Any:
        settings = {
            "step_size": step_size,
            "inverse_mass_matrix": jnp.cov(particles.T),
            "num_integration_steps": num_steps,
        }
        kernel = blackjax.hmc.build_kernel(), blackjax.hmc.init, extend_params(settings)
        return blackjax.adaptive_tempered_smc(
            prior.log_prob,
            log_likelihood,
            *kernel,
            resampling.systematic,
            ess,
            num_mcmc_steps=num_moves,
        )

    def stage(carry: tuple) -> tuple:
        key, state, total = carry
        key, step_key = jax.random.split(key)
        state, info = sampler(state.particles).step(step_key, state)
        return key, state, total + info.log_likelihood_increment

    @jax.jit
    def run(seed: int) -> jax.Array:
        key, first_key = jax.random.split(jax.random.key(seed))
        particles = prior.sample(first_key, (PARTICLES,))
        start = (key, sampler(particles).init(particles), jnp.zeros(()))
        return jax.lax.while_loop(lambda carry: carry[1].tempering_param < 1, stage, start)[2]

    return run
