"""The part of the status that tells of the host tier's huge pages and NUMA nodes."""

from collections.abc import Iterator

from kvtier.cli.output import print_table
from kvtier.core.units import format_size
from kvtier.wire.v1 import admin_pb2 as pb

# Less is what a tier that is full and busy does by design.
_NOTABLE_SHARE = 0.25


def show_host_memory(tier: pb.TierStatus) -> None:
    memory = tier.memory
    kind = "reserved" if memory.is_hugetlb else "transparent"
    huge = f"{format_size(memory.huge_page_bytes)} in {kind}" if memory.huge_page_bytes else "no"
    print(f"\nThe host tier has {huge} huge pages.")
    if memory.unready_bytes:
        print(f"It has yet to get {format_size(memory.unready_bytes)} from the kernel.")
    nodes = memory.numa_nodes
    is_counted = memory.unbound_bytes or any(one.saved_bytes + one.restored_bytes for one in nodes)
    if len(nodes) < 2 and not is_counted:
        return
    print()
    print_table(
        ["NUMA node", "used", "capacity", "saved", "crossed", "restored", "crossed"],
        (
            [
                one.node,
                *map(format_size, (one.used_bytes, one.capacity_bytes)),
                *_crossing(one.saved_bytes, one.crossed_saved_bytes),
                *_crossing(one.restored_bytes, one.crossed_restored_bytes),
            ]
            for one in nodes
        ),
    )
    for line in _advice(memory):
        print(line)


def _crossing(size_bytes: int, crossed_bytes: int) -> list[str]:
    return [format_size(size_bytes), f"{crossed_bytes / size_bytes:.0%}" if size_bytes else "-"]


def _advice(memory: pb.HostMemoryStatus) -> Iterator[str]:
    for one in memory.numa_nodes:
        name = f"Node {one.node}"
        if one.misplaced_bytes:
            size = format_size(one.misplaced_bytes)
            yield f"{name} was full, so {size} of its part is on others. Lower host_memory."
        if not one.capacity_bytes:
            remedy = "a CPU there" if memory.is_policy_forbidden else "that too"
            yield f"{name} has workers but no part. If it has memory, let the daemon use {remedy}."
        elif one.crossed_saved_bytes > _NOTABLE_SHARE * one.saved_bytes:
            yield f"{name} saves more than its part holds. Spread the load over the nodes."
        elif one.crossed_restored_bytes > _NOTABLE_SHARE * one.restored_bytes:
            yield f"{name} restores what others saved. Send a conversation back to its node."
    if memory.unbound_bytes:
        size = format_size(memory.unbound_bytes)
        yield f"Workers on no one node have copied {size}. Bind each, as with numactl."
