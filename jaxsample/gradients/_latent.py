"""What an estimator needs to know of a user's distribution, which may be a batch."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import Shape, shape_for, working_dtype
from jaxsample._core.distributions import as_pair
from jaxsample._core.struct import Struct, static
from jaxsample._core.xla.jitted import broadcasting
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
    def family(self) -> Any:
        """Also without the wrapper that only repeats it."""
        return self.base.base_dist if _is_a(self.base, "ExpandedDistribution") else self.base

    @broadcasting
    def sample(self, key: Array) -> PyTree:
        return as_pair(self.name, self.distribution, may_be_batch=True)[0](key)

    @broadcasting
    def log_prob(self, draw: PyTree, examples: Shape = ()) -> Array:
        """Summed within each example."""
        if self.is_bernoulli and (logits := self.class_logits()) is not None:
            return self.sum_within(jnp.where(draw, logits[..., 1], logits[..., 0]), examples)
        log_prob = as_pair(self.name, self.distribution, may_be_batch=True)[1]
        support = getattr(self.base, "support", None) if is_numpyro(self.base) else None
        if support is None or support.is_discrete:
            return self.sum_within(jnp.asarray(log_prob(draw)), examples)
        # Outside the support the density's derivative may be NaN, so it is taken elsewhere.
        is_inside = support(draw)
        mask = is_inside.reshape(is_inside.shape + (1,) * support.event_dim)
        terms = self.base.log_prob(jnp.where(mask, draw, support.feasible_like(draw)))
        return self.sum_within(jnp.where(is_inside, terms, -jnp.inf), examples)

    def sum_within(self, terms: Array, examples: Shape) -> Array:
        if terms.shape[: len(examples)] != examples:
            raise ValueError(
                f"The function must return one value for each example, and {self.name}'s log_prob "
                f"must begin with those axes; their shapes are {examples} and {terms.shape}."
            )
        return terms.sum(tuple(range(len(examples), terms.ndim)))

    def rounded(self, draw: PyTree) -> PyTree:
        """In the parameters' own dtype."""
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype) if _is_real(leaf) else leaf, draw)

    @property
    def is_smooth(self) -> bool | None:
        """Whether a draw is differentiable in the parameters; None if that is not known."""
        if is_numpyro(self.distribution):
            return bool(self.distribution.has_rsample)
        answers = {_is_smooth(part) for part in _parts(self.distribution)}
        return False if False in answers else None if None in answers else True

    @property
    def is_unbounded(self) -> bool:
        """Whether every real value is known to be possible."""
        if not is_numpyro(self.distribution):
            return _is_a(self.family, "Normal", "MultivariateNormalFromBijector")
        support = self.distribution.support
        return _is_a(getattr(support, "base_constraint", support), "_Real")

    def parameters(self) -> list[Any]:
        return list(filter(_is_real, jax.tree.leaves(self.distribution)))

    @property
    def is_bernoulli(self) -> bool:
        return _is_a(self.family, "Bernoulli", "BernoulliLogits", "BernoulliProbs")

    @property
    def is_one_hot(self) -> bool:
        return _is_a(self.family, "OneHot", "OneHotCategorical")

    @property
    def is_index(self) -> bool:
        names = ("Categorical", "CategoricalLogits", "CategoricalProbs")
        return _is_a(self.family, *names) and not self.is_one_hot

    def given_probs(self) -> Array | None:
        """Along a last axis, if a Bernoulli or a categorical was built from them."""
        is_given = _is_a(self.family, "BernoulliProbs", "CategoricalProbs") or (
            getattr(self.family, "_probs", None) is not None
        )
        if not is_given or not (self.is_bernoulli or self.is_one_hot or self.is_index):
            return None
        probs = jnp.asarray(self.family.probs)
        probs = jnp.stack([1 - probs, probs], -1) if self.is_bernoulli else probs
        return jnp.broadcast_to(probs, (*self.base.batch_shape, probs.shape[-1]))

    def class_logits(self) -> Array | None:
        """Along a last axis, for one-hot and Bernoulli draws. A Bernoulli's are normalised."""
        if not (self.is_one_hot or self.is_bernoulli):
            return None
        if (probs := self.given_probs()) is not None:
            return jnp.where(probs == 0, -jnp.inf, jnp.log(jnp.where(probs == 0, 1, probs)))
        if self.is_one_hot:
            return jnp.asarray(self.family.logits)
        logits = jnp.broadcast_to(self.family.logits, self.base.batch_shape)
        return jax.nn.log_sigmoid(jnp.stack([-logits, logits], -1))

    def values(self) -> Array | None:
        """What each element of the batch can be, if that is a finite list; a one-hot's indices."""
        base = self.base
        if self.is_bernoulli:
            return jnp.arange(2)
        if self.is_one_hot or (self.is_index and not is_numpyro(base)):
            return jnp.arange(np.shape(base.logits)[-1])
        if (
            is_numpyro(base)
            and base.has_enumerate_support
            and not _is_a(base, "MaskedDistribution")
        ):
            return base.enumerate_support(expand=False).ravel()
        return None

    def bounds(self) -> list[Any]:
        """The numbers that the edges of the support may depend on."""
        family = self.family
        if not is_numpyro(family):
            uniforms = [(p.low, p.high) for p in _parts(family) if _is_a(p, "Uniform")]
            is_moved = any(_is_a(part, "Transformed") for part in _parts(family))
            return jax.tree.leaves(family) if uniforms and is_moved else uniforms
        own = jax.tree.leaves(family.support)
        if type(family).__name__ == "TransformedDistribution" and _has_edge(family.base_dist):
            return own + jax.tree.leaves((family.transforms, family.base_dist.support))
        return own

    def require_fits(self, posterior: "Latent") -> None:
        """Refuse a prior that would broadcast the posterior's draws, or misread them."""
        shapes = [_draw_shape(latent.distribution) for latent in (self, posterior)]
        if None not in shapes:
            shape_for(f"A draw of {self.name}", shapes[1], shapes[0] or ())
        if {(self.is_one_hot, self.is_index), (posterior.is_one_hot, posterior.is_index)} == {
            (True, False),
            (False, True),
        }:
            raise ValueError(f"{self.name} and {posterior.name} must both be one-hot, or neither.")


