"""A bound on the compiled programs that the library keeps.

`jax.jit` keeps thousands, each with megabytes and dozens of memory maps, and XLA crashes when Linux
has no more maps to give. It lets go of them with their function, so each has a function of its own.
"""

import dataclasses
import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from jax.tree_util import PyTreeDef

from jaxsample._core.memory import is_short_of_maps, release_freed_memory

# The structure of a call's arguments, then whatever else makes it need a program of its own.
Signature = tuple[Any, ...]

_LEAST_CAPACITY = 24
_LARGEST_CAPACITY = 512
_ADDITIONS_BETWEEN_CHECKS = 8
_EVICTIONS_REMEMBERED = 4096


@dataclasses.dataclass
class _Entry[T]:
    program: T
    last_use: int


class ProgramCache[T]:
    """Evicts the least recently used. It grows by one whenever an evicted program is needed again.

    So a loop over ever new shapes stays small, and a cycle through many stops compiling. It shrinks
    when the process runs short of memory maps, as large programs take hundreds each.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[Signature, _Entry[T]] = {}
        self._evicted: deque[int] = deque(maxlen=_EVICTIONS_REMEMBERED)
        self._uses = itertools.count()
        self._additions = itertools.count(1)
        self._lock = threading.Lock()

    def find(self, signature: Signature) -> T | None:
        """Every call comes through here, so it takes no lock and hashes once."""
        if (entry := self._entries.get(signature)) is None:
            return None
        entry.last_use = next(self._uses)
        return entry.program

    def add(self, signature: Signature, make: Callable[[], T]) -> T:
        with self._lock:
            if (program := self.find(signature)) is not None:
                return program
            if self.capacity < _LARGEST_CAPACITY and _digest(signature) in self._evicted:
                self.capacity += 1
            self._entries[signature] = entry = _Entry(make(), next(self._uses))
            if next(self._additions) % _ADDITIONS_BETWEEN_CHECKS == 0:
                self._check_memory()
            while len(self._entries) > self.capacity:
                oldest, _ = min(self._entries.items(), key=lambda item: item[1].last_use)
                del self._entries[oldest]
                self._evicted.append(_digest(oldest))
            return entry.program

    def _check_memory(self) -> None:
        if len(self._entries) > _LEAST_CAPACITY and is_short_of_maps():
            self.capacity = max(_LEAST_CAPACITY, len(self._entries) * 3 // 4)
        if self._evicted:
            release_freed_memory()


def _digest(signature: Signature) -> int:
    return hash((signature, _static_fields_hash(signature[0])))


def _static_fields_hash(structure: PyTreeDef) -> int:
    """A tree's own hash leaves these out, and users' traced programs are among them."""
    try:
        own = hash(structure.node_data())
    except TypeError:
        own = 0
    return hash((own, *map(_static_fields_hash, structure.children())))
