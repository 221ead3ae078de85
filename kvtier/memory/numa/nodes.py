"""The machine's NUMA nodes, and which of them this process may use."""

from typing import NamedTuple

from kvtier import _native
from kvtier.memory.kernel_files import KernelFiles, parse_list, read_fields, read_number, read_text

HUGETLB_POOL = "hugepages/hugepages-2048kB"
HUGE_PAGE_BYTES = 2 * 2**20

_RECLAIMABLE_FIELDS = ("MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:")


class Node(NamedTuple):
    number: int
    cpus: frozenset[int]
    total_bytes: int
    room_bytes: int
    """Free, or held by caches that the kernel can drop."""
    hugetlb_bytes: int
    """Reserved huge pages that are free."""
    distances: dict[int, int]
    """To each node, by its number."""


def read_nodes(files: KernelFiles) -> list[Node]:
    """Empty where the kernel shows none."""
    root = files.sys / "devices/system/node"
    numbers, nodes = sorted(parse_list(read_text(root / "online"))), []
    for number in numbers:
        folder = root / f"node{number}"
        kib = read_fields(folder / "meminfo", name_column=2)
        distances = map(int, read_text(folder / "distance").split())
        nodes.append(
            Node(
                number,
                parse_list(read_text(folder / "cpulist")),
                kib.get("MemTotal:", 0) * 1024,
                sum(kib.get(field, 0) for field in _RECLAIMABLE_FIELDS) * 1024,
                (read_number(folder / HUGETLB_POOL / "free_hugepages") or 0) * HUGE_PAGE_BYTES,
                dict(zip(numbers, distances, strict=False)),
            )
        )
    return nodes


def allowed_nodes(files: KernelFiles) -> list[Node]:
    """Those that have memory, and that the process's cpuset allows."""
    nodes = [node for node in read_nodes(files) if node.total_bytes]
    for line in read_text(files.proc / "self/status").splitlines():
        name, _, value = line.partition(":")
        if name == "Mems_allowed_list":
            return [node for node in nodes if node.number in parse_list(value)]
    return nodes


def policy_nodes() -> frozenset[int] | None:
    """The nodes that this thread's memory policy names, as `numactl` sets it. Most name none.

    None where the calls for memory policies are forbidden, as in most containers.
    """
    try:
        return frozenset(_native.policy_nodes())
    except OSError:
        return None
