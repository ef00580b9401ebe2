"""Why is the grass wet? A Bayesian network with evidence, by Gibbs and by enumeration.

python examples/bayes_network.py
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js

# Each variable's parents, and its chance of being true for each of their values.
NETWORK = {
    "cloudy": ((), 0.4),
    "sprinkler": (("cloudy",), [0.5, 0.1]),
    "rain": (("cloudy",), [0.15, 0.75]),
    "wet grass": (("sprinkler", "rain"), [[0.02, 0.85], [0.9, 0.99]]),
    "wet road": (("rain",), [0.1, 0.8]),
}
EVIDENCE = {"wet grass": 1, "wet road": 0}
HIDDEN = [name for name in NETWORK if name not in EVIDENCE]


def log_joint(hidden: dict[str, jax.Array]) -> jax.Array:
    values, total = hidden | EVIDENCE, jnp.zeros(())
    for name, (parents, table) in NETWORK.items():
        chance = jnp.asarray(table)[tuple(values[parent] for parent in parents)]
        total += jnp.log(jnp.where(values[name], chance, 1 - chance))
    return total


def main() -> None:
    kernel = js.mcmc.Gibbs(dict.fromkeys(HIDDEN, js.mcmc.Enumeration(2)), order="random")
    result = js.mcmc.sample(jax.random.key(0), log_joint, dict.fromkeys(HIDDEN, 0), kernel=kernel)
    worlds = np.array(list(itertools.product((0, 1), repeat=len(HIDDEN))))
    chances = jax.nn.softmax(jax.jit(jax.vmap(log_joint))(dict(zip(HIDDEN, worlds.T, strict=True))))
    print("Given wet grass and a dry road:")
    summary = result.summary()
    for name, exact in zip(HIDDEN, chances @ worlds, strict=True):
        row = summary[name]
        print(f"P({name}) = {row['mean']:.4f} +- {row['mcse']:.4f}; exactly {exact:.4f}")


if __name__ == "__main__":
    main()
