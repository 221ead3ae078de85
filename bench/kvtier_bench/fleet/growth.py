"""What a node asks of S3 as the fleet grows: for others' deletes, at its start, and at the quota.

Each node reaches SeaweedFS through a relay of its own, which counts its calls and holds each back
for a round trip. One more node does nothing, so its calls are all on the others' account.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import kvtier
from kvtier.core.spec import block_bytes
from kvtier.tiers.bucket import Bucket
from kvtier.tiers.s3.objects import CHUNKS, PLACE_BYTES, name
from kvtier_bench.daemon import Daemon, launch
from kvtier_bench.errors import require
from kvtier_bench.fleet.rig import Rig
from kvtier_bench.geometries import TINY
from kvtier_bench.s3_relay import Relay
from kvtier_bench.s3_server import BUCKET, seaweedfs_process, use_dummy_keys
from kvtier_bench.worker import Worker

ROUND_TRIP_SECONDS = 0.05
_DELETERS_PER_NODE = 2
_OLD_CHUNKS_PER_SESSION = 150
_QUOTA_BYTES, _CONTEXT_TOKENS = 8 * 2**20, 1024
_SETTLE_SECONDS = 5.0


class _Node(NamedTuple):
    daemon: Daemon
    relay: Relay
    cache: kvtier.Cache

    def listings(self) -> int:
        """Pages of chunks."""
        paths = (path.replace("%2F", "/") for _, path in self.relay.requests)
        return sum("list-type" in path and CHUNKS in path for path in paths)


def run(rig: Rig, counts: Sequence[int], sessions: int) -> list[dict[str, Any]]:
    rows = []
    with seaweedfs_process(BUCKET, use_dummy_keys()) as endpoint:
        for count in counts:
            rig.progress(f"growth: {count} nodes")
            url = f"s3://{BUCKET}/{uuid.uuid4().hex}"
            with contextlib.closing(Bucket(url, endpoint)) as bucket:
                _fill(bucket, sessions * _OLD_CHUNKS_PER_SESSION)
                with _nodes(rig, count + 1, url, endpoint) as (idle, *nodes):
                    time.sleep(_SETTLE_SECONDS)
                    row: dict[str, Any] = {"case": f"{count} nodes"}
                    pages = sum(node.listings() for node in (idle, *nodes))
                    row |= {"pages_listed_at_start": float(pages)} | _deletes(idle, nodes, sessions)
                    rows.append(row | _quota(bucket, nodes, sessions))
    return rows


def _fill(bucket: Bucket, count: int) -> None:
    """With tiny objects that have the names of one namespace's chunks."""
    names = [name(os.urandom(PLACE_BYTES // 2).rjust(PLACE_BYTES, b"\0")) for _ in range(count)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda key: bucket.put(key, b"kv"), names))


@contextlib.contextmanager
def _nodes(rig: Rig, count: int, url: str, endpoint: str) -> Iterator[list[_Node]]:
    settings = {"s3": url, "s3_size": _QUOTA_BYTES, "s3_compression": "off", "directory": rig.url}
    settings |= {"host_memory": "64MiB", "disk_size": 0, "write_delay": 0}
    with contextlib.ExitStack() as cleanup:
        nodes = []
        for _ in range(count):
            relay = cleanup.enter_context(contextlib.closing(Relay(endpoint, ROUND_TRIP_SECONDS)))
            daemon = cleanup.enter_context(
                launch(rig.folder, s3_endpoint=relay.endpoint, **settings)
            )
            nodes.append(_Node(daemon, relay, cleanup.enter_context(daemon.client()).cache(TINY)))
        yield nodes


def _deletes(idle: _Node, nodes: list[_Node], sessions: int) -> dict[str, float]:
    """Each caller deletes its sessions one after another."""
    callers = [
        (node.cache, [uuid.uuid4().hex for _ in range(sessions)])
        for node in nodes * _DELETERS_PER_NODE
    ]

    def save(cache: kvtier.Cache, names: list[str]) -> None:
        for session in names:
            cache.save(session, [1, 2, 3])

    def delete(cache: kvtier.Cache, names: list[str]) -> None:
        for session in names:
            with contextlib.suppress(kvtier.Unavailable):
                require(cache.delete(session), "a session was gone before its delete")

    with ThreadPoolExecutor(len(callers)) as threads:
        list(threads.map(save, *zip(*callers, strict=True)))
        before = [len(node.relay.requests) for node in (idle, *nodes)]
        began_at = time.monotonic()
        list(threads.map(delete, *zip(*callers, strict=True)))
    while any(node.daemon.status().history.s3_pending for node in nodes):
        time.sleep(0.05)
    seconds, deletes = time.monotonic() - began_at, sessions * len(callers)
    calls = sum(len(node.relay.requests) for node in nodes) - sum(before[1:])
    # The idle node may have fallen behind.
    idle.daemon.flush()
    return {
        "deletes_per_second": deletes / seconds,
        "calls_per_delete": calls / deletes,
        "idle_node_calls_per_second": (len(idle.relay.requests) - before[0]) / seconds,
    }


def _quota(bucket: Bucket, nodes: list[_Node], sessions: int) -> dict[str, float]:
    """All nodes save at once. The bucket is listed meanwhile, and mostly fits on a page."""
    bucket.delete([item.key for item in bucket.list(CHUNKS)])
    listings, most_bytes = sum(node.listings() for node in nodes), 0

    def save(node: _Node) -> int:
        worker = Worker(node.cache, _CONTEXT_TOKENS)
        for _ in range(sessions):
            worker.save(worker.fresh())
            with contextlib.suppress(kvtier.Unavailable):
                node.daemon.flush()
        return node.daemon.counters()["written_bytes.s3"]

    with ThreadPoolExecutor(len(nodes)) as threads:
        saving = [threads.submit(save, node) for node in nodes]
        while wait(saving, 0.2).not_done:
            most_bytes = max(most_bytes, sum(item.size_bytes for item in bucket.list(CHUNKS)))
    offered_bytes = len(nodes) * sessions * _CONTEXT_TOKENS * block_bytes(TINY)
    return {
        "peak_of_quota": most_bytes / _QUOTA_BYTES,
        "uploaded_share": sum(one.result() for one in saving) / offered_bytes,
        "pages_listed_at_quota": float(sum(node.listings() for node in nodes) - listings),
    }
