"""How much more memory this process may take. Past that, the kernel kills it with no message."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kvtier.core.units import format_size
from kvtier.memory.kernel_files import KernelFiles, read_fields, read_number, read_text
from kvtier.memory.numa.nodes import HUGE_PAGE_BYTES, HUGETLB_POOL, allowed_nodes, read_nodes

HEADROOM_BYTES = 128 * 2**20
"""Left free under a cgroup's limit, for the daemon's index and buffers."""


class AvailableMemory(NamedTuple):
    size_bytes: int
    bound_by: str


# Of cgroup v1 and v2: the limit, and what memory.stat calls the memory that can't be dropped.
_MEMORY_FILES = (
    ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ("memory.max", ("anon", "shmem")),
)
_HUGETLB_FILES = (
    ("hugetlb.2MB.limit_in_bytes", "hugetlb.2MB.usage_in_bytes"),
    ("hugetlb.2MB.max", "hugetlb.2MB.current"),
)


def available_memory(files: KernelFiles) -> AvailableMemory | None:
    """The tightest bound of the machine, the cpuset and the cgroups. None if none can be read."""
    bounds = list(_cgroup_bounds(files))
    available_kib = read_fields(files.proc / "meminfo").get("MemAvailable:")
    if available_kib is not None:
        bounds.append(AvailableMemory(available_kib * 1024, "the machine's MemAvailable"))
    allowed = allowed_nodes(files)
    if 0 < len(allowed) < sum(node.total_bytes > 0 for node in read_nodes(files)):
        numbers = ", ".join(str(node.number) for node in allowed)
        bound_by = f"the NUMA nodes that the cpuset allows ({numbers})"
        bounds.append(AvailableMemory(sum(node.room_bytes for node in allowed), bound_by))
    return min(bounds, default=None)


def available_hugetlb_bytes(files: KernelFiles) -> int:
    """The reserved huge pages that no process has taken or been promised."""
    pool = files.sys / "kernel/mm" / HUGETLB_POOL
    free, promised = (read_number(pool / f"{name}_hugepages") or 0 for name in ("free", "resv"))
    size_bytes = (free - promised) * HUGE_PAGE_BYTES
    if allowed := allowed_nodes(files):
        size_bytes = min(size_bytes, sum(node.hugetlb_bytes for node in allowed))
    for folder in _cgroups(files, "hugetlb"):
        for limit_file, used_file in _HUGETLB_FILES:
            if (limit := read_number(folder / limit_file)) is not None:
                size_bytes = min(size_bytes, limit - (read_number(folder / used_file) or 0))
    return size_bytes


def _cgroup_bounds(files: KernelFiles) -> Iterator[AvailableMemory]:
    for folder in _cgroups(files, "memory"):
        for limit_file, held_fields in _MEMORY_FILES:
            if (limit := read_number(folder / limit_file)) is None:
                continue
            stat = read_fields(folder / "memory.stat")
            held_bytes = sum(stat.get(field, 0) for field in held_fields)
            yield AvailableMemory(
                max(limit - held_bytes - HEADROOM_BYTES, 0),
                f"the cgroup's limit of {format_size(limit)} ({limit} bytes) in "
                f"{folder / limit_file}, less {format_size(held_bytes)} in use "
                f"and {format_size(HEADROOM_BYTES)} of headroom",
            )


def _cgroups(files: KernelFiles, controller: str) -> Iterator[Path]:
    """The folders that may hold a limit on this process."""
    for line in read_text(files.proc / "self/cgroup").splitlines():
        names, _, path = line.partition(":")[2].partition(":")
        if names and controller not in names.split(","):
            continue
        # A container may see its own cgroup as the root, which this walk reaches too.
        group = PurePosixPath(path.lstrip("/"))
        for mount in (controller,) if names else ("", "unified"):
            for ancestor in (group, *group.parents):
                yield files.sys / "fs/cgroup" / mount / ancestor
