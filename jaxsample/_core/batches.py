"""How many draws to take through users' functions at a time."""

import math
import weakref
from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxsample._core.arguments import as_count
from jaxsample._core.platform import largest_intermediate, noise_block_size
from jaxsample._core.tracing.functions import TracedFunction

_FEWEST = 256
# A batch's widest array may be this many times the size of a block of noise.
_WIDEST = 16
_WIDEST_UNPARTED = 4
_WIDEST_BY_JAXPR: weakref.WeakKeyDictionary[Jaxpr, int] = weakref.WeakKeyDictionary()


def batch_size(*functions: TracedFunction, most: int | None = None) -> int:
    """A power of two, smaller for functions that make large arrays from one draw."""
    widest = widest_array(*functions)
    fitting = min(noise_block_size(), _WIDEST * noise_block_size() // widest)
    fitting = fitting if most is None else min(fitting, most)
    return max(_FEWEST, 1 << max(fitting.bit_length() - 1, 0))


def part_size(given: int | None, count: int, *functions: TracedFunction) -> int | None:
    """How many of `count` examples to evaluate at a time, unless it is `given`; None for all."""
    if given is not None:
        return size if (size := as_count("batch_size", given)) < count else None
    widest = max(map(widest_per_example, functions))
    argument = max(sum(_argument_sizes(function)) for function in functions)
    # Parts gain nothing where the examples themselves, which are all held, are about as large.
    if count * widest <= largest_intermediate() or widest <= _WIDEST_UNPARTED * argument:
        return None
    return 1 << max((largest_intermediate() // widest).bit_length() - 1, 0)


def widest_array(*functions: TracedFunction) -> int:
    """The size of the largest array that the functions take or make."""
    return max(size for f in functions for size in (*_argument_sizes(f), *_sizes(f.program.jaxpr)))


def widest_per_example(function: TracedFunction) -> int:
    """Of the arrays that it makes, without those that follow from its captured data alone."""
    jaxpr, widest = function.program.jaxpr, 1
    if jaxpr in _WIDEST_BY_JAXPR:
        return _WIDEST_BY_JAXPR[jaxpr]
    varying = set(jaxpr.invars[len(function.captured) :])
    for equation in jaxpr.eqns:
        if any(isinstance(var, Var) and var in varying for var in equation.invars):
            varying.update(equation.outvars)
            widest = max([widest, *_sizes_made_by(equation)])
    _WIDEST_BY_JAXPR[jaxpr] = widest
    return widest


def _argument_sizes(function: TracedFunction) -> Iterator[int]:
    arguments = function.program.jaxpr.invars[len(function.captured) :]
    return (math.prod(getattr(var.aval, "shape", ())) for var in arguments)


def _sizes(jaxpr: Jaxpr) -> Iterator[int]:
    yield 1
    for equation in jaxpr.eqns:
        yield from _sizes_made_by(equation)


def _sizes_made_by(equation: JaxprEqn) -> Iterator[int]:
    yield from (math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars)
    for inner in jaxprs_in_params(equation.params):
        yield from _sizes(inner)
