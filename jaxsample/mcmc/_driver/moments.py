"""Means, spreads and their errors from running sums, for runs that store no draws."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxsample._core.numerics.elementary import two_sum
from jaxsample._core.report.names import named_leaves, names_of
from jaxsample._core.struct import Struct, static
from jaxsample.diagnostics import Summary
from jaxsample.diagnostics._shared import cyclic_membership, superchain_variances
from jaxsample.mcmc._checks.superchains import NUM_SUPERCHAINS
from jaxsample.mcmc._driver.thinned import Thinned
from jaxsample.mcmc._flat import Layout, Matrix, flatten

# Independent means from which an error is estimated. Few chains are cut into batches of time.
_FEWEST_MEANS = 32


class Moments(Struct):
    """Over all chains and draws. Each field is shaped like one kept draw.

    Attributes:
        mcse, ess_mean: the standard error of `mean`, and its effective sample size.
        rhat: of whole chains' values, not ranks. It is NaN for one chain or one draw.
        nested_rhat: None unless there are superchains.
    """

    mean: PyTree
    sd: PyTree
    mcse: PyTree
    ess_mean: PyTree
    rhat: PyTree
    nested_rhat: PyTree

    @property
    def variance(self) -> PyTree:
        """The square of `sd`."""
        return jax.tree.map(jnp.square, self.sd)

    def summary(self) -> Summary:
        """A table with a row for each scalar quantity."""

        def column(tree: PyTree) -> Any:
            leaves = jax.tree.leaves(tree)
            return jnp.concatenate([leaf.ravel() for leaf in leaves]) if leaves else None

        leaves = tuple((name, leaf.shape) for name, leaf in named_leaves(self.mean).items())
        columns = {name: column(tree) for name, tree in vars(self).items()}
        return Summary(tuple(names_of(leaves)), None, **columns)


class Sums(Struct):
    """Each chain's totals of `(value - shift) / unit` and of its square.

    The shift keeps a narrow quantity far from zero exact in float32, and the unit keeps squares in
    range. Each total has a second word, so that a late draw still moves it.

    Attributes:
        marks: with few groups, the first total at evenly spaced times.
    """

    shift: Float[Array, "quantity 1"]
    unit: Float[Array, "quantity 1"]
    totals: tuple[Matrix, Matrix]
    remainders: tuple[Matrix, Matrix]
    marks: Thinned | None
    layout: Layout = static()

    @classmethod
    def empty(cls, values: PyTree, num_groups: int) -> Self:
        """`values` are typical ones, and end in the chain axis."""
        values = _as_real(values)
        flat = jnp.nan_to_num(flatten(values), posinf=0, neginf=0)
        shift = flat[:, :1] + (flat - flat[:, :1]).mean(1, keepdims=True)
        unit = abs(flat - shift).max(1, keepdims=True)
        unit = jnp.where(unit > 0, unit, jnp.where(shift == 0, 1, abs(shift)))
        marks = None
        if num_groups < _FEWEST_MEANS:
            marks = Thinned.empty(flat, math.ceil(_FEWEST_MEANS / num_groups))
        zeros = (jnp.zeros_like(flat),) * 2
        return cls(shift, unit, zeros, zeros, marks, Layout.of(values))

    def record(self, count: Array, values: PyTree) -> Self:
        offsets = (flatten(_as_real(values)) - self.shift) / self.unit
        terms = zip(self.totals, self.remainders, (offsets, offsets**2), strict=True)
        totals, remainders = zip(*(two_sum(a, new + rest) for a, rest, new in terms), strict=True)
        marks = None if self.marks is None else self.marks.record(count, totals[0])
        return self.replace(totals=totals, remainders=remainders, marks=marks)

    def moments(
        self, count: Array, slots: Array | None, stride: Array, num_groups: int, is_nested: bool
    ) -> Moments:
        """After `count` draws of each chain. `slots` and `stride` are those of the marks."""
        count = count.astype(self.unit.dtype)
        means, squares = (total / count for total in self.totals)
        num_quantities, num_chains = means.shape
        size, centre = num_chains * count, means.mean(1)
        scatter = jnp.maximum(squares - means**2, 0).mean(1)
        sd = jnp.sqrt((scatter + means.var(1)) * size / (size - 1))

        batches, covered = means[None], count
        if self.marks is not None:
            batches = jnp.diff(self.marks.rows[slots], axis=0, prepend=0) / stride
            covered = len(batches) * stride.astype(count.dtype)
        independent = batches.reshape(len(batches), num_quantities, -1, num_groups).mean(2)
        mcse = jnp.sqrt(independent.var((0, 2), ddof=1) / independent[:, 0].size * covered / count)

        within = scatter * count / (count - 1)
        rhat = jnp.sqrt(means.var(1, ddof=1) / within + (count - 1) / count)
        nested = None
        if is_nested:
            membership = cyclic_membership(num_chains, NUM_SUPERCHAINS)
            between, inside = jax.vmap(superchain_variances, (0, None))(means, membership)
            nested = jnp.sqrt(1 + between / (inside + jnp.where(count > 1, within, 0)))
        is_constant, unit = sd == 0, self.unit[:, 0]
        columns = (
            self.shift[:, 0] + unit * centre,
            unit * sd,
            unit * mcse,
            jnp.where(is_constant, size, (sd / mcse) ** 2),
            jnp.where(is_constant, 1, rhat),
            None if nested is None else jnp.where(is_constant, 1, nested),
        )
        return Moments(*(None if flat is None else self._like_a_draw(flat) for flat in columns))

    def _like_a_draw(self, flat: Float[Array, " quantity"]) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[..., 0], self.layout.unflatten(flat[:, None]))


def _as_real(values: PyTree) -> PyTree:
    dtype = jnp.result_type(np.float32, *jax.tree.leaves(values))
    return jax.tree.map(lambda leaf: leaf.astype(dtype), values)
