"""The Ising model by checkerboard Gibbs, at many temperatures in one vmap.

python examples/ising.py [picture.png]

A spin's neighbours are all of the other colour, so each colour is one exact draw. A colour holds
the squares of each row side by side: black has the even columns of even rows.
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxsample as js

Spins = dict[str, jax.Array]
SIDE, TEMPERATURES = 64, np.array([1.6, 1.8, 2.0, 2.15, 2.3, 2.45, 2.6, 3.0])
CRITICAL = 2 / np.log(1 + 2**0.5)


def field(other: jax.Array, parity: int) -> jax.Array:
    """The sum of each square's four neighbours, with periodic edges."""
    is_left = (np.arange(len(other)) % 2 == parity)[:, None]
    beside = jnp.where(is_left, jnp.roll(other, 1, 1), jnp.roll(other, -1, 1))
    return other + beside + jnp.roll(other, 1, 0) + jnp.roll(other, -1, 0)


def checkerboard(temperature: float | jax.Array) -> js.mcmc.Gibbs:
    def draw_given(other: str, parity: int) -> Callable[[jax.Array, Spins], jax.Array]:
        def draw(key: jax.Array, spins: Spins) -> jax.Array:
            chance = jax.nn.sigmoid(2 / temperature * field(spins[other], parity))
            return jnp.where(js.random.uniform(key, chance.shape) < chance, np.int8(1), np.int8(-1))

        return draw

    return js.mcmc.Gibbs({"black": draw_given("white", 0), "white": draw_given("black", 1)})


def aligned(side: int) -> Spins:
    """Below the critical temperature, a random start can freeze into stripes."""
    return dict.fromkeys(("black", "white"), np.ones((side, side // 2), np.int8))


def observe(spins: Spins) -> Spins:
    """Per site."""
    black, white = spins["black"], spins["white"]
    return {
        "energy": -(black * field(white, 0)).mean() / 2,
        "magnetisation": abs((black + white).mean()) / 2,
    }


def simulate(key: jax.Array, temperature: float | jax.Array, side: int = SIDE) -> js.mcmc.Result:
    sizes = {"num_chains": 16, "num_warmup": 1000, "num_draws": 100, "thin": 20}
    kernel = checkerboard(temperature)
    return js.mcmc.sample(key, None, aligned(side), kernel=kernel, judge=observe, **sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="ising.png")
    picture = parser.parse_args().picture
    keys = jax.random.split(jax.random.key(0), len(TEMPERATURES))
    results = jax.vmap(simulate)(keys, TEMPERATURES)
    seen = jax.jit(jax.vmap(jax.vmap(jax.vmap(observe))))(results.draws)
    energies, sizes = (seen[name].mean((1, 2)) for name in ("energy", "magnetisation"))
    print("Temperature  Energy  |Magnetisation|")
    for row in zip(TEMPERATURES, energies, sizes, results.ok, strict=True):
        note = "" if row[3] else "  doubtful: sweeps mix slowly near the critical point"
        print("{:11.2f} {:7.4f} {:16.4f}".format(*row[:3]) + note)

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    curve, *panels = figure.subplots(1, 4)
    cold = np.linspace(TEMPERATURES[0], CRITICAL - 1e-9, 500)
    curve.plot(cold, (1 - np.sinh(2 / cold) ** -4) ** 0.125, "k", label="infinite lattice")
    curve.plot(TEMPERATURES, sizes, "o", label=f"{SIDE} x {SIDE}")
    curve.set(xlabel="temperature", ylabel="|magnetisation|")
    curve.legend()
    for panel, index in zip(panels, (2, 4, 7), strict=True):
        pairs = np.stack([results.draws[colour][index, 0, -1] for colour in ("black", "white")], -1)
        pairs[1::2] = pairs[1::2, :, ::-1]
        panel.imshow(pairs.reshape(SIDE, SIDE), cmap="gray", vmin=-1, vmax=1)
        panel.set(title=f"T = {TEMPERATURES[index]}", xticks=[], yticks=[])
    figure.savefig(picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
