"""Differentiable draws against plain JAX and NumPy, and a VAE's step against NumPyro's SVI."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks.harness import (
    beside,
    in_new_process,
    peak_megabytes,
    print_header,
    print_row,
    race,
    require,
    timed,
)

ROWS, COLUMNS, TEMPERATURE = 4096, 1024, 0.5
# Each job's loss is the sum of its squared draws.
DRAWS = {
    "`gaussian`": (
        js.gradients.gaussian,
        lambda key, mean, log_variance: (
            mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
        ),
    ),
    "`gumbel_softmax`": (
        lambda key, logits: js.gradients.gumbel_softmax(key, logits, TEMPERATURE),
        lambda key, logits: jax.nn.softmax(
            (logits + jax.random.gumbel(key, logits.shape)) / TEMPERATURE
        ),
    ),
}


def run() -> None:
    print_header("Draw", "jaxsample, ms", "Compile, s", "Peers, ms", "Ten times the rows, s", "MB")
    for name in DRAWS:
        contenders = draws_with_gradients(name, ROWS)
        timings = race(contenders, like(contenders["NumPy"](99)), rounds=15)
        seconds, megabytes = in_new_process(measure, name, 10 * ROWS)
        print_row(name, *beside(timings), f"{seconds:.2f}", f"{megabytes:,.0f}")
    print()
    _vae()


def measure(name: str, rows: int) -> tuple[float, float]:
    ours = draws_with_gradients(name, rows)["ours"]
    timed(ours, 0)
    return timed(ours, 1)[1], peak_megabytes()


def draws_with_gradients(name: str, rows: int) -> dict[str, Callable[[int], Any]]:
    numpy, count = (_gaussian, 2) if name == "`gaussian`" else (_gumbel_softmax, 1)
    inputs = tuple(np.random.default_rng(1000).standard_normal((count, rows, COLUMNS), "f"))
    on_device = jax.device_put(inputs)

    def compiled(draw: Callable[..., jax.Array]) -> Callable[[int], Any]:
        def loss(inputs: tuple[jax.Array, ...], seed: int) -> jax.Array:
            return (draw(jax.random.key(seed), *inputs) ** 2).sum()

        return functools.partial(jax.jit(jax.value_and_grad(loss)), on_device)

    ours, plain = map(compiled, DRAWS[name])
    return {"ours": ours, "JAX": plain, "NumPy": functools.partial(numpy, *inputs)}


def _gaussian(mean: np.ndarray, log_variance: np.ndarray, seed: int) -> Any:
    offsets, draws = np.random.default_rng(seed).standard_normal(mean.shape, "f"), log_variance / 2
    offsets *= np.exp(draws, out=draws)
    np.add(mean, offsets, out=draws)
    value = np.einsum("ij,ij->i", draws, draws).sum()
    offsets *= draws
    draws *= 2
    return value, (draws, offsets)


def _gumbel_softmax(logits: np.ndarray, seed: int) -> Any:
    y = np.random.default_rng(seed).random(logits.shape, "f")
    np.log(np.maximum(y, 1e-10, out=y), out=y)
    np.log(np.negative(y, out=y), out=y)
    np.subtract(logits, y, out=y)
    y -= y.max(1, keepdims=True)
    y /= TEMPERATURE
    np.exp(y, out=y)
    y /= y.sum(1, keepdims=True)
    squares = np.einsum("ij,ij->i", y, y)
    slopes = y - squares[:, None]
    slopes *= y
    slopes *= 2 / TEMPERATURE
    return squares.sum(), (slopes,)


def like(reference: Any) -> Callable[[Any], None]:
    def sizes(output: Any) -> np.ndarray:
        return np.array([np.abs(leaf).sum(dtype=float) for leaf in jax.tree.leaves(output)])

    def check(output: Any) -> None:
        require(np.allclose(sizes(output), sizes(reference), rtol=0.05), "it differs from NumPy's")

    return check


def _vae() -> None:
    """The example's networks and optimiser, on one batch of its own images."""
    import numpyro
    import optax
    from numpyro.infer import SVI, TraceMeanField_ELBO

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import images
    import vae

    batch = jnp.asarray(images.strokes(vae.BATCH).reshape(vae.BATCH, -1), float)
    latent, optimiser, steps = vae.GaussianLatent(), optax.adam(1e-3), 200
    first = vae.new_networks(jax.random.key(0), latent, batch)

    def model(x: jax.Array) -> None:
        networks = numpyro.param("networks", first)
        with numpyro.plate("images", len(x)):
            z = numpyro.sample("z", latent.prior().to_event(1))
            numpyro.factor("x", vae.log_likelihood(networks, x, z))

    def guide(x: jax.Array) -> None:
        posterior = vae.encode(numpyro.param("networks", first), latent, x)
        with numpyro.plate("images", len(x)):
            numpyro.sample("z", posterior.to_event(1))

    def loss(networks: Any, key: jax.Array) -> jax.Array:
        fit = functools.partial(vae.log_likelihood, networks, batch)
        return -js.gradients.elbo(
            key, fit, vae.encode(networks, latent, batch), latent.prior()
        ).sum()

    def our_step(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        value, slopes = jax.value_and_grad(loss)(carry[0], key)
        updates, state = optimiser.update(slopes, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    @jax.jit
    def ours(seed: int) -> jax.Array:
        keys = jax.random.split(jax.random.key(seed), steps)
        return jax.lax.scan(our_step, (first, optimiser.init(first)), keys)[1]

    svi = SVI(model, guide, optimiser, TraceMeanField_ELBO())
    start = svi.init(jax.random.key(0), batch)

    @jax.jit
    def theirs(seed: int) -> jax.Array:
        state = start._replace(rng_key=jax.random.key(seed))
        return jax.lax.scan(lambda state, _: svi.update(state, batch), state, length=steps)[1]

    def check(losses: jax.Array) -> None:
        require(losses[-1] < 0.7 * losses[0], "the loss did not fall")

    print_header("Job", "jaxsample, ms", "Compile, s", "Peers, ms")
    print_row("A VAE's step", *beside(race({"ours": ours, "SVI": theirs}, check, rounds=5), steps))
