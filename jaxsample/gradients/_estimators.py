"""Ways to estimate E[f(z)] so that `jax.grad` of the estimate estimates its gradient."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample._core.arguments import Shape, as_arrays, as_count, as_flag, as_setting
from jaxsample._core.distributions import example_key
from jaxsample._core.report.problems import warn
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.gradients._jumps import Dependence, dependences
from jaxsample.gradients._latent import Latent
from jaxsample.gradients._relaxed import gumbel_rao, gumbel_softmax, reinmax
from jaxsample.gradients._repeat import for_keys, sum_for_keys
from jaxsample.random._shared import trace_sampler


class Integrand(Struct):
    """The function to average. With `per_example`, each value reads only its own part of a draw."""

    f: Callable[[PyTree], PyTree]
    latent: Latent
    name: str = static()
    per_example: bool = static()

    def __call__(self, draw: PyTree) -> PyTree:
        values = as_arrays(f"What {self.name} returns", self.f(self.latent.rounded(draw)))
        if self.per_example and not isinstance(values, jax.Array):
            raise TypeError(f"{self.name} must return one array, with a value for each example.")
        return jax.tree.map(lambda leaf: leaf.astype(jnp.result_type(leaf, 0.0)), values)

    def examples(self, values: PyTree) -> Shape:
        return values.shape if self.per_example else ()

    def jumps(self) -> bool:
        """Whether it is sure to, so that the derivative at a draw misses a part of the gradient."""
        draw = jax.eval_shape(lambda key: self.latent.sample(key), example_key())
        found = dependences(trace_function(self.name, self, draw))
        # Beside a smooth part, a step may only be a penalty for leaving the support.
        sure = {Dependence.PIECEWISE_CONSTANT} | (
            {Dependence.JUMPS} if self.latent.is_unbounded else set()
        )
        return bool(found) and found <= sure


class Estimator(Struct):
    """By default, the mean over draws that carry the gradient themselves."""

    DEFAULT_SAMPLES: ClassVar = 1

    def draw(self, key: Array, latent: Latent) -> PyTree:
        raise NotImplementedError

    def average(self, key: Array, integrand: Integrand, count: int) -> PyTree:
        def value(estimator: Estimator, integrand: Integrand, key: Array) -> PyTree:
            return integrand(estimator.draw(key, integrand.latent))

        return _mean(key, trace_sampler(integrand.name, Partial(value, self, integrand)), count)


class Pathwise(Estimator):
    """Differentiates through the draw. Unbiased where f is continuous, and usually the best."""

    def draw(self, key: Array, latent: Latent) -> PyTree:
        draw = latent.sample(key)
        is_real = (jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in jax.tree.leaves(draw))
        if latent.is_smooth is False or not all(is_real):
            raise ValueError(
                f"{latent.name} has no pathwise gradient: its draws are not known to be "
                "differentiable in its parameters. Use expectation with ScoreFunction()."
            )
        return draw


class ScoreFunction(Estimator):
    """f(z) times the gradient of log q(z) (Williams, 1992). Unbiased for any f.

    Attributes:
        baseline: subtract the mean of the other samples' values (Kool et al., 2019).
    """

    DEFAULT_SAMPLES: ClassVar = 4
    baseline: bool = static(default=True)

    def __post_init__(self) -> None:
        as_flag("baseline", self.baseline)

    def draw(self, key: Array, latent: Latent) -> PyTree:
        return lax.stop_gradient(latent.sample(key))

    def require_usable(self, latent: Latent, count: int) -> None:
        if self.baseline and count < 2:
            raise ValueError(
                "A leave-one-out baseline needs num_samples of 2 or more. For one sample, use "
                "ScoreFunction(baseline=False)."
            )
        _fixed_support(latent.bounds())

    def average(self, key: Array, integrand: Integrand, count: int) -> PyTree:
        def value_and_score(integrand: Integrand, key: Array) -> tuple[PyTree, Array]:
            draw = self.draw(key, integrand.latent)
            values = integrand(draw)
            return values, integrand.latent.log_prob(draw, integrand.examples(values))

        self.require_usable(integrand.latent, count)
        term = trace_sampler(integrand.name, Partial(value_and_score, integrand))
        return _scored_mean(key, term, count, self.baseline)


class Relaxation(Estimator):
    """A biased gradient from one evaluation of f, for `OneHot` and Bernoulli draws."""

    temperature: ArrayLike = 1.0

    def __post_init__(self) -> None:
        vars(self)["temperature"] = as_setting("temperature", self.temperature)

    def relax(self, key: Array, logits: Array) -> Array:
        raise NotImplementedError

    def draw(self, key: Array, latent: Latent) -> PyTree:
        if (logits := latent.class_logits()) is None:
            raise ValueError(
                f"{type(self).__name__} needs {latent.name} to be js.gradients.OneHot(logits) or a "
                "Bernoulli: f has to be differentiable in the draw."
            )
        draw = self.relax(key, logits)
        return draw[..., 1] if latent.is_bernoulli else draw


class GumbelSoftmax(Relaxation):
    """Draws by `gumbel_softmax`. Unless they are `hard`, the value is biased too."""

    hard: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_flag("hard", self.hard)

    def relax(self, key: Array, logits: Array) -> Array:
        return gumbel_softmax(key, logits, self.temperature, self.hard)


class ReinMax(Relaxation):
    """Draws by `reinmax`."""

    def relax(self, key: Array, logits: Array) -> Array:
        return reinmax(key, logits, self.temperature)


class GumbelRao(Relaxation):
    """Draws by `gumbel_rao`."""

    num_inner: int = static(default=10)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_count("num_inner", self.num_inner)

    def relax(self, key: Array, logits: Array) -> Array:
        return gumbel_rao(key, logits, self.temperature, self.num_inner)


def choose(estimator: Any, integrand: Integrand, num_samples: int | None) -> tuple[Estimator, int]:
    """The estimator and number of samples, with unbiased defaults."""
    latent = integrand.latent
    if estimator is None:
        if latent.is_smooth is None:
            raise ValueError(
                f"{latent.name} is not of a known kind, so name the estimator: Pathwise() if its "
                "draws are differentiable in its parameters, or else ScoreFunction()."
            )
        if not latent.is_smooth:
            estimator = ScoreFunction()
        elif integrand.jumps():
            estimator = ScoreFunction(baseline=num_samples != 1)
        else:
            estimator = Pathwise()
    elif isinstance(estimator, Pathwise) and latent.is_smooth is not False and integrand.jumps():
        _fixed_parameters(latent.parameters())
    if not isinstance(estimator, Estimator):
        raise TypeError(
            f"estimator must be one such as js.gradients.ScoreFunction(); got {estimator!r}."
        )
    count = estimator.DEFAULT_SAMPLES if num_samples is None else num_samples
    return estimator, as_count("num_samples", count)


def unit_with_score(log_prob: Array) -> Array:
    """One, with the derivatives of q(z) / q's present value (Foerster et al., 2018)."""
    # A draw that has underflowed may have no finite density.
    return jnp.exp(jnp.where(jnp.isfinite(log_prob), log_prob - lax.stop_gradient(log_prob), 0))


