"""The host tier's memory, in the status and as metrics: its huge pages, and its NUMA nodes."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from kvtier.tiers.host import HostTier
from kvtier.wire.v1 import admin_pb2 as pb


def host_memory_status(tier: HostTier) -> pb.HostMemoryStatus:
    return pb.HostMemoryStatus(
        unready_bytes=tier.unready_bytes.total(),
        huge_page_bytes=sum(backer.huge_bytes for backer in tier.backers),
        is_hugetlb=tier.arena.is_hugetlb,
    )


def host_memory_metrics(memory: pb.HostMemoryStatus) -> Iterator[Metric]:
    for field, description in (
        ("unready_bytes", "What the host tier has yet to get from the kernel."),
        ("huge_page_bytes", "What it has in huge pages."),
    ):
        yield GaugeMetricFamily(f"kvtier_host_{field}", description, getattr(memory, field))
