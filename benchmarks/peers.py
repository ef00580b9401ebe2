"""NumPyro's NUTS and BlackJAX's ChEES-HMC, each compiled once, in the settings that may suit them.

A sampler here takes a seed and a time limit. It returns constrained draws, chain x draw x ..., or
None if it ran out of time. With a limit of zero it only compiles. Each takes as many draws as
jaxsample's default run, or more.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.infer.hmc import hmc
from numpyro.infer.util import initialize_model

from benchmarks.posteriors import Posterior

Sampler = Callable[[int, float], dict[str, jax.Array] | None]

TOTAL_DRAWS = 16_384
_CHUNK = 128
# Among many chains some tree is nearly always deep, so a time limit needs shorter chunks.
_MANY_CHAINS, _SHORT_CHUNK = 1024, 16


def nuts_draws(num_chains: int) -> int:
    return max(TOTAL_DRAWS // num_chains, 2 * _CHUNK)


def chees_draws(num_chains: int) -> int:
    return max(TOTAL_DRAWS // num_chains, 4 * _CHUNK)


class Peers:
    def __init__(self, posterior: Posterior) -> None:
        keys = jax.random.split(jax.random.key(0), 2)
        model = initialize_model(keys, posterior.model, model_args=posterior.args)
        self._shapes = jax.tree.map(lambda leaf: leaf[0], model.param_info.z)
        self._potential = model.potential_fn
        self._constrain = jax.jit(jax.vmap(jax.vmap(model.postprocess_fn)))

    def nuts(
        self, dense: bool, num_chains: int, vectorised: bool, num_warmup: int = 1024
    ) -> Sampler:
        """The chains run in turn, or under vmap."""
        init_kernel, sample_kernel = hmc(self._potential, algo="NUTS")
        num_draws = nuts_draws(num_chains)
        length = _CHUNK if num_chains < _MANY_CHAINS else _SHORT_CHUNK

        def init(key: jax.Array) -> Any:
            start_key, key = jax.random.split(key)
            return init_kernel(self._start(start_key), num_warmup, dense_mass=dense, rng_key=key)

        def chunk(state: Any) -> tuple[Any, Any]:
            def step(state: Any, _: None) -> tuple[Any, Any]:
                state = sample_kernel(state)
                return state, state.z

            return jax.lax.scan(step, state, length=length)

        init, chunk = (jax.jit(jax.vmap(f) if vectorised else f) for f in (init, chunk))

        def run(seed: int, limit: float) -> dict[str, jax.Array] | None:
            deadline = time.perf_counter() + limit if limit else None
            keys, chains = jax.random.split(jax.random.key(seed), num_chains), []
            for key in [keys] if vectorised else keys:
                kept = _chunks(chunk, init(key), (num_warmup + num_draws) // length, deadline)
                if kept is None:
                    return None
                chains.append(_join(kept[num_warmup // length :], axis=int(vectorised)))
            stacked = chains[0] if vectorised else jax.tree.map(lambda *x: jnp.stack(x), *chains)
            return self._constrain(stacked)

        return run

    def chees(
        self, num_chains: int, num_warmup: int = 400, rate: float = 0.1, acceptance: float = 0.651
    ) -> Sampler:
        """With the diagonal metric that it can learn. `rate` is Adam's, for the length."""
        import blackjax
        import optax
        from blackjax.adaptation.base import get_filter_adapt_info_fn

        num_draws = chees_draws(num_chains)
        functions = {}

        def log_density(position: Any) -> jax.Array:
            return -self._potential(position)

        @jax.jit
        def warm_up(key: jax.Array) -> Any:
            start_key, warmup_key, key = jax.random.split(key, 3)
            adaptation = blackjax.chees_adaptation(
                log_density,
                num_chains,
                target_acceptance_rate=acceptance,
                mass_matrix_estimation="diagonal",
                adaptation_info_fn=get_filter_adapt_info_fn(),
            )
            starts = jax.vmap(self._start)(jax.random.split(start_key, num_chains))
            optimiser = optax.adam(rate, b1=0, b2=0.95)
            (states, parameters), _ = adaptation.run(
                warmup_key, starts, 0.01, optimiser, num_warmup, max_sampling_steps=num_draws
            )
            functions.update({k: v for k, v in parameters.items() if callable(v)})
            return states, {k: v for k, v in parameters.items() if not callable(v)}, key

        @jax.jit
        def chunk(carry: Any) -> tuple[Any, Any]:
            states, parameters, key = carry
            kernel = jax.vmap(blackjax.dhmc(log_density, **parameters, **functions).step)
            keys = jax.random.split(key, _CHUNK + 1)

            def step(states: Any, key: jax.Array) -> tuple[Any, Any]:
                states = kernel(jax.random.split(key, num_chains), states)[0]
                return states, states.position

            states, positions = jax.lax.scan(step, states, keys[1:])
            return (states, parameters, keys[0]), positions

        def run(seed: int, limit: float) -> dict[str, jax.Array] | None:
            deadline = time.perf_counter() + limit if limit else None
            kept = _chunks(chunk, warm_up(jax.random.key(seed)), num_draws // _CHUNK, deadline)
            if kept is None:
                return None
            return self._constrain(jax.tree.map(lambda x: x.swapaxes(0, 1), _join(kept, axis=0)))

        return run

    def _start(self, key: jax.Array) -> Any:
        """Uniform on (-2, 2), as NumPyro and jaxsample start."""
        keys = dict(zip(self._shapes, jax.random.split(key, len(self._shapes)), strict=True))
        return {
            name: jax.random.uniform(keys[name], leaf.shape, minval=-2, maxval=2)
            for name, leaf in self._shapes.items()
        }


def _chunks(
    chunk: Callable[[Any], Any], carry: Any, count: int, deadline: float | None
) -> list[Any] | None:
    kept = []
    for _ in range(count):
        carry, positions = jax.block_until_ready(chunk(carry))
        if deadline is None:
            return [positions] * count
        kept.append(positions)
        if time.perf_counter() > deadline:
            return None
    return kept


def _join(chunks: list[Any], axis: int) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *chunks)
