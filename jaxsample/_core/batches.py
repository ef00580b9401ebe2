"""How many draws to take through users' functions at a time."""

import math
from collections.abc import Iterator

from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxsample._core.functions import TracedFunction
from jaxsample._core.platform import noise_block_size

_FEWEST = 256
# A batch's widest array may be this many times the size of a block of noise.
_WIDEST = 16


def batch_size(*functions: TracedFunction) -> int:
    """A power of two, smaller for functions that make large arrays from one draw."""
    widest = widest_array(*functions)
    fitting = min(noise_block_size() // 2, _WIDEST * noise_block_size() // widest)
    return max(_FEWEST, 1 << max(fitting.bit_length() - 1, 0))


def widest_array(*functions: TracedFunction) -> int:
    """The size of the largest array that the functions take or make."""
    return max(size for f in functions for size in (*_argument_sizes(f), *_sizes(f.program.jaxpr)))


def _argument_sizes(function: TracedFunction) -> Iterator[int]:
    arguments = function.program.jaxpr.invars[len(function.captured) :]
    return (math.prod(getattr(var.aval, "shape", ())) for var in arguments)


def _sizes(jaxpr: Jaxpr) -> Iterator[int]:
    yield 1
    for equation in jaxpr.eqns:
        yield from (math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            yield from _sizes(inner)
