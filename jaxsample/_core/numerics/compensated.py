"""Sums that keep what rounding drops."""

from jaxtyping import Array


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` as it is rounded, and the exact remainder (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)