def _draw_shape(distribution: Any) -> Shape | None:
    parts: list[Any] = [getattr(distribution, f"{kind}_shape", None) for kind in ("batch", "event")]
    if not all(isinstance(part, tuple) and all(isinstance(n, int) for n in part) for part in parts):
        return None
    return sum(parts, ())


def _has_edge(distribution: Any) -> bool:
    support = getattr(distribution.support, "base_constraint", distribution.support)
    return hasattr(support, "lower_bound") or hasattr(support, "upper_bound")


def _is_smooth(part: Any) -> bool | None:
    if isinstance(part, OneHot):
        return False
    if type(part).__module__.startswith("distrax") and _is_a(part, "Distribution"):
        return not _is_a(part, *_DISTRAX_JUMPS)
    # Distrax takes TensorFlow Probability's distributions as parts.
    kind = getattr(part, "reparameterization_type", None)
    return None if kind is None else "FULLY" in repr(kind)


def is_numpyro(distribution: Any) -> bool:
    return hasattr(distribution, "has_rsample")


def _is_a(distribution: Any, *names: str) -> bool:
    """By name, so that neither library has to be imported."""
    return any(kind.__name__ in names for kind in type(distribution).__mro__)


def _parts(distribution: Any) -> Iterator[Any]:
    """A Distrax distribution, and all that it wraps."""
    yield distribution
    inner = [getattr(distribution, name, None) for name in ("distribution", "distributions")]
    for part in jax.tree.leaves(inner, is_leaf=lambda node: hasattr(node, "log_prob")):
        yield from _parts(part)


def _has_kink(node: Any) -> bool:
    return _is_a(node, "BernoulliLogits", "BinomialLogits")


def _unkinked(node: Any) -> Any:
    """NumPyro's log probability has the wrong derivative at a logit of 0, a common start."""
    if _has_kink(node):
        node = copy.copy(node)
        node.logits = node.logits + jnp.where(node.logits == 0, 1e-30, 0)
    return node


def _is_real(leaf: Any) -> bool:
    return hasattr(leaf, "astype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _widened(leaf: Any) -> Any:
    is_half = _is_real(leaf) and leaf.dtype.itemsize < 4
    return leaf.astype(working_dtype(leaf.dtype)) if is_half else leaf
