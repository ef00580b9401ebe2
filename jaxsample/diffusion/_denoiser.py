"""A user's denoiser: what it predicts, and what it is conditioned on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_arrays, require
from jaxsample._core.tracing.functions import TracedFunction, require_like, trace_function
from jaxsample._core.trees import one_step

PREDICTIONS = ("noise", "data", "v")


def target_of(prediction: str, data: Array, noise: Array, signal: Array, sd: Array) -> Array:
    """What the denoiser should return. v is that of Salimans and Ho (2022)."""
    if prediction == "v":
        return signal * noise - sd * data
    return noise if prediction == "noise" else data


def data_from(prediction: str, output: Array, x: Array, signal: Array, sd: Array) -> Array:
    """The data that a prediction implies."""
    if prediction == "v":
        return signal * x - sd * output
    return (x - sd * output) * (1 / signal) if prediction == "noise" else output


def as_conditions(condition: PyTree, null_condition: PyTree, count: int) -> tuple[PyTree, PyTree]:
    """A condition for each example, and one null condition of the same kind, or None."""
    if condition is None:
        if null_condition is not None:
            raise ValueError("null_condition needs a condition for each example.")
        return None, None
    rows = _as_tree("condition", condition)
    if any(leaf.shape[:1] != (count,) for leaf in jax.tree.leaves(rows)):
        raise ValueError(
            f"condition must have a row for each of the {count:,} examples; got shape "
            f"{jax.tree.map(np.shape, rows)}. Repeat a shared one with jnp.broadcast_to."
        )
    if null_condition is None:
        return rows, None

    def like_a_row(leaf: Array, null: Array) -> Array:
        if jnp.issubdtype(null.dtype, jnp.floating) > jnp.issubdtype(leaf.dtype, jnp.floating):
            raise ValueError("it is real, and the conditions are not")
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            require(
                null.astype(leaf.dtype).astype(null.dtype) == null, f"{leaf.dtype} cannot hold it"
            )
        return jnp.broadcast_to(null, leaf.shape[1:]).astype(leaf.dtype)

    try:
        return rows, jax.tree.map(like_a_row, rows, _as_tree("null_condition", null_condition))
    except ValueError as error:
        raise ValueError(f"null_condition must be like one row of condition: {error}") from None


def trace_denoiser(denoiser: Callable[..., Array], x: Any, conditions: PyTree) -> TracedFunction:
    """For one example like `x`. Called with a condition of None, it is as if given none."""
    row = one_step(conditions)
    examples = (x, np.int32(0)) if conditions is None else (x, np.int32(0), row)
    traced = trace_function("denoiser", denoiser, *examples, is_network=True)
    require_like("denoiser", traced.output, "prediction", jax.ShapeDtypeStruct(x.shape, x.dtype))
    return traced


def _as_tree(name: str, value: PyTree) -> PyTree:
    """A list of plain numbers is one array. A list of arrays is structure."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    def convert(node: Any) -> Any:
        return np.asarray(node) if is_numbers(node) else node

    return as_arrays(name, jax.tree.map(convert, value, is_leaf=is_numbers))
