"""Turning a user's function into a jaxpr, and saying why where that cannot be done."""

import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.narrowing import NeedsFloat64, has_wrapped, is_stale_copy, require_fit
from jaxsample._core.tracing.fingerprint import equations_of, literals_in
from jaxsample._core.trees import shapes_of
from jaxsample._core.xla.jitted import broadcasting

# What JAX raises when a function needs the value of its argument, as NumPy and `if` do.
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
# NumPyro keeps one stack of handlers for all threads, and any function may run a model.
TRACING = threading.RLock()
_LIBRARIES = ("distrax", "funsor", "jaxsample", "numpyro")


class UntraceableError(TypeError):
    """A function needs the values of its arguments."""


def trace_to_jaxpr(
    name: str, function: Callable[..., Any], examples: PyTree
) -> tuple[ClosedJaxpr, PyTree]:

    def trace() -> tuple[ClosedJaxpr, PyTree]:
        # The new lambda defeats JAX's own cache, which goes by identity.
        make = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)
        with TRACING:
            try:
                return make(*shapes_of(examples))
            except ValueError as error:
                # The user's ban on rank promotion is for their own code. NumPyro's breaks it.
                is_rank = "jax_numpy_rank_promotion" in str(error)
                if not is_rank or _culprit(error) not in _LIBRARIES:
                    raise
            return broadcasting(make)(*shapes_of(examples))

    try:
        traced = trace()
        if not (jax.enable_x64.value and any(map(is_stale_copy, traced[0].consts))):
            return traced
        del traced
        jax.clear_caches()
        return trace()
    except _NEEDS_VALUES as error:
        raise UntraceableError(f"JAX cannot trace {name}. {_advice(error)}") from error
    except OverflowError as error:
        if jax.enable_x64.value:
            raise
        raise NeedsFloat64(f"{_data_of(name)} holds an integer too large for int32.") from error


def _data_of(name: str) -> str:
    return f"The input of {name}"


def require_whole_data(
    name: str, function: Callable[..., Any], examples: PyTree, narrowed: list[float]
) -> None:
    """Trace it in float64, to see its data before JAX narrows them.

    `narrowed` are the numbers that are written into its program in float32.
    """
    try:
        with jax.enable_x64():
            closed = trace_to_jaxpr(name, function, examples)[0]
    except (TypeError, ValueError):
        # It works in float32 alone.
        return
    plain = literals_in(_without_bit_tricks(closed.jaxpr))
    scalars = [np.array(int(x)) for x in plain if has_wrapped(x, narrowed)]
    require_fit(_data_of(name), [*closed.consts, *scalars])


def _without_bit_tricks(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """JAX's special functions take a float64 apart with 64-bit masks, which are not data."""
    bits: set[Var] = set()
    for equation in equations_of(jaxpr):
        variables = (var for var in equation.invars if isinstance(var, Var))
        if equation.primitive.name == "bitcast_convert_type" or not bits.isdisjoint(variables):
            bits.update(
                var for var in equation.outvars if getattr(var.aval, "dtype", 0) == np.int64
            )
        else:
            yield equation


def _culprit(error: Exception) -> str:
    """The package whose call of JAX or NumPy failed, which need not be the user's."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    return [package for package in packages if package not in ("jax", "numpy")][-1]


def _advice(error: Exception) -> str:
    if (asking := _culprit(error)) in ("distrax", "numpyro", "pandas"):
        return (
            f"Inside {asking}, NumPy or pandas data met a traced value. Wrap those data in "
            "jnp.asarray, and keep sizes as Python numbers."
        )
    return (
        "Write it with jax.numpy, using jnp.where in place of `if` and jnp.asarray on NumPy arrays "
        "that it indexes, or wrap code that is not JAX in jax.pure_callback."
    )


def with_own_refs(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The program reads copies of the references that it captured, as they are now."""
    are_refs = [isinstance(const, jax.Ref) for const in closed.consts]
    values = [c[...] if is_ref else c for c, is_ref in zip(closed.consts, are_refs, strict=True)]

    def run(*args: Array) -> list[Array]:
        pairs = zip(values, are_refs, strict=True)
        consts = [jax.new_ref(value) if is_ref else value for value, is_ref in pairs]
        return jax.core.eval_jaxpr(closed.jaxpr, consts, *args)

    return jax.make_jaxpr(run)(*closed.in_avals)
