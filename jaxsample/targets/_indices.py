"""Indices in a model's data that lie outside their array. JAX clamps or drops them silently."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Array, Int, PyTree

from jaxsample._core.fingerprint import bind_equation, operations_of
from jaxsample._core.functions import TracedFunction
from jaxsample._core.problems import Problem, invalid

# An index and the length of its axis, which is 0 if none is out of range.
Stray = Int[Array, "2"]

_INDEXING = frozenset({"gather", "dynamic_slice", "scatter", "scatter-add"})
_NONE = np.zeros(2, np.int32)


def stray_indices(function: TracedFunction, position: PyTree, value: Array) -> tuple[Problem, ...]:
    """Of those that do not depend on the position, and that a `where` or a mask does not hide.

    `value` is that of the scalar `function` at `position`.
    """
    jaxpr = function.program.jaxpr
    if not _has_indexing(jaxpr):
        return ()
    leaves = jax.tree.leaves(position)
    moves = [False] * len(function.captured) + [True] * len(leaves)
    (spoiled,), (index, length) = _run(jaxpr, [*function.captured, *leaves], moves)
    is_felt = ~(abs(spoiled - value) < 1e-3 * (1 + abs(value)))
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


def _run(jaxpr: Jaxpr, inputs: Sequence[Any], moves: Sequence[bool]) -> tuple[list[Array], Stray]:
    """The outputs, with NaN in place of all that is read out of range, and the first such index."""
    known, moving = dict(zip(_inputs_of(jaxpr), inputs, strict=True)), _moving(jaxpr, moves)
    stray = jnp.asarray(_NONE)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        flags = [isinstance(atom, Var) and atom in moving for atom in equation.invars]
        outputs, found = _apply(equation, list(map(read, equation.invars)), flags)
        known.update(zip(equation.outvars, outputs, strict=True))
        stray = stray if found is None else _first(stray, found)
    return list(map(read, jaxpr.outvars)), stray


def _apply(
    equation: JaxprEqn, inputs: list[Any], moves: list[bool]
) -> tuple[list[Array], Stray | None]:
    primitive, params = equation.primitive, equation.params
    inner: Any = params.get("jaxpr")
    if primitive.name == "scan" and _has_indexing(inner.jaxpr):
        return _run_scan(equation, inputs, moves)
    if primitive.name == "jit" and _has_indexing(inner.jaxpr):
        return _run(inner.jaxpr, [*inner.consts, *inputs], [False] * len(inner.consts) + moves)
    outputs = bind_equation(equation, *inputs)
    is_clipped = params.get("mode") == lax.GatherScatterMode.CLIP
    if primitive.name not in _INDEXING or is_clipped or not outputs[0].size:
        return outputs, None
    if primitive.name == "dynamic_slice":
        return _checked_slice(outputs[0], inputs, moves)
    if moves[1]:
        return outputs, None
    check = _checked_gather if primitive.name == "gather" else _checked_scatter
    return check(outputs[0], inputs, moves, params)


def _checked_slice(
    output: Array, inputs: list[Any], moves: list[bool]
) -> tuple[list[Array], Stray]:
    operand, *starts = inputs
    strays = [
        _stray(jnp.asarray(start), length, size)[1]
        for start, length, size, is_moving in zip(
            starts, operand.shape, output.shape, moves[1:], strict=True
        )
        if not is_moving
    ]
    stray = functools.reduce(_first, strays, jnp.asarray(_NONE))
    return [_spoiled(output, stray[1] > 0)], stray


def _checked_gather(
    output: Array, inputs: list[Any], moves: list[bool], params: dict[str, Any]
) -> tuple[list[Array], Stray]:
    (operand, indices), numbers = inputs, params["dimension_numbers"]
    is_out, stray = jnp.zeros(indices.shape[:-1], bool), jnp.asarray(_NONE)
    for i, axis in enumerate(numbers.start_index_map):
        mask, found = _stray(indices[..., i], operand.shape[axis], params["slice_sizes"][axis])
        is_out, stray = is_out | mask, _first(stray, found)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        # Its filler is NaN, unless the user chose another.
        return [output], stray
    return [_spoiled(output, jnp.expand_dims(is_out, numbers.offset_dims))], stray


def _checked_scatter(
    output: Array, inputs: list[Any], moves: list[bool], params: dict[str, Any]
) -> tuple[list[Array], Stray | None]:
    """Dropping is what padding is for, so only labels that run from 1 to the length count."""
    axes = params["dimension_numbers"].scatter_dims_to_operand_dims
    if not moves[2] or len(axes) != 1 or inputs[1].size < 2:
        return [output], None
    indices, length = inputs[1], output.shape[axes[0]]
    is_shifted = (indices.min() == 1) & (indices.max() == length)
    return [_spoiled(output, is_shifted)], jnp.where(
        is_shifted, np.full(2, length, np.int32), _NONE
    )


def _stray(indices: Array, length: int, size: int) -> tuple[Array, Stray]:
    """Which slices of `size` leave the axis, and the first. JAX has added `length` to negatives."""
    indices = indices.astype(np.int32)
    is_out = (indices < 0) | (indices > length - size)
    index = indices.ravel()[is_out.argmax()]
    index = jnp.where(index < 0, index - length, index + size - 1)
    return is_out, jnp.where(is_out.any(), jnp.stack([index, np.int32(length)]), _NONE)


def _spoiled(values: Array, where: Array) -> Array:
    """An integer cannot be NaN, so it becomes an index that is out of range in its turn."""
    if jnp.issubdtype(values.dtype, jnp.floating):
        return jnp.where(where, jnp.nan, values)
    if jnp.issubdtype(values.dtype, jnp.signedinteger):
        return jnp.where(where, np.iinfo(values.dtype).max, values)
    return values


def _first(stray: Stray, later: Stray) -> Stray:
    return jnp.where(stray[1] > 0, stray, later)


def _run_scan(
    equation: JaxprEqn, inputs: list[Any], moves: list[bool]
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
        outputs, stray = _run(body.jaxpr, arguments, fixed + moves)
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
    moving = {var for var, flag in zip(_inputs_of(jaxpr), moves, strict=True) if flag}
    for equation in jaxpr.eqns:
        if any(isinstance(atom, Var) and atom in moving for atom in equation.invars):
            moving.update(equation.outvars)
    return moving


def _inputs_of(jaxpr: Jaxpr) -> list[Var]:
    return [*jaxpr.constvars, *jaxpr.invars]
