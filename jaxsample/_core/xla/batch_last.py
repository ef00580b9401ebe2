"""`vmap` that keeps the batch on the last axis of every intermediate value.

`jax.vmap` moves it to the front at the first broadcast. A CPU then vectorises along one example's
axes, which may be two or three numbers long.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Array, PyTree

from jaxsample._core.platform import on_cpu
from jaxsample._core.tracing.fingerprint import bind_equation, equations_of, has_matrix_work
from jaxsample._core.tracing.functions import TracedFunction, traced_functions
from jaxsample._core.trees import one_of, take
from jaxsample._core.xla.switch import MAY_REWRITE

_BROADCASTING = frozenset(
    {"add", "add_any", "sub", "mul", "div", "max", "min", "pow", "atan2", "clamp", "select_n"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or"}
)
_RESHAPING = ("reshape", "broadcast_in_dim")
_FOLDS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
}
# A reduction over this many values or fewer is written out, so that it fuses.
_LONGEST_FOLD = 16
# A shorter batch does not fill a vector, and a wider one outweighs any example's matrices.
_FEWEST_LANES, _WIDE_BATCH = 8, 4096


class _Value(NamedTuple):
    array: Any
    is_batched: bool


def vmap_last(function: TracedFunction, is_batched: Sequence[bool], *args: PyTree) -> PyTree:
    """`function` over the last axis of the arguments that are marked, with that axis last."""
    if not MAY_REWRITE:
        return jax.vmap(function, [-1 if flag else None for flag in is_batched], -1)(*args)
    given = [
        _Value(leaf, flag)
        for arg, flag in zip(args, is_batched, strict=True)
        for leaf in jax.tree.leaves(arg)
    ]
    arrays = _outputs(function.program.jaxpr, function.captured, given)
    return jax.tree.unflatten(function.program.output_structure, arrays)


def over_last_axis(function: Callable[..., PyTree], *batches: PyTree) -> PyTree:
    """`jax.vmap(function, -1, -1)(*batches)`, with the batch kept last where that is faster."""
    leaves = jax.tree.leaves(batches)
    are_whole = all(_is_whole(jax.typeof(leaf)) for leaf in leaves)
    if MAY_REWRITE and on_cpu() and leaves[0].shape[-1] >= _FEWEST_LANES and are_whole:
        closed, output = jax.make_jaxpr(function, return_shape=True)(*one_of(batches))
        if _is_plain(closed.jaxpr) and not has_matrix_work(closed.jaxpr):
            arrays = _outputs(closed.jaxpr, closed.consts, [_Value(leaf, True) for leaf in leaves])
            return jax.tree.unflatten(jax.tree.structure(output), arrays)
    return jax.vmap(function, -1, -1)(*batches)


def suits_plain_loops(functions: PyTree, size: int) -> bool:
    """For `tuned_jit`, where a batch of `size` goes through the traced functions in a pytree."""
    return size > _WIDE_BATCH or not any(
        function.program.has_matrix_work for function in traced_functions(functions)
    )


def _is_plain(jaxpr: Jaxpr) -> bool:
    """Whether it holds only whole arrays. The rules below know no references or shardings."""
    atoms = (atom for each in equations_of(jaxpr) for atom in (*each.invars, *each.outvars))
    return all(_is_whole(atom.aval) for atom in atoms)


def _is_whole(kind: Any) -> bool:
    if not isinstance(kind, jax.core.ShapedArray):
        return False
    return not any(kind.sharding.spec) and not kind.manual_axis_type.varying


def _outputs(jaxpr: Jaxpr, captured: Sequence[Any], given: list[_Value]) -> list[Array]:
    size = next(value.array.shape[-1] for value in given if value.is_batched)
    outputs = _evaluate(jaxpr, [_Value(array, False) for array in captured] + given, size)
    return [_spread(value, _example_shape(value), size) for value in outputs]


def _evaluate(jaxpr: Jaxpr, inputs: list[_Value], size: int) -> list[_Value]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(var: Any) -> _Value:
        return _Value(var.val, False) if isinstance(var, Literal) else known[var]

    slices = {each.outvars[0]: each for each in jaxpr.eqns if _is_plain_slice(each)}
    sought = _sought(jaxpr)
    for equation in jaxpr.eqns:
        if (roll := _as_roll(equation, slices)) and (whole := read(roll[0])).is_batched:
            outputs = [_Value(take(jnp.asarray(whole.array), roll[1]), True)]
        else:
            is_sum = equation.primitive.name == "reduce_sum"
            may_fold = is_sum or sought.isdisjoint(equation.outvars)
            outputs = _apply(equation, [read(var) for var in equation.invars], size, may_fold)
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _sought(jaxpr: Jaxpr) -> set[Var]:
    """The values that are tested for equality, as a maximum is to find where its tangent goes.

    Written out, a maximum is computed again for that test, and may round so that nothing equals it.
    """
    sought: set[Var] = set()
    for equation in reversed(jaxpr.eqns):
        name = equation.primitive.name
        if name == "eq" or (name in _RESHAPING and equation.outvars[0] in sought):
            sought.update(var for var in equation.invars if isinstance(var, Var))
    return sought


def _is_plain_slice(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "slice" and set(equation.params["strides"] or ()) <= {1}


def _as_roll(equation: JaxprEqn, slices: dict[Any, JaxprEqn]) -> tuple[Any, tuple] | None:
    """An array and an index, if the equation joins slices of that array, as `jnp.roll` does.

    In a fused loop, a CPU takes rows by their numbers three times faster than it joins them.
    """
    if equation.primitive.name != "concatenate":
        return None
    cuts = [slices[var] for var in equation.invars if isinstance(var, Var) and var in slices]
    if len(cuts) < len(equation.invars) or len({id(cut.invars[0]) for cut in cuts}) > 1:
        return None
    whole: Any = cuts[0].invars[0]
    if not whole.aval.size or whole.aval.shape != getattr(equation.outvars[0].aval, "shape", None):
        return None
    axis = equation.params["dimension"]
    ends = [(cut.params["start_indices"][axis], cut.params["limit_indices"][axis]) for cut in cuts]
    rows = np.concatenate([np.arange(*pair, dtype=np.int32) for pair in ends])
    return whole, (*[slice(None)] * axis, rows)


def _apply(equation: JaxprEqn, inputs: list[_Value], size: int, may_fold: bool) -> list[_Value]:
    name, params = equation.primitive.name, equation.params
    arrays, flags = [value.array for value in inputs], [value.is_batched for value in inputs]
    bind = functools.partial(bind_equation, equation)
    if not any(flags):
        return [_Value(array, False) for array in bind(*arrays)]
    if name == "jit":
        return _call(params["jaxpr"], inputs, size)
    mapped = jax.vmap(bind, [-1 if flag else None for flag in flags], -1)
    shape = getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()
    if name in _BROADCASTING:
        outputs = bind(*(_spread(value, shape, size) for value in inputs))
    elif name == "custom_jvp_call" and not params["symbolic_zeros"]:
        outputs = _with_jvp_of(mapped, params["call_jaxpr"], flags)(*arrays)
    elif name == "broadcast_in_dim":
        kept = (*params["broadcast_dimensions"], len(shape))
        outputs = [lax.broadcast_in_dim(arrays[0], (*shape, size), kept)]
    elif name in ("gather", "scatter-add") and not flags[1]:
        outputs = [_by_whole_rows(equation, inputs, size)]
    elif name == "reshape" and params["dimensions"] is None:
        outputs = [arrays[0].reshape(*shape, size)]
    elif (
        may_fold
        and name in _FOLDS
        and 0 < arrays[0].size <= _LONGEST_FOLD * math.prod(shape) * size
    ):
        outputs = [_folded(_FOLDS[name], arrays[0], params["axes"])]
    else:
        outputs = mapped(*arrays)
    return [_Value(array, True) for array in outputs]


def _by_whole_rows(equation: JaxprEqn, inputs: list[_Value], size: int) -> Array:
    """`effect[group]` or its transpose, where all examples share the indices.

    Each index then moves one contiguous row of the batch.
    """
    operand, indices, *updates = inputs
    params, axes = dict(equation.params), equation.params["dimension_numbers"]
    if not updates:
        last = len(getattr(equation.outvars[0].aval, "shape", ()))
        params["dimension_numbers"] = axes._replace(offset_dims=(*axes.offset_dims, last))
        params["slice_sizes"] = (*params["slice_sizes"], size)
    else:
        window = (*axes.update_window_dims, len(_example_shape(updates[0])))
        params["dimension_numbers"] = axes._replace(update_window_dims=window)
    first, *rest = (_spread(value, _example_shape(value), size) for value in (operand, *updates))
    return equation.primitive.bind(first, indices.array, *rest, **params)


def _call(closed: ClosedJaxpr, inputs: list[_Value], size: int) -> list[_Value]:
    return _evaluate(closed.jaxpr, [_Value(const, False) for const in closed.consts] + inputs, size)


def _with_jvp_of(
    mapped: Callable[..., list[Array]], closed: ClosedJaxpr, flags: list[bool]
) -> Callable[..., list[Array]]:
    """The values of `closed`, with the batch kept last, and the derivative rule of `mapped`."""

    @jax.custom_jvp
    def call(*arrays: Any) -> list[Array]:
        return _outputs(closed.jaxpr, closed.consts, list(map(_Value, arrays, flags)))

    call.defjvp(lambda arrays, tangents: jax.jvp(mapped, arrays, tangents))
    return call


def _example_shape(value: _Value) -> tuple[int, ...]:
    return jnp.shape(value.array)[: -1 if value.is_batched else None]


def _spread(value: _Value, shape: tuple[int, ...], size: int) -> Array:
    array = value.array if value.is_batched else jnp.expand_dims(value.array, -1)
    return jnp.broadcast_to(array, (*shape, size))


def _folded(combine: Callable[[Array, Array], Array], array: Array, axes: Sequence[int]) -> Array:
    for axis in sorted(axes, reverse=True):
        parts = (lax.index_in_dim(array, i, axis, keepdims=False) for i in range(array.shape[axis]))
        array = functools.reduce(combine, parts)
    return array
