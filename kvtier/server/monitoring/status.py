"""The daemon's state at one moment, for `status`, the metrics and the fleet's directory."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

from kvtier.cache import CacheManager
from kvtier.history import HistorySync, Namespaces
from kvtier.memory.gpu.pinning import pinning_failure
from kvtier.policy.index import TierState
from kvtier.server.monitoring.host_memory import host_memory_status
from kvtier.tiers.disk import DiskTier
from kvtier.transfer import Leases
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier.wire.v1.cluster_pb2 import Node


@dataclass
class StatusReporter:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    leases: Leases
    policy: str
    tiers_off: Mapping[str, str]
    gpu_notes: Sequence[str]
    fallbacks: Sequence[str]
    """Why workers' GPU copies take a slower path, as they have lately reported."""
    disk: DiskTier | None
    ring_bytes: Mapping[str, int]
    _started_at: float = field(default_factory=time.monotonic)
    _version: str = field(default_factory=lambda: version("kvtier"))

    @property
    def tiers_on(self) -> list[str]:
        names = dict.fromkeys(tier.state.name for tier in self.cache.tiers)
        return [name for name in names if name not in self.tiers_off]

    def status(self) -> pb.Status:
        cache, sessions = self.cache, self.sync.sessions
        backlog = self.sync.backlog()
        tiers: defaultdict[str, pb.TierStatus] = defaultdict(pb.TierStatus)
        for tier in (one.state for one in cache.tiers):
            tiers[tier.name].used_bytes += tier.used_bytes
            tiers[tier.name].capacity_bytes += tier.capacity_bytes
            tiers[tier.name].chunks += tier.chunks
            if tier.bit & cache.local_tiers:
                tiers[tier.name].snapshot_bytes += self._snapshot_bytes(tier)
        if cache.gpus:
            notes = [*self.gpu_notes, *(gpu.copier.failure for gpu in cache.gpus.values())]
            tiers["gpu"].note = "; ".join(filter(None, notes))
            tiers["host"].note = pinning_failure(cache.host.arena) or ""
        tiers["host"].note = cache.host.tier.note or tiers["host"].note
        tiers["host"].memory.CopyFrom(host_memory_status(cache.host.tier))
        for backend in cache.backends:
            shown, note = tiers[backend.state.name], backlog.note if backend.is_shared else ""
            shown.pending_writes, shown.used_bytes = len(backend.queue), backend.used_bytes
            shown.note = note or backend.queue.breaker.last_failure
        if self.disk:
            _show_drives(self.disk, tiers["disk"])
        for tier, budget in cache.placement.budgets.items():
            allowed = tiers[tier.name].write_budget
            allowed.bytes_per_day = round(budget.bytes_per_day)
            allowed.burst_bytes = round(budget.burst_bytes)
            allowed.left_bytes = round(budget.left_bytes(time.time()))
        tiers |= {name: pb.TierStatus(note=reason) for name, reason in self.tiers_off.items()}
        connections = self.leases.connections.values()
        return pb.Status(
            version=self._version,
            pid=os.getpid(),
            uptime_seconds=time.monotonic() - self._started_at,
            tiers=tiers,
            history=pb.HistoryStatus(
                sessions=sessions.count,
                used_bytes=sessions.quota.used_bytes,
                capacity_bytes=sessions.quota.capacity_bytes,
                s3_pending=backlog.histories,
                s3_lag_seconds=backlog.lag_seconds,
                note=sessions.quota.note,
                replaced_bytes=sessions.quota.replaced.used_bytes,
            ),
            leases=sum(len(connection.leases) for connection in connections),
            leased_bytes=cache.host.tier.stalled_bytes
            + sum(connection.held_bytes + connection.gpu_bytes for connection in connections),
            connections=len(connections),
            chunks=len(cache.placement.index),
            counters=cache.counters,
            policy=self.policy,
            fallbacks=self.fallbacks,
            ring_bytes=sum(self.ring_bytes.values()),
        )

    def _snapshot_bytes(self, tier: TierState) -> int:
        sizes, find = self.cache.placement.namespace_bytes[tier], self.namespaces.get
        return sum(size for key, size in sizes.items() if (one := find(key)) and one.is_state)

    def node(self, address: str) -> Node:
        status = self.status()
        node = Node(address=address, version=status.version, uptime_seconds=status.uptime_seconds)
        node.history.CopyFrom(status.history)
        # It may name a tenant.
        node.history.ClearField("note")
        for name in set(self.tiers_on) - {"s3"}:
            shown, tier = node.tiers[name], status.tiers[name]
            shown.used_bytes, shown.capacity_bytes = tier.used_bytes, tier.capacity_bytes
            shown.chunks = tier.chunks
        return node


def _show_drives(disk: DiskTier, shown: pb.TierStatus) -> None:
    drives = disk.status()
    for drive in drives:
        shown.drives.add(**drive._asdict() | {"path": _text(drive.path), "note": _text(drive.note)})
    unwell = (f"{_text(drive.path)} is {drive.state}" for drive in drives if not drive.is_well)
    shown.note = shown.note or "; ".join(unwell)


def _text(name: object) -> str:
    """A path need not be UTF-8, which a message must be."""
    return str(name).encode(errors="replace").decode()
