"""Taking rows through a function in batches, and how large those are."""

import math
import weakref
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_count
from jaxsample._core.platform import largest_intermediate, noise_block_size
from jaxsample._core.tracing.dependence import reached_from
from jaxsample._core.tracing.fingerprint import MATRIX_WORK, equations_of
from jaxsample._core.tracing.functions import TracedFunction

_FEWEST = 256
# A batch's widest array may be this many times the size of a block of noise.
_WIDEST = 16
_WIDEST_UNBATCHED = 4
_MOST_LIGHT_EQUATIONS, _CONTROL_FLOW = 256, {"cond", "scan", "while"}
# A matrix product makes this many multiplications in the time that one other number takes.
_PRODUCTS_PER_NUMBER = 2
_MEASURED: weakref.WeakKeyDictionary[Jaxpr, tuple[int, float]] = weakref.WeakKeyDictionary()


def even_batches(count: int, most: int) -> tuple[int, int]:
    """The number and size of the fewest equal batches, of at most `most`, that cover `count`."""
    num_batches = -(-count // most)
    return num_batches, -(-count // num_batches)


def map_batches(
    function: Callable[..., PyTree], arguments: tuple[PyTree, ...], most: int, axis: int = 0
) -> PyTree:
    """`function(*arguments)`, on at most `most` rows at a time.

    The rows lie along `axis` of the arguments, and along the first axis of the outputs.
    """
    count = jax.tree.leaves(arguments)[0].shape[axis]
    if count <= most:
        return function(*arguments)
    num_batches, size = even_batches(count, most)
    # The last batch overlaps the one before, so that one compiled body serves them all.
    last_start = count - size

    def run_batch(index: Array) -> PyTree:
        def read(rows: Array) -> Array:
            start = jnp.minimum(index * size, last_start)
            return lax.dynamic_slice_in_dim(rows, start, size, axis, allow_negative_indices=False)

        return function(*jax.tree.map(read, arguments))

    def join(batches: Array) -> Array:
        rows = batches.reshape(num_batches * size, *batches.shape[2:])
        return rows if len(rows) == count else jnp.concatenate([rows[:last_start], batches[-1]])

    return jax.tree.map(join, lax.map(run_batch, jnp.arange(num_batches)))


def batch_size(*functions: TracedFunction, most: int | None = None) -> int:
    """A power of two, smaller for functions that make large arrays from one draw."""
    widest = widest_array(*functions)
    fitting = min(noise_block_size(), _WIDEST * noise_block_size() // widest)
    fitting = fitting if most is None else min(fitting, most)
    return max(_FEWEST, 1 << max(fitting.bit_length() - 1, 0))


def memory_batch_size(given: int | None, count: int, *functions: TracedFunction) -> int | None:
    """How many of `count` examples to evaluate at a time, unless it is `given`; None for all."""
    if given is not None:
        return size if (size := as_count("batch_size", given)) < count else None
    widest = max(map(widest_per_example, functions))
    argument = max(sum(_argument_sizes(function)) for function in functions)
    # Batches gain nothing where the examples themselves, which are all held, are about as large.
    if count * widest <= largest_intermediate() or widest <= _WIDEST_UNBATCHED * argument:
        return None
    return 1 << max((largest_intermediate() // widest).bit_length() - 1, 0)


def widest_array(*functions: TracedFunction) -> int:
    """The size of the largest array that the functions take or make."""
    return max(size for f in functions for size in (*_argument_sizes(f), *_sizes(f.program.jaxpr)))


def widest_per_example(function: TracedFunction) -> int:
    """Of the arrays that it makes, without those that follow from its captured data alone."""
    return _measured(function)[0]


def work_per_example(function: TracedFunction) -> float:
    """About how many numbers it computes. A CPU's gradient takes a microsecond for 10,000."""
    return _measured(function)[1]


def _measured(function: TracedFunction) -> tuple[int, float]:
    if (jaxpr := function.program.jaxpr) not in _MEASURED:
        varying = reached_from(jaxpr, jaxpr.invars[len(function.captured) :])
        equations = [each for each in jaxpr.eqns if not varying.isdisjoint(each.outvars)]
        sizes = (size for each in equations for size in _sizes_made_by(each))
        _MEASURED[jaxpr] = max([1, *sizes]), sum(map(_work_of, equations))
    return _MEASURED[jaxpr]


def _work_of(equation: JaxprEqn) -> float:
    """A loop of unknown length counts as one turn."""
    name, params = equation.primitive.name, equation.params
    inputs, outputs = (
        [math.prod(getattr(var.aval, "shape", ())) for var in variables]
        for variables in (equation.invars, equation.outvars)
    )
    if name.startswith(("scatter", "dynamic_update")):
        return max(inputs[1:])
    if inner := [each for jaxpr in jaxprs_in_params(params) for each in jaxpr.eqns]:
        return sum(map(_work_of, inner)) * params.get("length", 1)
    if name == "dot_general":
        # The root of the three sizes' product is the number of multiplications.
        return math.sqrt(math.prod(inputs + outputs)) / _PRODUCTS_PER_NUMBER
    if name in MATRIX_WORK:
        return max(inputs) ** 1.5
    return max(inputs if name.startswith(("reduce", "arg")) else outputs, default=0)


def is_light(jaxpr: Jaxpr) -> bool:
    """Whether an accelerator would spend longer launching this than running it."""
    names = [equation.primitive.name for equation in equations_of(jaxpr)]
    is_short = len(names) <= _MOST_LIGHT_EQUATIONS and _CONTROL_FLOW.isdisjoint(names)
    return is_short and max(_sizes(jaxpr)) <= noise_block_size()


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
