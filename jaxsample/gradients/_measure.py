"""The bias and variance of a gradient estimator, from many keys."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_arrays, as_count, as_key
from jaxsample._core.report.names import named_leaves
from jaxsample._core.report.problems import Checked, announce, invalid
from jaxsample._core.report.tables import format_elements
from jaxsample._core.struct import static
from jaxsample._core.tracing.functions import TracedFunction, as_pytree_function
from jaxsample._core.trees import all_finite
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.gradients._repeat import batches_for
from jaxsample.random._shared import draw_batch, trace_sampler


class Measurement(Checked):
    """An estimator's gradients, summarised in pytrees like the parameters.

    Attributes:
        variance: of one gradient.
        bias: `mean` minus the exact gradient, or None if that was not given.
        num_repeats: as asked for, or a few more to fill the last batch.
    """

    mean: PyTree
    variance: PyTree
    bias: PyTree
    num_repeats: int = static()

    @property
    def stderr(self) -> PyTree:
        """Of `mean`, and so of `bias`."""
        return jax.tree.map(lambda variance: jnp.sqrt(variance / self.num_repeats), self.variance)

    @property
    def total_variance(self) -> Array:
        """Of one gradient, summed over its elements."""
        return self._total(self.variance)

    @property
    def mean_squared_error(self) -> Array:
        """Of one gradient, summed over its elements."""
        if self.bias is None:
            raise ValueError("The error is not known: measure was given no exact gradient.")
        squared_bias = self._total(jax.tree.map(jnp.square, self.bias))
        return squared_bias + self.total_variance * (1 - 1 / self.num_repeats)

    def _total(self, tree: PyTree) -> Array:
        runs = self.checks[0].occurred.shape
        return sum(
            (leaf.reshape(*runs, -1).sum(-1) for leaf in jax.tree.leaves(tree)), jnp.zeros(())
        )

    def _facts(self) -> str:
        trees = {"mean": self.mean, "bias": self.bias, "stderr": self.stderr}
        columns = {
            heading: (named_leaves({"gradient": jax.device_get(tree)}), ".3g")
            for heading, tree in (trees | {"variance": self.variance}).items()
            if tree is not None
        }
        error = "" if self.bias is None else f", mean squared error {self.mean_squared_error:.3g}"
        return (
            f"{self.num_repeats:,} gradients, total variance {self.total_variance:.3g}{error}\n"
            + format_elements(columns)
        )


def measure(
    key: Array,
    loss: Callable[[Array, PyTree], Array],
    parameters: PyTree,
    exact: PyTree = None,
    *,
    num_repeats: int = 10_000,
) -> Measurement:
    """The mean and variance of the gradient of `loss(key, parameters)`, in bounded memory.

    Args:
        exact: the true gradient, for the bias. `Enumerate` gives it for small supports.

    Raises:
        SamplingError: a gradient was NaN or infinite.
    """

    def gradient(loss: Callable[..., Array], parameters: PyTree, key: Array) -> PyTree:
        return jax.grad(loss, 1)(key, parameters)

    parameters = as_arrays("parameters", parameters)
    traced = trace_sampler("loss", Partial(gradient, as_pytree_function("loss", loss), parameters))
    if exact is not None:
        exact = jax.tree.map(lambda leaf: 1.0 * leaf, as_arrays("exact", exact))
        if jax.tree.map(np.shape, exact) != jax.tree.map(np.shape, parameters):
            raise ValueError(
                f"exact must be shaped like parameters, {jax.tree.map(np.shape, parameters)}; got "
                f"{jax.tree.map(np.shape, exact)}."
            )
    batches = batches_for(traced, as_count("num_repeats", num_repeats, minimum=2))
    result = _measure(as_key(key), traced, exact, *batches)
    announce(result)
    return result


@tuned_jit(static_argnums=(3, 4))
def _measure(
    key: Array, gradient: TracedFunction, exact: PyTree, num_batches: int, width: int
) -> Measurement:
    def add_batch(index: Array, moments: PyTree) -> PyTree:
        def merge(values: Array, so_far: Array) -> Array:
            """The mean, and the sum of squares about it (Chan, Golub and LeVeque, 1983).

            Unlike in `RunningMoments`, the spread has a gradient, by which users tune baselines.
            """
            mean, squares = so_far
            own = values[0] + (values - values[0]).mean(0)
            share = 1 / (index + 1).astype(own.dtype)
            squares += ((values - own) ** 2).sum(0) + (own - mean) ** 2 * width * (1 - share)
            return jnp.stack([mean + (own - mean) * share, squares])

        return jax.tree.map(merge, draw_batch(gradient, random.fold_in(key, index), width), moments)

    zeros = jax.tree.map(lambda leaf: jnp.zeros((2, *leaf.shape), leaf.dtype), gradient.output)
    moments, count = lax.fori_loop(0, num_batches, add_batch, zeros), num_batches * width
    mean = jax.tree.map(operator.itemgetter(0), moments)
    return Measurement(
        checks=(invalid(~all_finite(moments), "Some gradients were NaN or infinite."),),
        mean=mean,
        variance=jax.tree.map(lambda pair: pair[1] / (count - 1), moments),
        bias=None if exact is None else jax.tree.map(operator.sub, mean, exact),
        num_repeats=count,
    )
