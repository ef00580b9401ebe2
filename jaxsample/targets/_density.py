"""Targets from a log-density function and NumPyro's constraints."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.distributions import as_pair, is_distribution, support_of
from jaxsample._core.numerics.float64 import widened
from jaxsample._core.ordered import in_key_order
from jaxsample._core.report.names import named_leaves
from jaxsample._core.struct import static
from jaxsample._core.tracing.functions import (
    as_pytree_function,
    evaluate,
    require_scalar,
    trace_function,
)
from jaxsample.targets import _log_space as log_space
from jaxsample.targets._supports import constrain, kind_of, unconstrain
from jaxsample.targets._target import (
    Source,
    Target,
    Treatment,
    require_same_in_float64,
    trace_precisely,
)

LogDensity = Callable[[PyTree], Array]


class Density(Source):
    """The user's `init`, and for each of its leaves a constraint and a prior, or None.

    The priors are distributions in log space, which stand apart from the user's function.
    """

    init: PyTree
    constraints: list[Any]
    priors: list[Any]
    order: Any = static(default=None)

    def in_own_order(self, values: PyTree) -> PyTree:
        return values if self.order is None else in_key_order(self.order, values)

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
        return self._map(lambda value, support, _: unconstrain(support, value), values)

    def to_values(self, position: PyTree, digits: float = log_space.ALL_DIGITS) -> PyTree:
        def value(free: Array, support: Any, prior: Any) -> Array:
            if prior is None:
                return constrain(support, free)[0]
            return log_space.clipped(prior, free, digits)

        return self._map(value, position)

    def log_jacobian(self, position: PyTree) -> Array | float:
        return self.replace(priors=[None] * len(self.priors)).log_weight(position)

    def log_weight(self, position: PyTree) -> Array | float:
        """What the priors and the Jacobians add to the user's function."""

        def term(free: Array, support: Any, prior: Any) -> Array:
            if prior is None:
                return jnp.sum(constrain(support, free)[1])
            return jnp.sum(log_space.free_log_density(widened(prior), free))

        terms = zip(jax.tree.leaves(position), self.constraints, self.priors, strict=True)
        return sum(term(*each) for each in terms if each[1] is not None)

    def treatments(self) -> tuple[tuple[str, Treatment], ...]:
        return tuple(
            (name, kind_of(support) if prior is None else "log space")
            for (name, leaf), support, prior in zip(
                named_leaves(self.init).items(), self.constraints, self.priors, strict=False
            )
            if jnp.issubdtype(leaf.dtype, jnp.floating)
        )

    def _map(self, function: Callable[[Array, Any, Any], Array], tree: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        parts = zip(leaves, self.constraints, self.priors, strict=True)
        return jax.tree.unflatten(
            structure, [x if c is None else function(x, c, p) for x, c, p in parts]
        )


def density_target(
    log_density: LogDensity, init: PyTree, constraints: PyTree = None, priors: Any = None
) -> Target:
    """The target for a function of positions like `init`, times any `Density.priors`."""
    log_density = as_pytree_function("target", log_density)
    supports = _constraint_per_leaf(constraints, init)
    source = Density(init, supports, priors or [None] * len(supports))
    user_density = trace_function("target", log_density, init)
    require_scalar("target", user_density)
    require_same_in_float64(user_density)
    if user_density.output.dtype.itemsize < 4:
        raise TypeError(
            f"target returns {user_density.output.dtype}, which is too coarse to compare "
            "densities. Compute it in float32."
        )

    def at(function: LogDensity, position: PyTree, digits: float = log_space.ALL_DIGITS) -> Array:
        return function(source.to_values(position, digits)) + source.log_weight(position)

    def held_back(position: PyTree) -> tuple[Array, PyTree]:
        digits = log_space.FEWER_DIGITS
        return at(user_density, position, digits), source.to_values(position, digits)

    centre, free_density = init, user_density
    if constraints is not None:
        centre = evaluate(trace_function("constraints", source.to_position, init), init)
        free_density = trace_function("target", lambda x: at(user_density, x), centre)
    has_priors = any(prior is not None for prior in source.priors)
    return Target(
        log_density=free_density,
        to_values=trace_function("constraints", source.to_values, centre),
        centre=centre,
        source=source,
        precise=trace_precisely(Partial(at, log_density), centre),
        held_back=trace_function("target", held_back, centre) if has_priors else None,
        treatments=source.treatments(),
    )


def with_priors(
    distributions: PyTree, log_likelihood: LogDensity | None, example: PyTree, constraints: PyTree
) -> Target:
    """For independent distributions, on their own supports unless there are `constraints`."""
    structure: Any
    parts, structure = jax.tree.flatten(distributions, is_leaf=is_distribution)
    supports = list(map(support_of, parts))
    are_own = constraints is None and any(support is not None for support in supports)
    are_apart = [are_own and log_space.is_in_log_space(part) for part in parts]
    priors, others = [], []
    for part, value, is_apart in zip(
        parts, structure.flatten_up_to(example), are_apart, strict=True
    ):
        priors += [part if is_apart else None] * len(jax.tree.leaves(value))
        others.append(None if is_apart else as_pair("prior", part)[1])

    def log_density(likelihood: LogDensity | None, values: PyTree) -> Array:
        pairs = zip(others, structure.flatten_up_to(values), strict=True)
        total = sum(log_prob(value) for log_prob, value in pairs if log_prob is not None)
        return total + (jnp.float32(0) if likelihood is None else likelihood(values))

    if are_own:
        constraints = structure.unflatten(supports)
    return density_target(Partial(log_density, log_likelihood), example, constraints, priors)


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
