"""Judge a new policy from logs of an old one, on a corridor whose true value is known.

A walker starts at the left of four cells. It steps right, which sometimes slips, or rests for a
small reward. Leaving on the right pays 1 and ends the trajectory.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxsample as js

CELLS, HORIZON, DISCOUNT, SLIP, REST_REWARD = 4, 8, 0.95, 0.1, 0.02
# The chance of stepping right in each cell.
OLD = np.array([0.6, 0.6, 0.6, 0.6])
NEW = np.array([0.8, 0.7, 0.75, 0.7])


def true_value(policy: np.ndarray) -> float:
    """By backward induction."""
    values = np.zeros(CELLS)
    for _ in range(HORIZON):
        stay, onward = DISCOUNT * values, np.append(DISCOUNT * values[1:], 1)
        values = policy * ((1 - SLIP) * onward + SLIP * stay) + (1 - policy) * (REST_REWARD + stay)
    return values[0]


def collect(key: Array, count: int, old: np.ndarray, new: np.ndarray) -> tuple[Array, ...]:
    """Rewards, the actions' log probabilities under `new` and `old`, and the lengths."""

    def step(cells: Array, noise: Array) -> tuple[Array, tuple[Array, ...]]:
        chances = jnp.array([new, old]).at[:, cells].get(mode="clip")
        steps_right = noise[0] < chances[1]
        moves = steps_right & (noise[1] > SLIP)
        rewards = jnp.where(steps_right, moves & (cells == CELLS - 1), REST_REWARD)
        log_probs = jnp.log(jnp.where(steps_right, chances, 1 - chances))
        return cells + moves, (rewards, *log_probs, cells < CELLS)

    noise = js.random.uniform(key, (HORIZON, 2, count))
    _, (*logs, is_inside) = jax.lax.scan(step, jnp.zeros(count, int), noise)
    return *(steps.T for steps in logs), is_inside.sum(0)


def main() -> None:
    *logs, lengths = collect(jax.random.key(0), 5000, OLD, NEW)
    print(f"True value: {true_value(NEW):.4f} (the old policy's: {true_value(OLD):.4f})")
    methods = ("trajectory", "per_decision", "weighted", "weighted_per_decision")
    for method, clip in [*((method, None) for method in methods), ("per_decision", 1.5)]:
        result = js.estimate.off_policy(
            *logs, lengths=lengths, discount=DISCOUNT, method=method, clip=clip
        )
        note = f", clipped at {clip}: biased" if result.biased else ""
        print(f"{result.value:.4f} ± {result.stderr:.4f}  ESS {result.ess:5.0f}  {method}{note}")


if __name__ == "__main__":
    main()
