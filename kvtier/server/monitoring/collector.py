"""The daemon's status as Prometheus metrics."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from kvtier.history.quota.limits import HistoryQuota
from kvtier.server.monitoring.host_memory import host_memory_metrics
from kvtier.server.monitoring.keys import labelled
from kvtier.server.requests.reasons import REASONS
from kvtier.tiers.disk import DriveState
from kvtier.transfer.outcomes import MATCH_REASONS, MISS_REASONS
from kvtier.wire.v1.admin_pb2 import Status

COUNTERS = {
    "requests": "Requests that engines have reported, each once.",
    "prompt_tokens.source": "Their prompts' tokens, by where the KV came from.",
    "computed_tokens.reason": "Those that were computed, by why they did not hit.",
    "prefill_saved_microseconds.basis": "Prefill time that kvtier's hits have saved.",
    "saves": "Saves that were accepted.",
    "restores": "Restores that were begun.",
    "requested_tokens": "Tokens that restore calls asked for. A request may make many, or none.",
    "hit_tokens.tier": "Tokens that restores got, by the tier that had them.",
    "miss_tokens.reason": "Tokens that restores did not get.",
    "lookup_tokens.result": "Tokens that lookups asked about: stored, or why not.",
    "no_snapshot_tokens": "Tokens of lookups that had attention KV, but no snapshot after them.",
    "saved_bytes": "New KV that workers stored.",
    "unstored_tokens": "Tokens whose KV a save offered, and that were not stored.",
    "written_bytes.tier": "KV written to a tier, before compression.",
    "evicted_chunks.tier": "Chunks that left a tier to make room. A slower one may have them.",
    "declined_chunks.tier": "Chunks that were not written to a tier, for want of room or worth.",
    "over_budget_bytes.tier": "KV that was not written to a tier, for its write budget.",
    "expired_chunks": "Chunks dropped for being idle.",
    "expired_sessions": "Sessions deleted by history_ttl.",
    "sure_misses": "Calls that workers spared themselves, since the key filter ruled a hit out.",
    "expired_leases": "Leases taken from remote workers that stalled.",
    "damaged_chunks.tier": "Chunks that were lost or failed their checksum.",
    "failed_reads.tier": "Reads that failed.",
    "failed_writes.tier": "Batches of writes that failed.",
    "evicted_histories": "Cold histories that have left the local disk for S3.",
    "history_conflicts": "Histories that lost to another daemon's write, and became branches.",
    "unchecked_histories": "Histories that a fleet's node served without S3's word on them.",
    "fetched_bytes": "KV that came from peers.",
    "lent_bytes": "KV that went to peers.",
    "bulk_bytes": "KV moved over bulk sockets.",
    "nixl_bytes": "KV that this daemon moved with NIXL, for workers and to peers.",
    "nixl_failures": "NIXL transfers that failed, and other ends that NIXL could not reach.",
    "stream_bytes": "KV moved over gRPC streams.",
}
"""The cache's counters, each with the name of its label after a dot."""


