"""Calling a user's function of short vectors without building them.

Over a batch, a stack that is sliced again leaves axes of length one, across which a GPU does not
fuse. A step of motion then takes four passes over the particles in place of one.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array, PyTree

from jaxsample._core.tracing.fingerprint import bind_equation
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.xla.switch import MAY_REWRITE


def call_on_parts(function: TracedFunction, *vectors: Array | tuple[Array, ...]) -> PyTree:
    """`function(*vectors)`, where a tuple of scalars stands for their stack."""
    if not MAY_REWRITE:
        return function(*map(jnp.asarray, vectors))
    jaxpr = function.program.jaxpr
    given = dict(zip(jaxpr.invars, (*function.captured, *vectors), strict=True))
    parts: dict[Any, Any] = {var: x for var, x in given.items() if isinstance(x, tuple)}
    known = given | {var: jnp.stack(scalars) for var, scalars in parts.items()}

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        outputs = bind_equation(equation, *map(read, equation.invars))
        source = next((var for var in equation.invars if not isinstance(var, Literal)), None)
        if (scalars := parts.get(source)) and name == "slice":
            limits = *params["start_indices"], *params["limit_indices"], *(params["strides"] or ())
            parts[equation.outvars[0]] = scalars[slice(*limits)]
        elif scalars and name in ("squeeze", "unstack") and not jnp.shape(outputs[0]):
            outputs = list(scalars)
        known.update(zip(equation.outvars, outputs, strict=True))
    outputs = [jnp.asarray(read(var)) for var in jaxpr.outvars]
    return jax.tree.unflatten(function.program.output_structure, outputs)
