"""How much memory is free, and the refusal of a job that needs more."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path

import jax

from jaxsample._core.cgroups import free_under_limits

_ALWAYS_FITS = 2**26
_MAPS, _MOST_MAPS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def free_memory() -> int:
    """Bytes that the default device can still allocate."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    return free_host_memory()


def free_host_memory() -> int:
    """Bytes that this process can still take, within its container's or job's limit."""
    import psutil

    return min([int(psutil.virtual_memory().available), *free_under_limits()])


def is_short_of_maps() -> bool:
    """Whether this process has used half of the memory maps that Linux allows it."""
    try:
        return _MAPS.read_bytes().count(b"\n") > int(_MOST_MAPS.read_bytes()) // 2
    except OSError:
        return False


def release_freed_memory() -> None:
    """Give it back to the system: glibc would keep what each of the compiler's threads freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def require_room(
    what: str, num_bytes: int, advice: str, room: Callable[[], int] | None = None
) -> None:
    """Refuse at once a job whose arrays cannot fit in `room()`, by default the device's."""
    if num_bytes > _ALWAYS_FITS and num_bytes > (free := (room or free_memory)()):
        raise ValueError(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free. "
            f"{advice}"
        )
