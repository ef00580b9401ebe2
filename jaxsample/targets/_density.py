"""Targets from a log-density function and NumPyro's constraints."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.functions import evaluate, require_scalar, trace_function
from jaxsample.targets._target import Source, Target


class Density(Source):
    """The user's `init`, and the constraint, or None, on each of its leaves."""

    init: PyTree
    constraints: list[Any]

    def unconstrain(self, target: Target, values: PyTree, name: str) -> PyTree:
        expected = target.to_values.output
        shapes = jax.tree.map(jnp.shape, values)
        if shapes != jax.tree.map(lambda leaf: leaf.shape, expected):
            raise ValueError(
                f"{name} must be shaped like the target's position, "
                f"{jax.tree.map(lambda leaf: leaf.shape, expected)}; got {shapes}."
            )
        values = jax.tree.map(lambda value, like: value.astype(like.dtype), values, expected)
        return self.to_position(values)

    def to_position(self, values: PyTree) -> PyTree:
        def invert(value: Array, constraint: Any) -> Array:
            free = _transform(constraint).inv(value)
            return jnp.where(_is_interior(value, constraint), free, jnp.nan)

        return self._map(invert, values)

    def to_values(self, position: PyTree) -> PyTree:
        return self._map(lambda free, constraint: _transform(constraint)(free), position)

    def log_jacobian(self, position: PyTree) -> Array | float:
        total: Array | float = 0.0
        for free, constraint in zip(jax.tree.leaves(position), self.constraints, strict=True):
            if constraint is not None:
                transform = _transform(constraint)
                value = transform(free)
                log_det = jnp.sum(transform.log_abs_det_jacobian(free, value))
                # Far out, rounding lands on the boundary, where the density may be infinite.
                total += jnp.where(_is_interior(value, constraint), log_det, -jnp.inf)
        return total

    def _map(self, function: Callable[[Array, Any], Array], tree: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        pairs = zip(leaves, self.constraints, strict=True)
        return jax.tree.unflatten(structure, [x if c is None else function(x, c) for x, c in pairs])


def density_target(
    log_density: Callable[[PyTree], Array], init: PyTree, constraints: PyTree = None
) -> Target:
    """The target for a function of positions like `init`."""
    source = Density(init, _constraint_per_leaf(constraints, init))
    user_density = trace_function("target", log_density, init)
    require_scalar("target", user_density)
    if user_density.output.dtype.itemsize < 4:
        raise TypeError(
            f"target returns {user_density.output.dtype}, which is too coarse to compare "
            "densities. Compute it in float32."
        )
    if constraints is None:
        return Target(user_density, trace_function("constraints", lambda x: x, init), init, source)
    centre = evaluate(trace_function("constraints", source.to_position, init), init)
    to_values = trace_function("constraints", source.to_values, centre)
    free_density = trace_function(
        "target", lambda x: user_density(to_values(x)) + source.log_jacobian(x), centre
    )
    return Target(free_density, to_values, centre, source)


def _is_interior(value: Array, constraint: Any) -> Array:
    """NumPyro's intervals include their ends."""
    base = getattr(constraint, "base_constraint", constraint)
    lower, upper = getattr(base, "lower_bound", -np.inf), getattr(base, "upper_bound", np.inf)
    return jnp.all(constraint(value)) & jnp.all((value > lower) & (value < upper))


def _transform(constraint: Any) -> Any:
    from numpyro.distributions.transforms import biject_to

    return biject_to(constraint)


def _constraint_per_leaf(constraints: PyTree, init: PyTree) -> list[Any]:
    """Give each leaf the constraint that stands at its path, or at a prefix of its path."""
    leaves = jax.tree.leaves_with_path(init)
    found: list[Any] = [None] * len(leaves)
    if constraints is None:
        return found
    from numpyro.distributions.constraints import Constraint

    def steps(path: tuple[Any, ...]) -> list[str]:
        return [jax.tree_util.keystr((step,), simple=True) for step in path]

    for path, constraint in jax.tree.leaves_with_path(
        constraints, is_leaf=lambda node: isinstance(node, Constraint)
    ):
        where = f"constraints{jax.tree_util.keystr(path)}"
        if not isinstance(constraint, Constraint):
            raise TypeError(
                f"{where} must come from numpyro.distributions.constraints, such as "
                f"constraints.positive or constraints.interval(0, 1); got {constraint!r}."
            )
        matches = [i for i, (at, _) in enumerate(leaves) if steps(at[: len(path)]) == steps(path)]
        if not matches:
            paths = ", ".join(f"init{jax.tree_util.keystr(at)}" for at, _ in leaves)
            raise ValueError(f"{where} matches no part of init, which has {paths}.")
        for index in matches:
            _check_constraint(where, constraint, leaves[index][1])
            found[index] = constraint
    return found


def _check_constraint(where: str, constraint: Any, leaf: Array) -> None:
    if constraint.is_discrete or not jnp.issubdtype(leaf.dtype, jnp.floating):
        raise TypeError(
            f"{where} is {constraint} on a leaf of {leaf.dtype}, but constraints are for real "
            "values. Write 1.0 for 1 in init, or bound an integer by returning -inf from target."
        )
    if leaf.ndim < constraint.event_dim:
        raise ValueError(
            f"{where} is {constraint}, which needs {constraint.event_dim} or more axes; "
            f"init has shape {leaf.shape} there."
        )
