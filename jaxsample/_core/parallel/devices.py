"""The devices of `mesh=`, over which chains, particles or draws are split evenly."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import is_concrete, is_key
from jaxsample._core.memory import free_memory
from jaxsample._core.platform import is_eager, on_cpu
from jaxsample._core.storage.stored_trees import without_keys
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.fingerprint import literals_of
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import count_rows

MeshLike = Mesh | Sequence[Any] | None

_NOT_THE_SAME = (
    "The processes were given different keys, data or sizes. Each must make the same call with "
    "the same, whole arguments; the mesh does the splitting."
)
_PLACED_DATA = (
    "With mesh=, the data that your functions read must not be on a mesh already: each device gets "
    "its own copy. Pass them through jax.device_get, and make them outside jax.set_mesh."
)


class Devices(Struct):
    """With no mesh it stands for the default device, and every method does the plain thing."""

    mesh: Mesh | None = static(default=None)

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def is_first_process(self) -> bool:
        """Whether this process is the one that writes."""
        return self.mesh is None or self.mesh.devices.flat[0].process_index == jax.process_index()

    def index(self) -> Array:
        """Inside `shard_map`, this device's number."""
        return jnp.int32(0) if self.mesh is None else lax.axis_index(self.mesh.axis_names)

    def round_up(self, size: int) -> int:
        return -(-size // self.count) * self.count

    def share_of(self, name: str, size: int) -> int:
        """How many each device holds."""
        if size % self.count:
            raise ValueError(
                f"{name} is {size:,}, which the mesh's {self.count} devices cannot share evenly. "
                f"Use {self.round_up(size):,}."
            )
        return size // self.count

    def split(self, tree: PyTree, axis: int = -1) -> PyTree:
        """With each leaf's `axis` spread over the devices."""
        return self._placed(tree, lambda leaf: self._spec(leaf, axis))

    def replicate(self, tree: PyTree) -> PyTree:
        """With a copy of each leaf on every device, so that every process can read it."""
        return self._placed(tree, lambda leaf: PartitionSpec())

    def split_where(self, size: int, tree: PyTree) -> PyTree:
        """`split` the leaves whose last axis has this size, and `replicate` the rest."""
        return jax.tree.map(
            lambda leaf: (self.split if jnp.shape(leaf)[-1:] == (size,) else self.replicate)(leaf),
            tree,
        )

    def shard_map(
        self, function: Callable[..., PyTree], shared: PyTree, *arguments: PyTree
    ) -> PyTree:
        """`function(shared, *parts)` on each device's part of the last axis, joined there."""
        if self.mesh is None:
            return function(shared, *arguments)

        # One spec serves all outputs only if the split axis is first. XLA cancels the two moves.
        def on_device(*parts: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), function(*parts))

        specs = jax.tree.map(lambda leaf: self._spec(leaf, -1), arguments)
        outputs = self._on_devices(on_device, *specs)(shared, *arguments)
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), outputs)

    def once_per_device(
        self, function: Callable[..., PyTree], shared: PyTree, *arguments: PyTree
    ) -> PyTree:
        """`shard_map`, for outputs of any shape. They gain a last axis, one entry per device."""

        def with_axis(*parts: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, -1), function(*parts))

        return self.shard_map(with_axis, shared, *arguments)

    def map(self, function: Callable[..., PyTree], shared: PyTree, rows: PyTree) -> PyTree:
        """`function(shared, row)` for one row at a time, with the rows shared out."""

        def in_turn(shared: PyTree, rows: PyTree) -> PyTree:
            return lax.map(functools.partial(function, shared), rows)

        if self.mesh is None:
            return in_turn(shared, rows)
        size = count_rows(rows)
        if size % self.count:
            rows = jax.tree.map(lambda leaf: leaf[np.arange(self.round_up(size)) % size], rows)
        outputs = self._on_devices(in_turn, PartitionSpec(self.mesh.axis_names))(shared, rows)
        return jax.tree.map(lambda leaf: leaf[:size], outputs)

    def from_next(self, tree: PyTree) -> PyTree:
        """Inside `shard_map`, the values of the next device round a ring."""
        assert self.mesh is not None
        pairs = [((index + 1) % self.count, index) for index in range(self.count)]
        return lax.ppermute(tree, self.mesh.axis_names, pairs)

    def to_host(self, tree: PyTree) -> PyTree:
        """As NumPy arrays. Every process has to call it, and gets the whole."""

        def fetch(leaf: Any) -> np.ndarray:
            return np.asarray(leaf if _is_own(leaf) else _gathered(self, leaf))

        return jax.tree.map(fetch, tree)

    def min_over_processes(self, value: int) -> int:
        """The least of the processes' values, for choices that all of them must make alike."""
        return min(self.values_of(value))

    def values_of(self, value: int) -> set[int]:
        """The different values that the processes have."""
        if self.mesh is None or not self.spans_processes or not is_eager():
            return {value}
        words = np.tile(np.array(divmod(value, 2**31), np.int32), (self.count, 1))
        shared = _from_own_copy(words, NamedSharding(self.mesh, self._spec(words, 0)))
        return {int(high) * 2**31 + int(low) for high, low in self.to_host(shared)}

    def require_same(self, checksum: int) -> None:
        if len(self.values_of(checksum)) > 1:
            raise ValueError(_NOT_THE_SAME)

    def free_memory(self) -> int:
        """Bytes on all devices together. The CPU devices of a host share its memory."""
        shares = 1 if self.mesh is None or not on_cpu() else len(self.mesh.local_devices)
        return self.min_over_processes(free_memory() * self.count // shares)

    def _on_devices(self, function: Callable[..., PyTree], *specs: PyTree) -> Callable[..., PyTree]:
        assert self.mesh is not None
        mapped = jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=(PartitionSpec(), *specs),
            out_specs=PartitionSpec(self.mesh.axis_names),
            check_vma=False,
        )

        def call(*arguments: PyTree) -> PyTree:
            try:
                return mapped(*arguments)
            except (NotImplementedError, TypeError, ValueError) as error:
                if not _reads_placed_data(arguments[0]):
                    raise
                raise ValueError(_PLACED_DATA) from error

        return call

    def _spec(self, leaf: Any, axis: int) -> PartitionSpec:
        assert self.mesh is not None
        return PartitionSpec(*[None] * (axis % jnp.ndim(leaf)), self.mesh.axis_names)

    def _placed(self, tree: PyTree, spec_of: Callable[[Any], PartitionSpec]) -> PyTree:
        def place(leaf: Any) -> Array:
            assert self.mesh is not None
            sharding = NamedSharding(self.mesh, spec_of(leaf))
            if not is_eager() or not is_concrete(leaf):
                return lax.with_sharding_constraint(leaf, sharding)
            if self.spans_processes and _is_own(leaf):
                return _from_own_copy(leaf, sharding)
            return jax.device_put(leaf, sharding)

        if self.spans_processes and is_eager():
            self.require_same(_checksum(tree))
        return tree if self.mesh is None else jax.tree.map(place, tree)


