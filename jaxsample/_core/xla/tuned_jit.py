"""`jax.jit` with the compiler options that suit the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsample._core.numerics.namespace import is_on_host, on_host
from jaxsample._core.platform import is_eager, on_cpu
from jaxsample._core.xla.jitted import Jitted, Places, places_of
from jaxsample._core.xla.program_cache import ProgramCache

# XLA stops at 256-bit vectors unless asked; where the processor has 512, noise is 1.4x faster.
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# YNNPACK wins on matrix products, but XLA's own loops are faster at sums over rows.
_PLAIN_CPU_OPTIONS = _CPU_OPTIONS | {"xla_cpu_experimental_ynn_fusion_type": ""}

# A run of chains takes about ten programs, and new data of another length four more.
_COMPILED: ProgramCache[Jitted] = ProgramCache(64)
# Apart, so that the many small functions inside one program do not evict whole programs.
_TRACED: ProgramCache[Jitted] = ProgramCache(128)


def tuned_jit[**P, R](
    *,
    plain_loops: Callable[..., bool] | None = None,
    static_argnums: Places = (),
    static_argnames: Places = (),
    donate_argnums: Places = (),
    donate_argnames: Places = (),
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jax.jit` with this platform's compiler options, which only an outermost call may set.

    It keeps a bounded number of programs, and traces with NumPy's broadcasting.

    Args:
        plain_loops: from the arguments, whether a CPU does better without its matrix library.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        static = places_of(function, static_argnums, static_argnames)
        donated = places_of(function, donate_argnums, donate_argnames)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            fixed = {place: given.pop(place) for place in static if place in given}
            leaves, structure = jax.tree_util.tree_flatten(list(given.values()))
            shapes = [getattr(leaf, "shape", ()) for leaf in leaves]
            types = map(type, fixed.values())
            signature = (structure, function, *given, *fixed.items(), *types, *shapes)
            cache = _COMPILED if (is_outermost := is_eager()) else _TRACED
            program = cache.find(signature) or cache.add(
                signature, lambda: Jitted(function, structure, list(given), fixed, donated)
            )
            if not is_outermost:
                return program.transformed(*leaves)
            if not on_cpu():
                return program.run({}, leaves)
            is_looped = plain_loops is not None and plain_loops(*args, **kwargs)
            return program.run(_PLAIN_CPU_OPTIONS if is_looped else _CPU_OPTIONS, leaves)

        return call

    return decorate


def numpy_or_jit[**P, R](**options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`tuned_jit` for a body that runs on NumPy too, as it does if its first argument is there.

    The other arguments then follow it to the host.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled: Callable[P, R] = tuned_jit(**options)(function)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if not is_on_host(args[0]):
                return compiled(*args, **kwargs)
            # As in JAX, an overflow or a NaN is a value like any other.
            with np.errstate(all="ignore"):
                return function(*on_host(args), **kwargs)

        return call

    return decorate
