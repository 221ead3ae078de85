"""The host tier's memory, in the status and as metrics: its huge pages, and its NUMA nodes."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvtier.tiers.host import HostTier
from kvtier.wire.v1 import admin_pb2 as pb


def host_memory_status(tier: HostTier) -> pb.HostMemoryStatus:
    memory = pb.HostMemoryStatus(
        unready_bytes=tier.unready_bytes.total(),
        huge_page_bytes=sum(backer.huge_bytes for backer in tier.backers),
        is_hugetlb=tier.arena.is_hugetlb,
        unbound_bytes=tier.traffic.unbound_bytes,
        is_policy_forbidden=not tier.may_set_policy,
    )
    backers = {backer.part.node: backer for backer in tier.backers}
    free_bytes = tier.allocator.free_bytes_by_node
    copied, crossed = tier.traffic.copied_bytes, tier.traffic.crossed_bytes
    for node in sorted({*backers, *(node for node, _ in copied)}):
        shown = memory.numa_nodes.add(
            node=node,
            saved_bytes=copied[node, "save"],
            restored_bytes=copied[node, "restore"],
            crossed_saved_bytes=crossed[node, "save"],
            crossed_restored_bytes=crossed[node, "restore"],
        )
        if backer := backers.get(node):
            shown.capacity_bytes = backer.part.size_bytes
            shown.used_bytes = shown.capacity_bytes - free_bytes[node] - tier.unready_bytes[node]
            shown.misplaced_bytes = backer.misplaced_bytes
    return memory


def host_memory_metrics(memory: pb.HostMemoryStatus) -> Iterator[Metric]:
    for field, description in (
        ("unready_bytes", "What the host tier has yet to get from the kernel."),
        ("huge_page_bytes", "What it has in huge pages."),
    ):
        yield GaugeMetricFamily(f"kvtier_host_{field}", description, getattr(memory, field))
    for field, description in (
        ("capacity_bytes", "The host tier's part on a NUMA node."),
        ("used_bytes", "What chunks and leases take of it."),
        ("misplaced_bytes", "What the kernel has put on other nodes, since this one was full."),
    ):
        gauge = GaugeMetricFamily(f"kvtier_numa_{field}", description, labels=["numa_node"])
        for node in memory.numa_nodes:
            gauge.add_metric([str(node.node)], getattr(node, field))
        yield gauge
    for name, prefix, description in (
        ("copied", "", "KV that a NUMA node's workers copied to or from the host tier."),
        ("crossed", "crossed_", "What lay in another node's part."),
    ):
        labels = ["numa_node", "operation"]
        counter = CounterMetricFamily(f"kvtier_numa_{name}_bytes", description, labels=labels)
        for node in memory.numa_nodes:
            for operation in ("save", "restore"):
                size_bytes = getattr(node, f"{prefix}{operation}d_bytes")
                counter.add_metric([str(node.node), operation], size_bytes)
        yield counter
    yield CounterMetricFamily(
        "kvtier_numa_unbound_bytes", "KV copied by workers on no one node.", memory.unbound_bytes
    )
