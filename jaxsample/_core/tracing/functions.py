"""Users' functions, turned into values that can be passed through `jit`.

As a static argument, a function keeps the old value of a global that has changed, and each new
lambda compiles again. So a function is traced afresh on every call: the arrays that it captured
become arguments, and compiled code is reused whenever the traced program is the same.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.narrowing import (
    may_be_wrapped,
    may_have_lost_digits,
)
from jaxsample._core.ordered import map_in_order
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.fingerprint import (
    fingerprint,
    has_custom_derivatives,
    has_custom_vjp_closure,
    has_matrix_work,
    literals_of,
)
from jaxsample._core.tracing.jaxprs import require_whole_data, trace_to_jaxpr, with_own_refs
from jaxsample._core.xla.tuned_jit import tuned_jit

# What JAX raises for operations that have no reverse-mode derivative.
NOT_DIFFERENTIABLE = (ValueError, TypeError, NotImplementedError)


class Program:
    """A traced program without its data, equal to any other that computes the same."""

    def __init__(self, jaxpr: Jaxpr, signature: PyTreeDef, output: PyTree) -> None:
        self.jaxpr = jaxpr
        self.output = output
        self.output_structure = jax.tree.structure(output)
        has_rules = has_custom_derivatives(jaxpr)
        derivative = _derivative_fingerprint(jaxpr, signature.num_leaves) if has_rules else None
        self._identity = (signature, self.output_structure, fingerprint(jaxpr), derivative)
        self._hash = hash(self._identity)

    @functools.cached_property
    def has_matrix_work(self) -> bool:
        return has_matrix_work(self.jaxpr)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._identity == other._identity)


class TracedFunction(Struct):
    """A function as a pytree: the arrays that it captured, and a program that takes them."""

    captured: list[Array]
    program: Program = static()

    @property
    def output(self) -> PyTree:
        """The shapes and dtypes that it returns."""
        return self.program.output

    def with_first(self, first: PyTree) -> "TracedFunction":
        """With its first argument captured."""
        return self.replace(captured=[*self.captured, *jax.tree.leaves(first)])

    def with_other_first(self, first: PyTree) -> "TracedFunction":
        """After `with_first`, with other values for that argument. It compiles nothing anew."""
        kept = len(self.captured) - len(jax.tree.leaves(first))
        return self.replace(captured=self.captured[:kept]).with_first(first)

    def __call__(self, *args: PyTree) -> Any:
        outputs = jax.core.eval_jaxpr(
            self.program.jaxpr, [], *self.captured, *jax.tree.leaves(args)
        )
        return jax.tree.unflatten(self.program.output_structure, map(jnp.asarray, outputs))


def trace_function(
    name: str, function: Callable[..., Any], *examples: PyTree, is_network: bool = False
) -> TracedFunction:
    """Trace `function` for arguments shaped like `examples`; `name` is for error messages.

    Accelerators round the factors of matrix products to about three digits unless asked not to.
    That suits only a network, so all else gets full precision, if the user has chosen none.
    """
    if isinstance(function, TracedFunction):
        return function
    if not callable(function):
        raise TypeError(f"{name} must be a function; got {type(function).__name__}.")
    function = map_in_order(_as_data, _unjitted(function))
    is_chosen = is_network or jax.default_matmul_precision.value is not None
    with contextlib.nullcontext() if is_chosen else jax.default_matmul_precision("highest"):
        traced, is_suspect = _as_value(*trace_to_jaxpr(name, function, examples), examples)
    if is_suspect and not jax.enable_x64.value:
        require_whole_data(name, function, examples, literals_of(traced.program.jaxpr))
    return traced


def _as_value(closed: ClosedJaxpr, output: PyTree, examples: PyTree) -> tuple[TracedFunction, bool]:
    """The function, and whether its data may have lost digits."""
    # NumPy's scalars are written into the program.
    atoms = (atom for equation in closed.jaxpr.eqns for atom in equation.invars)
    scalars = (atom.val for atom in atoms if isinstance(atom, Literal))
    is_suspect = any(map(may_have_lost_digits, closed.consts)) or any(map(may_be_wrapped, scalars))
    if any(isinstance(const, jax.Ref) for const in closed.consts):
        closed = with_own_refs(closed)
    jaxpr = closed.jaxpr
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    # NumPy arrays are copied, as their owner may change them in place. For each new shape,
    # `jnp.asarray` would leave a compiled program in JAX's cache.
    captured = [
        c if isinstance(c, jax.Array) else jax.device_put(np.array(c)) for c in closed.consts
    ]
    program = Program(jaxpr, jax.tree.structure(examples), output)
    return TracedFunction(captured, program), is_suspect


def as_pytree_function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a plain function, so that an algorithm that holds it can be an argument of `jit`."""
    if not callable(function):
        raise TypeError(f"{name} must be a function; got {type(function).__name__}.")
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(function))
    return jax.tree_util.Partial(_unjitted(function)) if is_leaf else function