@jax.custom_jvp
def _fixed_support(bounds: PyTree) -> Array:
    return jnp.zeros(())


@_fixed_support.defjvp
def _refuse_moving_support(*_: Any) -> Any:
    raise ValueError(
        "The distribution's support moves with what is being differentiated, and the score "
        "function is biased then. Use Pathwise() if the function is continuous. If it jumps, "
        "write the draw as a function of one whose support is fixed, and smooth the jump."
    )


@jax.custom_jvp
def _fixed_parameters(parameters: PyTree) -> Array:
    return jnp.zeros(())


@_fixed_parameters.defjvp
def _warn_of_jumps(*_: Any) -> tuple[Array, Array]:
    """Only where a gradient is taken: the value is right."""
    warn(
        "The function jumps as the draw changes, and Pathwise() leaves the jumps out of the "
        "gradient. Use ScoreFunction()."
    )
    return jnp.zeros(()), jnp.zeros(())


@tuned_jit(static_argnums=2)
def _mean(key: Array, term: TracedFunction, count: int) -> PyTree:
    return jax.tree.map(lambda total: total / count, sum_for_keys(term, key, count))


@tuned_jit(static_argnums=(2, 3))
def _scored_mean(key: Array, term: TracedFunction, count: int, has_baseline: bool) -> PyTree:
    terms, log_probs = for_keys(term, key, count)

    def mean(values: Array) -> Array:
        unit = unit_with_score(log_probs).astype(values.dtype)
        unit = unit.reshape(unit.shape + (1,) * (values.ndim - unit.ndim))
        if not has_baseline:
            return (unit * values).mean(0)
        fixed = lax.stop_gradient(jnp.where(jnp.isfinite(values), values, 0))
        centre = fixed.mean(0)
        others = centre - (fixed - centre) / (count - 1)
        return (unit * values + (1 - unit) * others).mean(0)

    return jax.tree.map(mean, terms)