def as_devices(mesh: MeshLike) -> Devices:
    """From a mesh of any shape, all of whose axes are used, or from a list of devices."""
    if mesh is None:
        return Devices()
    if isinstance(mesh, Sequence) and mesh and all(isinstance(d, jax.Device) for d in mesh):
        if len(set(mesh)) < len(mesh):
            raise ValueError("mesh lists a device twice.")
        mesh = Mesh(np.array(mesh), ("devices",))
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            "mesh must be a jax.sharding.Mesh, or a list of devices such as jax.devices(); "
            f"got {mesh!r}."
        )
    if not mesh.local_devices:
        raise ValueError("mesh holds none of this process's devices.")
    return Devices(Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names)))


def is_readable(tree: PyTree) -> bool:
    """Whether this process can read the values without the others."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return all(leaf.is_fully_addressable or leaf.is_fully_replicated for leaf in arrays)


@jax.jit
def _gathered(devices: Devices, leaf: Array) -> Array:
    return devices.replicate(leaf)


def _programs_in(tree: PyTree) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, TracedFunction))
    return [leaf.program.jaxpr for leaf in leaves if isinstance(leaf, TracedFunction)]


def _reads_placed_data(tree: PyTree) -> bool:
    """Such a function was traced for its mesh, and may not run on a part of another."""
    inputs = (var for jaxpr in _programs_in(tree) for var in jaxpr.invars)
    return any(not var.aval.sharding.mesh.empty for var in inputs)


def _is_own(leaf: Any) -> bool:
    """Whether this process holds a copy of its own, and not a part of one array that all share."""
    return is_concrete(leaf) and getattr(leaf, "is_fully_addressable", True)


def _checksum(tree: PyTree) -> int:
    total = zlib.crc32(repr([literals_of(jaxpr) for jaxpr in _programs_in(tree)]).encode())
    for leaf in filter(_is_own, jax.tree.leaves(tree)):
        total = zlib.crc32(np.asarray(without_keys(leaf)).tobytes(), total)
    return total


def _from_own_copy(leaf: Any, sharding: NamedSharding) -> Array:
    """`device_put` would send every copy to every process, to compare them."""
    if is_key(leaf):
        data = _from_own_copy(jax.random.key_data(leaf), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    values = np.asarray(leaf, jnp.result_type(leaf))
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])
