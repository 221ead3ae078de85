"""How much more memory this process may take. Past that, the kernel kills it with no message."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kvtier.core.units import format_size

HEADROOM_BYTES = 128 * 2**20
"""Left free under a cgroup's limit, for the daemon's index and buffers."""


class AvailableMemory(NamedTuple):
    size_bytes: int
    bound_by: str


class _Controller(NamedTuple):
    mounts: tuple[str, ...]
    limit_file: str
    held_fields: tuple[str, ...]
    """What memory.stat calls the memory that the kernel can't drop."""


_V1 = _Controller(("memory",), "memory.limit_in_bytes", ("total_rss", "total_shmem"))
_V2 = _Controller(("", "unified"), "memory.max", ("anon", "shmem"))


def available_memory(proc_root: Path, sys_root: Path) -> AvailableMemory | None:
    """The tightest of the machine's and the cgroups' bounds, or None if none can be read."""
    bounds = list(_cgroup_bounds(proc_root, sys_root))
    available_kib = _fields(proc_root / "meminfo").get("MemAvailable:")
    if available_kib is not None:
        bounds.append(AvailableMemory(available_kib * 1024, "the machine's MemAvailable"))
    return min(bounds, default=None)


def _cgroup_bounds(proc_root: Path, sys_root: Path) -> Iterator[AvailableMemory]:
    for line in _read(proc_root / "self/cgroup").splitlines():
        names, _, path = line.partition(":")[2].partition(":")
        if names and "memory" not in names.split(","):
            continue
        controller = _V1 if names else _V2
        # A container may see its own cgroup as the root, which this walk reaches too.
        group = PurePosixPath(path.lstrip("/"))
        for mount in controller.mounts:
            for ancestor in (group, *group.parents):
                folder = sys_root / "fs/cgroup" / mount / ancestor
                limit = _read(folder / controller.limit_file).strip()
                if not limit.isdecimal():
                    continue
                stat = _fields(folder / "memory.stat")
                held_bytes = sum(stat.get(field, 0) for field in controller.held_fields)
                yield AvailableMemory(
                    max(int(limit) - held_bytes - HEADROOM_BYTES, 0),
                    f"the cgroup's limit of {format_size(int(limit))} ({limit} bytes) in "
                    f"{folder / controller.limit_file}, less {format_size(held_bytes)} in use "
                    f"and {format_size(HEADROOM_BYTES)} of headroom",
                )


def _fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