@dataclass(frozen=True)
class StatusCollector:
    """A collector for one scrape. It runs on the loop."""

    status: Status
    tiers_on: Sequence[str]
    degraded: Sequence[str]
    quota: HistoryQuota

    def collect(self) -> Iterator[Metric]:
        status, history = self.status, self.status.history
        info = {"version": status.version, "policy": status.policy}
        yield InfoMetricFamily("kvtier_build", "The daemon's version and policy.", info)
        yield CounterMetricFamily(
            "kvtier_loop_cpu_seconds", "CPU time of the thread that serves.", time.thread_time()
        )
        for name, description, value in (
            ("sessions", "Sessions whose histories are here.", history.sessions),
            ("history_used_bytes", "The size of histories.", history.used_bytes),
            ("history_capacity_bytes", "The quota of histories.", history.capacity_bytes),
            ("history_replaced_bytes", "The size of replaced histories.", history.replaced_bytes),
            ("history_level", "At 1, some tenant's saves are refused.", self.quota.level),
            ("history_full_in_seconds", "Until then, at this rate.", self.quota.full_in_seconds),
            ("s3_pending_histories", "Histories and deletes not yet in S3.", history.s3_pending),
            ("s3_lag_seconds", "The age of the oldest of those.", history.s3_lag_seconds),
            ("connections", "Workers that are connected.", status.connections),
            ("leases", "Saves and restores under way.", status.leases),
            ("leased_bytes", "Host and GPU memory that those hold.", status.leased_bytes),
            ("ring_bytes", "Local workers' memory that the daemon maps.", status.ring_bytes),
        ):
            yield GaugeMetricFamily(f"kvtier_{name}", description, value)
        yield from self._tiers()
        yield from host_memory_metrics(status.tiers["host"].memory)
        yield from self._drives()
        yield from self._counters()

    def _tiers(self) -> Iterator[Metric]:
        tiers = {name: self.status.tiers[name] for name in self.tiers_on}
        for field, description in (
            ("used_bytes", "KV in a tier."),
            ("capacity_bytes", "What a tier can hold."),
            ("chunks", "Chunks that a tier is known to hold."),
            ("pending_writes", "Chunks that wait to be written to a tier."),
        ):
            values = {name: getattr(tier, field) for name, tier in tiers.items()}
            yield _by_tier(field, description, values)
        sizes = {
            name: t.snapshot_bytes for name, t in tiers.items() if t.HasField("snapshot_bytes")
        }
        yield _by_tier("snapshot_bytes", "The part of a tier's KV that is recurrent state.", sizes)
        budgets = {name: t.write_budget for name, t in tiers.items() if t.HasField("write_budget")}
        for field, description in (
            ("bytes_per_day", "What may be written to a tier in a day."),
            ("burst_bytes", "The most of that which can be saved up."),
            ("left_bytes", "What is saved up. Below half a burst, only the better writes pass."),
        ):
            values = {name: getattr(budget, field) for name, budget in budgets.items()}
            yield _by_tier(f"write_budget_{field}", description, values)
        fills = {name: t.used_bytes / (t.capacity_bytes or 1) for name, t in tiers.items()}
        yield _by_tier("fill_ratio", "A tier's water level, from 0 to 1.", fills)
        flags = dict.fromkeys(tiers, 0) | dict.fromkeys(self.degraded, 1)
        yield _by_tier("degraded", "1 while a tier fails, or can't do all that is set.", flags)

    def _drives(self) -> Iterator[Metric]:
        drives = self.status.tiers["disk"].drives if "disk" in self.tiers_on else ()
        state = GaugeMetricFamily(
            "kvtier_drive_state", "1 for the state that a drive is in.", labels=["drive", "state"]
        )
        for drive, name in product(drives, get_args(DriveState)):
            state.add_metric([drive.path, name], drive.state == name)
        yield state
        for field, description in (
            ("used_bytes", "KV on one of the disk tier's drives, after compression."),
            ("capacity_bytes", "What that drive can hold."),
        ):
            family = GaugeMetricFamily(f"kvtier_drive_{field}", description, labels=["drive"])
            for drive in drives:
                family.add_metric([drive.path], getattr(drive, field))
            yield family

    def _counters(self) -> Iterator[Metric]:
        counters = self.status.counters
        # Each series starts at zero, or Prometheus would miss its first increase.
        known = {
            "tier": self.tiers_on,
            "reason": MISS_REASONS,
            "result": ("stored", *MATCH_REASONS),
            "source": ("engine", *self.tiers_on, "computed"),
            "computed_tokens.reason": REASONS,
            "basis": ("measured", "guessed"),
        }
        for key, description in COUNTERS.items():
            name, _, label = key.partition(".")
            if not label:
                yield CounterMetricFamily(f"kvtier_{name}", description, counters.get(name, 0))
                continue
            shown = name.replace("_microseconds", "_seconds")
            family = CounterMetricFamily(f"kvtier_{shown}", description, labels=[label])
            zeros = dict.fromkeys(known.get(key) or known[label], 0)
            for value, count in (zeros | labelled(counters, name)).items():
                family.add_metric([value], count if shown == name else count / 1e6)
            yield family


def _by_tier(name: str, description: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"kvtier_tier_{name}", description, labels=["tier"])
    for tier, value in values.items():
        family.add_metric([tier], value)
    return family
