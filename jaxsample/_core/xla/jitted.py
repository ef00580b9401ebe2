"""A function jitted for one structure and shape of its arguments."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxsample._core.xla.precompile import run_or_precompile

# An argument's position, or its keyword.
Place = int | str
Places = Place | Sequence[Place]

_REFUSED_OPTIONS: set[str] = set()


def places_of(function: Callable[..., Any], *listed: Places) -> list[Place]:
    """Both the position and the name of each parameter that is listed by either."""
    wanted = {place for some in listed for place in ([some] if isinstance(some, Place) else some)}
    pairs = enumerate(inspect.signature(function).parameters) if wanted else ()
    return [place for pair in pairs if wanted.intersection(pair) for place in pair]


def broadcasting[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """The function with NumPy's broadcasting, whatever `jax_numpy_rank_promotion` is set to.

    For code that runs outside `tuned_jit`, as checks of arguments and rules for derivatives do.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return call


class Jitted:
    """JAX forgets what it compiled for this when this is dropped.

    It takes the leaves of the arguments, so that `jax.jit` need not flatten them again.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        structure: PyTreeDef,
        places: list[Place],
        fixed: dict[Place, Any],
        donated: list[Place],
    ) -> None:
        def of_leaves(*leaves: Any) -> Any:
            given = dict(zip(places, jax.tree.unflatten(structure, leaves), strict=True)) | fixed
            keywords = {place: given.pop(place) for place in list(given) if isinstance(place, str)}
            return function(*map(given.get, range(len(given))), **keywords)

        self._function = broadcasting(of_leaves)
        self._function.__name__ = function.__name__
        owners = [
            place
            for place, argument in zip(places, structure.children(), strict=True)
            for _ in range(argument.num_leaves)
        ]
        self._donated = [number for number, owner in enumerate(owners) if owner in donated]
        self._by_options: dict[tuple[str, ...], Any] = {}
        # Under a transformation, donating gains nothing and may warn.
        self.transformed = jax.jit(self._function)

    def run(self, options: dict[str, Any], leaves: list[Any]) -> Any:
        names = tuple([name for name in options if name not in _REFUSED_OPTIONS])
        if names not in self._by_options:
            usable = {name: options[name] for name in names}
            self._by_options[names] = jax.jit(
                self._function, donate_argnums=self._donated, compiler_options=usable
            )
        try:
            return run_or_precompile(self._by_options[names], *leaves)
        except jax.errors.JaxRuntimeError as error:
            # Options come and go with XLA's versions, and none of ours is needed to be right.
            if not (refused := [name for name in names if name in str(error)]):
                raise
            _REFUSED_OPTIONS.update(refused)
        return self.run(options, leaves)
