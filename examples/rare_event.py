"""The chance that a standard normal exceeds 6, three ways. Only the last is right, and says so."""

import math
import warnings

import jax
import numpyro.distributions as dist

import jaxsample as js

N = 1_000_000


def is_rare(z: jax.Array) -> jax.Array:
    return z > 6


def main() -> None:
    key, normal, shifted = jax.random.key(0), dist.Normal(0.0, 1.0), dist.Normal(6.0, 1.0)
    # Each result prints its own problems.
    warnings.simplefilter("ignore", js.SamplingWarning)
    results = {
        "Drawing from the normal": js.estimate.expectation(key, is_rare, normal, N),
        "Drawing around 6, self-normalised": js.estimate.importance(
            key, is_rare, normal, shifted, N, self_normalize=True
        ),
        "Drawing around 6": js.estimate.importance(key, is_rare, normal, shifted, N),
    }
    print(f"Exactly {math.erfc(6 / math.sqrt(2)) / 2:.4g}")
    for title, result in results.items():
        print(f"\n{title}: {result}")


if __name__ == "__main__":
    main()
