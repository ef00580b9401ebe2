"""What an estimator needs to know of a user's distribution, which may be a batch."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import Shape, working_dtype
from jaxsample._core.distributions import as_pair
from jaxsample._core.struct import Struct, static
from jaxsample.gradients._arguments import own_dtype
from jaxsample.gradients._one_hot import OneHot

# Distrax does not say which of its draws jump as their parameters change.
_DISTRAX_JUMPS = frozenset(
    {"Bernoulli", "Categorical", "CategoricalUniform", "Multinomial", "Quantized"}
    | {"MixtureOfTwo", "MixtureSameFamily"}
)


class Latent(Struct):
    """A distribution in its working precision, with the `dtype` that its user's draws have."""

    distribution: Any
    name: str = static()
    dtype: np.dtype = static()

    @classmethod
    def of(cls, name: str, distribution: Any) -> Self:
        as_pair(name, distribution, may_be_batch=True)
        # NumPyro holds Python numbers as float64 arrays, which say nothing of the wanted dtype.
        given = [
            leaf
            for leaf in jax.tree.leaves(distribution)
            if _is_real(leaf) and (isinstance(leaf, jax.Array) or leaf.dtype != np.float64)
        ]
        widened = jax.tree.map(_widened, distribution)
        return cls(jax.tree.map(_unkinked, widened, is_leaf=_has_kink), name, own_dtype(*given))

    @property
    def base(self) -> Any:
        """Without the wrappers that only join independent draws into one event."""
        base = self.distribution
        while _is_a(base, "Independent"):
            base = base.base_dist if is_numpyro(base) else base.distribution
        return base

    @property
    def is_pair(self) -> bool:
        return isinstance(self.distribution, tuple | list)

    def sample(self, key: Array) -> PyTree:
        return as_pair(self.name, self.distribution, may_be_batch=True)[0](key)

    def log_prob(self, draw: PyTree, examples: Shape = ()) -> Array:
        """Summed within each example."""
        log_prob = as_pair(self.name, self.distribution, may_be_batch=True)[1](draw)
        return self.sum_within(jnp.asarray(log_prob), examples)

    def sum_within(self, terms: Array, examples: Shape) -> Array:
        if terms.shape[: len(examples)] != examples:
            raise ValueError(
                f"The function returned shape {examples}, which must be one value for each "
                f"example: the leading axes of {self.name}'s batch, {terms.shape}. Sum the rest."
            )
        return terms.sum(tuple(range(len(examples), terms.ndim)))

    def rounded(self, draw: PyTree) -> PyTree:
        """In half precision, if the parameters were."""
        if self.dtype.itemsize >= 4:
            return draw
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype) if _is_real(leaf) else leaf, draw)

    @property
    def is_smooth(self) -> bool:
        """Whether a draw is differentiable in the parameters. A pair is taken on trust."""
        if is_numpyro(self.distribution):
            return bool(self.distribution.has_rsample)
        return not any(_is_a(part, "OneHot", *_DISTRAX_JUMPS) for part in _parts(self.distribution))

    @property
    def is_bernoulli(self) -> bool:
        return _is_a(_unexpanded(self.base), "Bernoulli", "BernoulliLogits", "BernoulliProbs")

    def class_logits(self) -> Array | None:
        """Along a last axis, for one-hot and Bernoulli draws."""
        if isinstance(self.base, OneHot) or _is_a(self.base, "OneHotCategorical"):
            return jnp.asarray(self.base.logits)
        if not self.is_bernoulli:
            return None
        logits = jnp.broadcast_to(_unexpanded(self.base).logits, self.base.batch_shape)
        return jax.nn.log_sigmoid(jnp.stack([-logits, logits], -1))

    def values(self) -> Array | None:
        """What each element of the batch can be, if that is a finite list."""
        base = self.base
        if is_numpyro(base):
            if not base.has_enumerate_support:
                return None
            return base.enumerate_support(expand=False).reshape(-1, *base.event_shape)
        if self.is_bernoulli:
            return jnp.arange(2)
        if (logits := self.class_logits()) is not None:
            return jnp.eye(logits.shape[-1], dtype=logits.dtype)
        return jnp.arange(base.num_categories) if _is_a(base, "Categorical") else None

    def bounds(self) -> list[Any]:
        """The numbers that the edges of the support depend on, where the distribution says."""
        if is_numpyro(self.distribution):
            return jax.tree.leaves(self.distribution.support)
        return [(p.low, p.high) for p in _parts(self.distribution) if _is_a(p, "Uniform")]


def is_numpyro(distribution: Any) -> bool:
    return hasattr(distribution, "has_rsample")


def _is_a(distribution: Any, *names: str) -> bool:
    """By name, so that neither library has to be imported."""
    return any(kind.__name__ in names for kind in type(distribution).__mro__)


def _unexpanded(distribution: Any) -> Any:
    return distribution.base_dist if _is_a(distribution, "ExpandedDistribution") else distribution


def _parts(distribution: Any) -> Iterator[Any]:
    """A Distrax distribution, and all that it wraps."""
    yield distribution
    inner = [getattr(distribution, name, None) for name in ("distribution", "distributions")]
    for part in jax.tree.leaves(inner, is_leaf=lambda node: hasattr(node, "log_prob")):
        yield from _parts(part)


def _has_kink(node: Any) -> bool:
    return _is_a(node, "BernoulliLogits", "BinomialLogits")


def _unkinked(node: Any) -> Any:
    """NumPyro's log probability has the wrong slope at a logit of exactly 0, a common start."""
    if _has_kink(node):
        node = copy.copy(node)
        node.logits = node.logits + jnp.where(node.logits == 0, 1e-30, 0)
    return node


def _is_real(leaf: Any) -> bool:
    return hasattr(leaf, "astype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _widened(leaf: Any) -> Any:
    is_half = _is_real(leaf) and leaf.dtype.itemsize < 4
    return leaf.astype(working_dtype(leaf.dtype)) if is_half else leaf
