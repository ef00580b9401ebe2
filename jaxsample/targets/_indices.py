"""Indices in a model's data that lie outside their array. JAX clamps or drops them silently."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Array, Int, PyTree

from jaxsample._core.arguments import is_key
from jaxsample._core.report.problems import Problem, invalid
from jaxsample._core.tracing.dependence import reached_from
from jaxsample._core.tracing.fingerprint import bind_equation, operations_of
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import any_of

# An index and the length of its axis, which is 0 if none is out of range.
Stray = Int[Array, "2"]

_INDEXING = frozenset({"gather", "dynamic_slice", "scatter", "scatter-add"})
_CALLS = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_NONE = np.zeros(2, np.int32)


def stray_indices(function: TracedFunction, position: PyTree) -> tuple[Problem, ...]:
    """Of those that do not depend on the position, and on whose values its outputs depend."""
    jaxpr = function.program.jaxpr
    if not _has_indexing(jaxpr):
        return ()
    inputs = [*function.captured, *jax.tree.leaves(position)]
    moves = [index >= len(function.captured) for index in range(len(inputs))]
    # In a loop, so that both turns round alike.
    outputs, strays = lax.map(lambda spoils: _run(jaxpr, inputs, moves, spoils), jnp.arange(2) > 0)
    is_felt = any_of([(x[0] != x[1]) | ~jnp.isfinite(x[0]) for x in outputs])
    index, length = strays[0]
    problem = invalid(
        (length > 0) & is_felt,
        "Index {index} is out of range for an axis of length {length}. Indices count from 0, so "
        "subtract 1 from labels that begin at 1. Hide padding with jnp.where or a mask.",
        index=index,
        length=length,
    )
    return (problem,)


def _has_indexing(jaxpr: Jaxpr) -> bool:
    return not _INDEXING.isdisjoint(operations_of(jaxpr))


def _run(
    jaxpr: Jaxpr, inputs: Sequence[Any], moves: Sequence[bool], spoils: Array
) -> tuple[list[Array], Stray]:
    """The outputs, and the first stray index. If it `spoils`, what strays read is changed."""
    known, moving = dict(zip(_inputs_of(jaxpr), inputs, strict=True)), _moving(jaxpr, moves)
    stray = jnp.asarray(_NONE)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        flags = [isinstance(atom, Var) and atom in moving for atom in equation.invars]
        outputs, found = _apply(equation, list(map(read, equation.invars)), flags, spoils)
        known.update(zip(equation.outvars, outputs, strict=True))
        stray = stray if found is None else _first(stray, found)
    return list(map(read, jaxpr.outvars)), stray


def _apply(
    equation: JaxprEqn, inputs: list[Any], moves: list[bool], spoils: Array
) -> tuple[list[Array], Stray | None]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "scan" and _has_indexing(params["jaxpr"].jaxpr):
        return _run_scan(equation, inputs, moves, spoils)
    if primitive.name in _CALLS:
        inner = params[_CALLS[primitive.name]]
        jaxpr, consts = getattr(inner, "jaxpr", inner), getattr(inner, "consts", ())
        if _has_indexing(jaxpr):
            return _run(jaxpr, [*consts, *inputs], [False] * len(consts) + moves, spoils)
    outputs = bind_equation(equation, *inputs)
    is_clipped = params.get("mode") == lax.GatherScatterMode.CLIP
    if primitive.name == "gather":
        # Under `vmap`, x[i] becomes a gather that clips too, but keeps the axis.
        is_clipped &= bool(params["dimension_numbers"].collapsed_slice_dims)
    if primitive.name not in _INDEXING or is_clipped or not outputs[0].size or is_key(outputs[0]):
        return outputs, None
    (output,) = outputs
    if primitive.name == "dynamic_slice":
        is_out, stray = _slice_strays(output, inputs, moves)
    elif moves[1]:
        return outputs, None
    elif primitive.name == "gather":
        is_out, stray = _gather_strays(inputs, params)
    else:
        is_out, stray = _scatter_strays(inputs, moves, params)
    return [jnp.where(is_out & spoils, _changed(output), output)], stray


def _slice_strays(output: Array, inputs: list[Any], moves: list[bool]) -> tuple[Array, Stray]:
    operand, *starts = inputs
    axes = zip(starts, operand.shape, output.shape, moves[1:], strict=True)
    strays = [_stray(jnp.asarray(start), *sizes)[1] for start, *sizes, moving in axes if not moving]
    stray = functools.reduce(_first, strays, jnp.asarray(_NONE))
    return stray[1] > 0, stray


def _gather_strays(inputs: list[Any], params: dict[str, Any]) -> tuple[Array, Stray]:
    (operand, indices), numbers = inputs, params["dimension_numbers"]
    is_out, stray = jnp.zeros(indices.shape[:-1], bool), jnp.asarray(_NONE)
    for i, axis in enumerate(numbers.start_index_map):
        mask, found = _stray(indices[..., i], operand.shape[axis], params["slice_sizes"][axis])
        is_out, stray = is_out | mask, _first(stray, found)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        # Its filler is NaN, which shows by itself, unless the user chose another.
        return jnp.array(False), stray
    return jnp.expand_dims(is_out, numbers.offset_dims), stray


def _scatter_strays(
    inputs: list[Any], moves: list[bool], params: dict[str, Any]
) -> tuple[Array, Stray]:
    """Dropping is what padding is for, so only labels that run from 1 to the length count."""
    axes = params["dimension_numbers"].scatter_dims_to_operand_dims
    if not moves[2] or len(axes) != 1 or inputs[1].size < 2:
        return jnp.array(False), jnp.asarray(_NONE)
    indices, length = inputs[1], inputs[0].shape[axes[0]]
    is_shifted = (indices.min() == 1) & (indices.max() == length)
    return is_shifted, jnp.where(is_shifted, np.full(2, length, np.int32), _NONE)


def _stray(indices: Array, length: int, size: int) -> tuple[Array, Stray]:
    """Which slices of `size` leave the axis, and the first. JAX has added `length` to negatives."""
    indices = indices.astype(np.int32)
    is_out = (indices < 0) | (indices > length - size)
    index = indices.ravel()[is_out.argmax()]
    index = jnp.where(index < 0, index - length, index + size - 1)
    return is_out, jnp.where(is_out.any(), jnp.stack([index, np.int32(length)]), _NONE)


def _changed(values: Array) -> Array:
    """By little, and not to NaN, so that a weight of zero still hides them."""
    if jnp.issubdtype(values.dtype, jnp.floating):
        return jnp.where(values == 0, 0.5, 0.5 * values)
    return (
        values ^ jnp.ones_like(values)
        if jnp.isdtype(values.dtype, ("integral", "bool"))
        else values
    )


def _first(stray: Stray, later: Stray) -> Stray:
    return jnp.where(stray[1] > 0, stray, later)


def _run_scan(
    equation: JaxprEqn, inputs: list[Any], moves: list[bool], spoils: Array
) -> tuple[list[Array], Stray]:
    body: Any = equation.params["jaxpr"]
    # What is carried has the shape of one step's, where what is stacked has an axis more.
    num_carried = sum(
        len(getattr(outer.aval, "shape", ())) == inner.ndim
        for outer, inner in zip(equation.outvars, body.out_avals, strict=True)
    )
    num_whole = sum(
        jnp.ndim(x) == inner.ndim for x, inner in zip(inputs, body.in_avals, strict=True)
    )
    carried = slice(num_whole - num_carried, num_whole)
    fixed, moves = [False] * len(body.consts), list(moves)
    for _ in range(num_carried):
        moving = _moving(body.jaxpr, fixed + moves)
        ends = (isinstance(var, Var) and var in moving for var in body.jaxpr.outvars)
        moves[carried] = [a or b for a, b in zip(moves[carried], ends, strict=False)]

    def step(carry: tuple[list[Array], Stray], rows: list[Array]) -> tuple[Any, list[Array]]:
        arguments = [*body.consts, *inputs[: carried.start], *carry[0], *rows]
        outputs, stray = _run(body.jaxpr, arguments, fixed + moves, spoils)
        return (outputs[:num_carried], _first(carry[1], stray)), outputs[num_carried:]

    (last, stray), stacked = lax.scan(
        step,
        (inputs[carried], jnp.asarray(_NONE)),
        inputs[num_whole:],
        equation.params["length"],
        equation.params["reverse"],
    )
    return [*last, *stacked], stray


def _moving(jaxpr: Jaxpr, moves: Sequence[bool]) -> set[Var]:
    """The variables that depend on the position."""
    return reached_from(jaxpr, itertools.compress(_inputs_of(jaxpr), moves))


def _inputs_of(jaxpr: Jaxpr) -> list[Var]:
    return [*jaxpr.constvars, *jaxpr.invars]
