"""The memory that is left under the limits of a container or a batch job, on Linux."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROCESS = Path("/proc/self")
# Version 1 writes a number near 2**63 for no limit.
_UNLIMITED = 2**62


class _Version(NamedTuple):
    """The names that one version of control groups uses."""

    controller: str
    limit: str
    usage: str
    # Rows of memory.stat: cached files, which count as usage but give way when memory is needed.
    reclaimable: tuple[str, ...]


_VERSIONS = {
    "cgroup": _Version(
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Version(
        "", "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
    ),
}


def free_under_limits() -> list[int]:
    """The bytes left in this process's group and in each group above it that has a limit."""
    free = (_free_in(folder, version) for folder, version in _limited_groups(_PROCESS))
    return [num_bytes for num_bytes in free if num_bytes is not None]


@functools.cache
def _limited_groups(process: Path) -> list[tuple[Path, _Version]]:
    """Found once, as that takes a tenth as long as a small run."""
    return [group for group in _groups(process) if _free_in(*group) is not None]


def _groups(process: Path) -> Iterator[tuple[Path, _Version]]:
    own = {
        controller: Path(path)
        for _, controllers, path in (line.split(":", 2) for line in _lines(process / "cgroup"))
        for controller in controllers.split(",")
    }
    for fields in (line.split(" ") for line in _lines(process / "mountinfo")):
        version = _VERSIONS.get(fields[fields.index("-") + 1])
        mounted = ("", *fields[-1].split(","))
        if version is None or version.controller not in own.keys() & mounted:
            continue
        # A container mounts only its own part of the hierarchy, which starts at `root`.
        root, mount_point = map(_unescaped, fields[3:5])
        path = own[version.controller]
        below = path.relative_to(root) if path.is_relative_to(root) else Path()
        for group in (below, *below.parents):
            yield mount_point / group, version


def _free_in(folder: Path, version: _Version) -> int | None:
    limit, usage = ("".join(_lines(folder / name)) for name in (version.limit, version.usage))
    if not limit.isdigit() or int(limit) > _UNLIMITED:
        return None
    rows = map(str.split, _lines(folder / "memory.stat"))
    reclaimable = sum(int(size) for name, size, *_ in rows if name in version.reclaimable)
    return max(0, int(limit) - max(0, int(usage or 0) - reclaimable))


def _lines(path: Path) -> list[str]:
    """Empty where there is no such file, as on other systems and in groups with no controller."""
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _unescaped(path: str) -> Path:
    """The table of mounts writes spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path))
