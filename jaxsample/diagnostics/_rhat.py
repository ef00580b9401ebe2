"""R-hat: how much more the draws vary in all than within a chain or a superchain."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxsample._core.numerics.elementary import matmul
from jaxsample._core.numerics.float64 import keeps_float64
from jaxsample._core.numerics.namespace import namespace_of
from jaxsample._core.trees import count_rows
from jaxsample.diagnostics._quantities import (
    Chains,
    as_draws,
    for_each_quantity,
    is_constant,
    split_chains,
)
from jaxsample.diagnostics._ranks import folded_scores, normal_scores, sort

Membership = Float[Array, "superchain chain"]


@keeps_float64
def rhat(draws: PyTree) -> PyTree:
    """Rank-normalised split R-hat: the larger of its bulk and folded values. A constant gives 1."""
    return for_each_quantity(_rhat, as_draws(draws))


@keeps_float64
def nested_rhat(draws: PyTree, superchains: ArrayLike) -> PyTree:
    """Rank-normalised nested R-hat (Margossian et al., 2024), which suits many short chains.

    Args:
        superchains: each chain's superchain, known before tracing. The chains of a superchain
            must have started at the same point.
    """
    draws = as_draws(draws)
    return for_each_quantity(_nested_rhat, draws, split_membership(superchains, draws))


def split_membership(superchains: ArrayLike, draws: PyTree) -> np.ndarray:
    """A user's superchains, for the two halves of each chain."""
    labels = np.asarray(superchains)
    num_chains = count_rows(draws)
    if labels.shape != (num_chains,) or len(np.unique(labels)) < 2:
        raise ValueError(
            f"superchains must give one label to each of the {num_chains} chains, and use at "
            f"least two labels; got shape {labels.shape} with {len(np.unique(labels))}."
        )
    return (np.unique(labels)[:, None] == np.tile(labels, 2)).astype(np.float32)


def cyclic_membership(num_chains: int, num_superchains: int, xp: Any = jnp) -> Membership:
    """For chain i in superchain i % num_superchains."""
    labels = xp.arange(num_chains) % num_superchains
    return (xp.arange(num_superchains)[:, None] == labels).astype(np.float32)


def scale_reduction(chains: Chains) -> Float[Array, ""]:
    """Gelman and Rubin's statistic, on the values as they are."""
    xp = namespace_of(chains)
    num_draws = chains.shape[1]
    between, within = chains.mean(1).var(ddof=1), chains.var(1, ddof=1).mean()
    ratio = xp.sqrt(between / within + (num_draws - 1) / num_draws)
    return xp.where(is_constant(chains), 1, ratio)


def superchain_variances(
    means: Float[Array, " chain"], membership: Membership
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The variance of chain means between superchains, and within them."""
    sizes = membership.sum(1)
    centres = matmul(membership, means) / sizes
    squares = matmul(membership, (means - matmul(centres, membership)) ** 2)
    return centres.var(ddof=1), (squares / (sizes - 1).clip(1)).mean()


def nested_scale_reduction(chains: Chains, membership: Membership) -> Float[Array, ""]:
    xp = namespace_of(chains)
    between, within = superchain_variances(chains.mean(1), membership)
    ratio = xp.sqrt(1 + between / (within + chains.var(1, ddof=1).mean()))
    return xp.where(is_constant(chains), 1, ratio)


def _on_ranks(statistic: Callable[[Chains], Array], chains: Chains) -> Array:
    halves = split_chains(chains)
    ordered = sort(halves)
    bulk, folded = normal_scores(halves, ordered), folded_scores(halves, ordered)
    return namespace_of(chains).maximum(statistic(bulk), statistic(folded))


def _rhat(chains: Chains) -> Float[Array, ""]:
    return _on_ranks(scale_reduction, chains)


def _nested_rhat(chains: Chains, membership: Float[Array, "superchain half_chain"]) -> Array:
    return _on_ranks(lambda scores: nested_scale_reduction(scores, membership), chains)
