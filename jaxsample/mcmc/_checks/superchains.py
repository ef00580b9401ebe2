"""Superchains: groups of chains that share a start, for nested R-hat."""

import numpy as np

NUM_SUPERCHAINS = 16


def count_starts(num_chains: int) -> int:
    """Scattered chain i has start i % this."""
    return NUM_SUPERCHAINS if num_chains >= 2 * NUM_SUPERCHAINS else num_chains


def superchains_of(num_chains: int) -> np.ndarray | None:
    """Each scattered chain's superchain, whose start it shares; None if chains are too few."""
    num_starts = count_starts(num_chains)
    return np.arange(num_chains) % num_starts if num_starts < num_chains else None
