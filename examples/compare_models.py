"""A line or a parabola? Two regressions compared by their evidence, which here is also known.

python examples/compare_models.py
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxsample as js

NOISE, PRIOR_SD = 0.5, 2.0
X = np.linspace(-1, 1, 40)
Y = np.random.default_rng(0).normal(0.5 + X + 0.8 * X**2, NOISE)


def regression(features: np.ndarray, y: np.ndarray) -> None:
    weights = numpyro.sample("weights", dist.Normal(0, PRIOR_SD).expand([features.shape[1]]))
    numpyro.sample("y", dist.Normal(features @ weights, NOISE), obs=y)


def exact_log_evidence(features: np.ndarray) -> float:
    covariance = PRIOR_SD**2 * features @ features.T + NOISE**2 * np.eye(len(Y))
    return -(Y @ np.linalg.solve(covariance, Y) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def main() -> None:
    evidences = []
    for degree, name in ((1, "Line"), (2, "Parabola")):
        features = np.vander(X, degree + 1)
        result = js.smc.temper(jax.random.key(degree), js.from_numpyro(regression, features, Y))
        evidences.append(result.log_evidence)
        print(
            f"{name}: log evidence {result.log_evidence:.3f} +- {result.log_evidence_stderr:.3f}; "
            f"exactly {exact_log_evidence(features):.3f}"
        )
    print(f"The data favour the parabola by a factor of {np.exp(evidences[1] - evidences[0]):.3g}.")


if __name__ == "__main__":
    main()
