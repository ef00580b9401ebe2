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
from jaxsample._core.arguments import as_arrays, as_count, as_key, working_dtype
from jaxsample._core.numerics.moments import RunningMoments
from jaxsample._core.report.names import named_leaves
from jaxsample._core.report.problems import Checked, announce, invalid
from jaxsample._core.report.tables import format_elements
from jaxsample._core.struct import static
from jaxsample._core.tracing.functions import TracedFunction, as_pytree_function
from jaxsample._core.trees import all_finite
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.gradients._repeat import batches_for
from jaxsample.random._draws import draw_batch, trace_sampler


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
    def add_batch(index: Array, totals: list[RunningMoments]) -> list[RunningMoments]:
        batches = jax.tree.leaves(draw_batch(gradient, random.fold_in(key, index), width))
        return [
            total.merged(RunningMoments.of(jnp.moveaxis(batch, 0, -1).astype(total.sd.dtype)))
            for total, batch in zip(totals, batches, strict=True)
        ]

    shapes, structure = jax.tree.flatten(gradient.output)
    empty = [RunningMoments.empty(leaf.shape, working_dtype(leaf.dtype)) for leaf in shapes]
    totals, count = lax.fori_loop(0, num_batches, add_batch, empty), num_batches * width
    mean = jax.tree.unflatten(structure, [total.mean for total in totals])
    variance = jax.tree.unflatten(structure, [t.sd**2 * (count / (count - 1)) for t in totals])
    return Measurement(
        checks=(invalid(~all_finite((mean, variance)), "Some gradients were NaN or infinite."),),
        mean=mean,
        variance=variance,
        bias=None if exact is None else jax.tree.map(operator.sub, mean, exact),
        num_repeats=count,
    )
