"""What every public function with `mesh=` does before and after its work."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxsample._core.parallel.devices import as_devices
from jaxsample._core.parallel.sharding import no_abstract_mesh
from jaxsample._core.platform import is_eager


def takes_mesh[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For a public function with `mesh=`.

    It refuses processes whose settings differ, which would wait for each other for ever. It also
    steps out of a mesh that the caller has set. Under explicit axes the caller could not use arrays
    of ours, so it then hands them back on the caller's mesh.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        mesh: Any = kwargs.get("mesh")
        if mesh is None:
            return function(*args, **kwargs)
        as_devices(mesh).require_same(_checksum_of_settings(args, kwargs))
        callers = jax.sharding.get_abstract_mesh()
        if callers.empty:
            return function(*args, **kwargs)
        with jax.set_mesh(None) if is_eager() else no_abstract_mesh():
            result = function(*args, **kwargs)
        if not callers.explicit_axes:
            return result
        whole = NamedSharding(jax.sharding.get_mesh() if is_eager() else callers, PartitionSpec())
        move = jax.device_put if is_eager() else jax.sharding.reshard
        return jax.tree.map(lambda x: move(x, whole) if isinstance(x, jax.Array) else x, result)

    return call


def _checksum_of_settings(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Each process may choose its own bar, and mount the folder where it likes."""
    named = kwargs | {"progress": None, "checkpoint": kwargs.get("checkpoint") is not None}
    values = (*args, *(named[name] for name in sorted(named)))
    return zlib.crc32(repr([x for x in values if isinstance(x, int | float | str)]).encode())
