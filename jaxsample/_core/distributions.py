"""One adapter for NumPyro objects, Distrax objects and pairs of functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import (
    TracedFunction,
    as_pytree_function,
    require_scalar,
    trace_function,
)
from jaxsample._core.trees import shapes_of


class Distribution(Struct):
    """`sample(key)` gives one draw, and `log_prob(x)` its scalar log density."""

    sample: TracedFunction
    log_prob: TracedFunction


@functools.cache
def example_key() -> jax.ShapeDtypeStruct:
    """The shape of the keys that users' functions get; all of `jax.random` accepts them."""
    return shapes_of(jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")))


def is_distribution(value: Any) -> bool:
    is_pair = isinstance(value, tuple | list) and len(value) == 2 and all(map(callable, value))
    return is_pair or (hasattr(value, "sample") and hasattr(value, "log_prob"))


def _trace_sampler(name: str, sample: Callable[[Array], Any]) -> TracedFunction:
    return trace_function(name, sample, example_key())


def as_distribution(
    name: str, value: Any, trace_sampler: Callable[..., TracedFunction] = _trace_sampler
) -> Distribution:
    """Adapt the argument called `name`. Outside its support the log density is -inf."""
    if isinstance(value, Distribution):
        return value
    draw, log_prob = as_pair(name, value)
    sample = trace_sampler(f"{name}'s sample", draw)
    density = trace_function(f"{name}'s log_prob", log_prob, sample.output)
    require_scalar(f"{name}'s log_prob", density)
    return Distribution(sample, density)


def as_pair(
    name: str, value: Any, may_be_batch: bool = False
) -> tuple[Callable[[Array], Any], Callable[[Any], Array]]:
    """`sample(key)` and `log_prob(x)`, not yet traced."""
    if not is_distribution(value):
        raise TypeError(
            f"{name} must be a NumPyro or Distrax distribution, or a pair of functions "
            f"(sample(key), log_prob(x)); got {type(value).__name__}."
        )
    if not may_be_batch and (batch_shape := getattr(value, "batch_shape", ())):
        raise ValueError(
            f"{name} is a batch of distributions, of shape {batch_shape}. Make it one joint "
            f"distribution with .to_event({len(batch_shape)}) in NumPyro, or distrax.Independent."
        )
    support = getattr(value, "support", None)
    is_pair = isinstance(value, tuple | list)

    def draw(key: Array) -> Any:
        if is_pair:
            return value[0](key)
        # Only NumPyro's objects have a support, though it may be None.
        return value.sample(key) if hasattr(value, "support") else value.sample(seed=key)

    def log_prob(x: Any) -> Array:
        log_density = value[1](x) if is_pair else value.log_prob(x)
        if support is None and type(value).__name__ == "Bernoulli":
            # Distrax's gives any number a finite log probability.
            return jnp.where((x == 0) | (x == 1), log_density, -jnp.inf)
        # NumPyro drops its own check of the support when a distribution passes through jit.
        return log_density if support is None else jnp.where(support(x), log_density, -jnp.inf)

    return draw, log_prob


def support_of(distribution: Any) -> Any:
    """NumPyro's constraint on a continuous distribution's draws, or None if none is known."""
    if type(distribution).__name__ == "Dirichlet":
        # Distrax's has no support, and its density is finite off the simplex.
        from numpyro.distributions.constraints import simplex

        return simplex
    support = getattr(distribution, "support", None)
    return None if getattr(support, "is_discrete", True) else support


def as_joint_pair(value: Any) -> Any:
    """A pytree of independent distributions as one pair of functions. Anything else is left."""
    structure: Any
    parts, structure = jax.tree.flatten(value, is_leaf=is_distribution)
    if is_distribution(value) or not parts or not all(map(is_distribution, parts)):
        return value
    paths = jax.tree.leaves_with_path(value, is_leaf=is_distribution)
    pairs = [as_pair(f"The distribution at {jax.tree_util.keystr(at)}", part) for at, part in paths]

    def sample(key: Array) -> Any:
        keys = jax.random.split(key, len(pairs))
        return jax.tree.unflatten(structure, [pair[0](keys[i]) for i, pair in enumerate(pairs)])

    def log_prob(x: Any) -> Array:
        values = structure.flatten_up_to(x)
        return sum((f(value) for (_, f), value in zip(pairs, values, strict=True)), jnp.zeros(()))

    return sample, log_prob


def as_pytree_distribution(name: str, value: Any) -> Any:
    """With its pairs of functions wrapped, so that what holds it can be an argument of `jit`."""

    def wrap(part: Any) -> Any:
        is_pair = isinstance(part, tuple | list)
        return tuple(as_pytree_function(name, function) for function in part) if is_pair else part

    return jax.tree.map(wrap, value, is_leaf=is_distribution)


def nan_as_impossible(log_density: Array) -> Array:
    return jnp.where(jnp.isnan(log_density), -jnp.inf, log_density)
