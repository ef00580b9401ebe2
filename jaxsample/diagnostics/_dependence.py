"""Chains that move together, as an ensemble's walkers do, say less than as many lone ones."""

from jaxtyping import Array, Float

from jaxsample._core.numerics.namespace import namespace_of
from jaxsample.diagnostics._quantities import Chains

_FEWEST_MEANS = 32


def design_effect(chains: Chains, num_groups: int) -> Float[Array, ""]:
    """How many times the mean's variance exceeds that for independent chains; at least 1.

    Chain i is in group i % num_groups. Over batches of time, the groups' means are compared with
    what the spread of their own chains' means would give by chance (Kish, 1965).
    """
    xp = namespace_of(chains)
    num_chains, num_draws = chains.shape
    if num_groups >= num_chains:
        return xp.ones(())
    num_batches = min(-(-_FEWEST_MEANS // num_groups), num_draws)
    length, size = num_draws // num_batches, num_chains // num_groups
    kept = chains[:, : num_batches * length].reshape(size, num_groups, num_batches, length)
    means = kept.mean(-1)
    return xp.fmax(size * means.mean(0).var(ddof=1) / means.var(ddof=1), 1)
