"""π as the area of a disc, and how each method's error falls with the number of samples.

python examples/estimate_pi.py [picture.png]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxsample as js

METHODS = ("plain", "antithetic", "stratified", "latin_hypercube", "sobol")
SIZES = (2**9, 2**13, 2**17)
RUNS = 40


def quarter_disc(point: jax.Array) -> jax.Array:
    return 4.0 * (jnp.sum(point**2) < 1)


@jax.jit(static_argnums=(0, 1))
def repeat(method: str, size: int) -> tuple[jax.Array, jax.Array]:
    def estimate(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        result = js.estimate.integrate(key, quarter_disc, [0, 0], [1, 1], size, method)
        return result.value, result.stderr

    return jax.lax.map(estimate, jax.random.split(jax.random.key(0), RUNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="estimate_pi.png")
    picture = parser.parse_args().picture

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for method in METHODS:
        values, stated = np.stack([repeat(method, size) for size in SIZES], 1)
        errors = np.sqrt(np.mean((values - np.pi) ** 2, 1))
        slope = np.polyfit(np.log(SIZES), np.log(errors), 1)[0]
        print(
            f"{method:16} pi = {values[-1, 0]:.5f} +- {stated[-1, 0]:.5f}; "
            f"error falls as n^{slope:.2f}"
        )
        (line,) = axes.loglog(SIZES, errors, "o", label=method)
        axes.loglog(SIZES, stated.mean(1), color=line.get_color())
    axes.set(xlabel="samples", title=f"True error over {RUNS} runs (dots) and stderr (lines)")
    axes.legend()
    figure.savefig(picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
