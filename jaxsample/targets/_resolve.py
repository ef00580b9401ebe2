"""From whatever a user passes as a target, `init` and `starts`, to one `Target`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_arrays, is_concrete
from jaxsample._core.distributions import as_distribution, is_distribution, support_of
from jaxsample._core.numerics.float64 import is_widening, widened
from jaxsample._core.numerics.narrowing import NeedsFloat64
from jaxsample._core.ordered import in_order_of, key_order
from jaxsample._core.parallel.devices import is_readable
from jaxsample._core.parallel.sharding import is_on_mesh
from jaxsample._core.tracing.functions import (
    TracedFunction,
    as_pytree_function,
    evaluate,
    trace_function,
)
from jaxsample.targets._density import density_target, with_priors
from jaxsample.targets._numpyro import Model, in_float64, model_target
from jaxsample.targets._supports import cut_open, kind_of, off_zero
from jaxsample.targets._target import Target


def as_target(
    target: Any, init: PyTree, constraints: PyTree, name: str = "init", rescales: bool = False
) -> Target:
    """A target centred on `init`, from a `Target`, a distribution or a log-density function.

    Errors call `init` by `name`. If it `rescales`, a model loses its funnels.
    """
    given, init = init, widened(as_arrays("init", init))
    if isinstance(target, Target):
        if constraints is not None:
            raise ValueError("constraints cannot be given for a model; its sites have their own.")
        target = in_working_precision(target)
        own = target.rescaled if rescales and target.rescaled else target
        target = own.replace(source=target.source, rescaled=None)
        if init is not None:
            model = target
            invert = trace_function(
                "init", lambda x: model.source.unconstrain(model, x, "init"), init
            )
            target = target.replace(centre=evaluate(invert, init))
    elif is_distribution(target):
        target = _from_distribution(widened(target), init, constraints)
    elif init is None and callable(target):
        raise TypeError(
            "init is needed with a log-density function, to give the shape of a position: for "
            "example init=0.0 or init=jnp.zeros(3). For a NumPyro model, pass "
            "js.from_numpyro(model, *args) as the target."
        )
    else:
        target = density_target(reading_in_order("target", target, given), init, constraints)
        target = target.replace(source=target.source.replace(order=key_order(given)))
    if not sum(leaf.size for leaf in jax.tree.leaves(target.centre)):
        raise ValueError("init holds no numbers, so there is nothing to sample.")
    _require_finite(name, target.centre)
    return target


def in_working_precision(target: Target) -> Target:
    """In float64 if the library has turned to that, which it must if the target is."""
    if is_widening() or (target.float64_reason and jax.enable_x64.value):
        return in_float64(target)
    if target.float64_reason:
        raise NeedsFloat64(target.float64_reason)
    return target


def reading_in_order(name: str, function: Callable[..., Any], example: PyTree) -> Any:
    """`function` as a pytree, which gets its dicts in the order that `example` has them."""
    own = widened(as_pytree_function(name, function))
    return Partial(lambda own, argument: own(in_order_of(example, argument)), own)


def off_mesh(value: Any) -> Any:
    """A target, distribution or function with plain data. Traced on a mesh, it is tied to that."""
    if not is_concrete(value) or not any(map(is_on_mesh, jax.tree.leaves(value))):
        return value
    if not isinstance(value, Target) or not isinstance(value.source, Model):
        return jax.tree.map(lambda leaf: jax.device_get(leaf) if is_on_mesh(leaf) else leaf, value)
    return model_target(jax.device_get(value.source).call)


def without_circles(target: Any, constraints: PyTree) -> tuple[Any, PyTree]:
    """With angles as numbers between two bounds, as checkpoints of format 1 hold them."""
    if isinstance(target, Target):
        has_circles = bool(target.names_of("circle"))
        return model_target(target.source.call, False) if has_circles else target, constraints
    if constraints is None and kind_of(support := support_of(target)) == "circle":
        constraints = support
    return target, jax.tree.map(cut_open, constraints, is_leaf=lambda x: hasattr(x, "is_discrete"))


def as_starts(starts: PyTree) -> PyTree:
    """Check that every leaf has one row for each chain."""
    starts = widened(as_arrays("starts", starts))
    shapes = [leaf.shape for leaf in jax.tree.leaves(starts)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"Every leaf of starts must have one row per chain; got shapes {shapes}. To scatter "
            "the chains around one position, pass it as init."
        )
    return starts


def unconstrain_starts(target: Target, starts: PyTree) -> PyTree:
    """Users' starts, one row per chain, as positions that end in the chain axis."""
    invert = jax.vmap(lambda x: target.source.unconstrain(target, x, "starts"), out_axes=-1)
    positions = evaluate(trace_function("starts", invert, starts), starts)
    _require_finite("starts", positions)
    return positions


def _from_distribution(value: Any, init: PyTree, constraints: PyTree) -> Target:
    distribution = as_distribution("target", value)
    if init is not None:
        return with_priors(value, None, init, constraints)
    draw = example_draw(
        distribution.sample, support_of(value) if constraints is None else constraints
    )
    target = with_priors(value, None, draw, constraints)
    if constraints is not None or not is_concrete(target.centre):
        return target
    # Rounding may put a draw on a bound, where it has no position.
    return target.replace(
        centre=jax.tree.map(
            lambda x: jnp.asarray(np.nan_to_num(x, posinf=0, neginf=0)), target.centre
        )
    )


def example_draw(sample: TracedFunction, constraints: PyTree) -> PyTree:
    def draw(key: Array) -> PyTree:
        return sample(key) if constraints is None else jax.tree.map(off_zero, sample(key))

    key = jax.random.key(0, impl="threefry2x32")
    return evaluate(trace_function("the distribution", draw, key), key)


def _require_finite(name: str, positions: PyTree) -> None:
    if not is_concrete(positions):
        return
    for path, leaf in jax.tree.leaves_with_path(positions):
        if not (np.isfinite(leaf) if is_readable(leaf) else jnp.isfinite(leaf)).all():
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must be finite, and strictly inside its "
                "constraint if it has one."
            )