def traced_functions(tree: PyTree) -> list[TracedFunction]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, TracedFunction))
    return [node for node in nodes if isinstance(node, TracedFunction)]


def require_scalar(name: str, function: TracedFunction) -> None:
    """Refuse a log density that does not return one real number."""
    output = function.output
    if not isinstance(output, jax.ShapeDtypeStruct):
        raise TypeError(f"{name} must return one scalar; it returned {type(output).__name__}.")
    if output.shape:
        raise ValueError(
            f"{name} must return a scalar for one position, but returned shape {output.shape}. "
            "Add up its terms with jnp.sum; the library does the batching."
        )
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"{name} must return a real floating-point number; got {output.dtype}.")


def require_like(name: str, output: PyTree, what: str, example: PyTree) -> None:
    """Refuse a function whose output cannot take the place of `example`."""
    if _describe(output) != _describe(example):
        hint = " Real numbers must start as floats." * ("integer" in str(_describe(example)))
        raise ValueError(
            f"{name} must return a {what} like the one it is given, {_describe(example)}; "
            f"it returned {_describe(output)}.{hint}"
        )


def _describe(tree: PyTree) -> PyTree:
    def kind(leaf: Array) -> str:
        return "real" if jnp.issubdtype(leaf.dtype, jnp.floating) else "integer"

    return jax.tree.map(lambda leaf: f"{kind(leaf)}{list(leaf.shape)}", tree)


def _unjitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """The user's own jit would answer from its cache, with the globals of its first call."""
    if inspect.ismethod(function):
        return types.MethodType(_unjitted(function.__func__), function.__self__)
    is_jitted = isinstance(function, jax.stages.Wrapped)
    return getattr(function, "__wrapped__", function) if is_jitted else function


def _as_data(leaf: Any) -> Any:
    """A float in a pytree callable is data: as an array, a new value compiles nothing."""
    is_number = isinstance(leaf, np.ndarray) and not leaf.ndim and leaf.dtype.kind == "f"
    return jax.device_put(leaf) if is_number or isinstance(leaf, float | np.floating) else leaf


def _derivative_fingerprint(jaxpr: Jaxpr, num_arguments: int) -> Hashable:
    """Custom derivative rules may capture values too; tracing the gradient exposes them."""

    def total(*args: Array) -> Array:
        outputs = jax.core.eval_jaxpr(jaxpr, [], *args)
        return sum((jnp.sum(out) for out in outputs if is_real(out)), jnp.zeros(()))

    def is_real(value: Any) -> bool:
        return jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)

    inputs: list[Any] = [var.aval for var in jaxpr.invars]
    inputs = [jax.ShapeDtypeStruct(v.shape, v.dtype, weak_type=v.weak_type) for v in inputs]
    # JAX refuses a derivative with respect to data that a `custom_vjp` function closes over.
    first = len(inputs) - num_arguments if has_custom_vjp_closure(jaxpr) else 0
    real = tuple(index for index in range(first, len(inputs)) if is_real(inputs[index]))
    try:
        return fingerprint(jax.make_jaxpr(jax.grad(total, real))(*inputs))
    except NOT_DIFFERENTIABLE:
        return None


@tuned_jit()
def evaluate(function: Callable[[PyTree], PyTree], argument: PyTree) -> PyTree:
    """Run a traced function as one program; eagerly, each operation would compile on its own."""
    return function(argument)
