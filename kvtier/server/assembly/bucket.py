"""The parts of a daemon that has a bucket."""

import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kvtier.cache import PEER, CacheManager, ChunkSource, StateStore
from kvtier.cache.backends.write_queue import WriteQueue
from kvtier.cache.tenants.quotas import Allowances
from kvtier.core.errors import Unavailable
from kvtier.eventloop.periodic import Job, every
from kvtier.history import Namespaces, Sessions
from kvtier.policy.index import TierState
from kvtier.policy.placement import PlacementIndex
from kvtier.remote.histories.consistency import EventualConsistency, Puller
from kvtier.remote.histories.delete_log import NOTICE_SECONDS, DeleteLog
from kvtier.remote.histories.eviction import HistoryEvictor
from kvtier.remote.histories.inventory import BucketInventory
from kvtier.remote.histories.migration import DeleteMigration
from kvtier.remote.histories.outbox import Outbox
from kvtier.remote.histories.replicator import HistoryReplicator
from kvtier.remote.histories.sync import BucketSync
from kvtier.remote.s3.backend import S3Backend
from kvtier.remote.s3.calls import BucketCalls
from kvtier.remote.s3.epochs import EpochSync
from kvtier.remote.s3.locator import BucketLocator, listing_seconds
from kvtier.remote.s3.state import BucketState
from kvtier.remote.s3.upload_mark import UploadMark
from kvtier.server.auth.tls import ServerTls
from kvtier.server.config.settings import Settings
from kvtier.tiers.bucket import Bucket
from kvtier.tiers.s3 import S3Tier
from kvtier.tiers.s3.tier import Collected
from kvtier.transfer import ChunkLocator
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.wire.deadline import Deadline
from kvtier.wire.security.watched import Watched

if TYPE_CHECKING:
    from kvtier.server.assembly.fleet import Fleet

_STATE_SECONDS = 10.0


class RemoteParts(NamedTuple):
    sync: BucketSync
    locator: ChunkLocator
    starts: list[Callable[[Deadline], Awaitable[None]]]
    """They catch up, before the daemon serves, with what happened while it was away."""
    jobs: list[Job]
    fleet: "Fleet | None" = None


class BucketLink:
    """`open` gives what the cache is built on, and `share` what is built on the cache."""

    def __init__(
        self,
        settings: Settings,
        url: str,
        store: StateStore,
        namespaces: Namespaces,
        allowances: Allowances,
        tls: Watched[ServerTls] | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        bucket = cleanup.enter_context(contextlib.closing(Bucket(url, settings.s3_endpoint)))
        bucket.check()
        self.identity, self.clock = bucket.identity, bucket.clock
        self.capacities = [("s3", settings.s3_size)]
        self._settings = settings
        self._namespaces = namespaces
        self._allowances = allowances
        self._mark = UploadMark(store)
        self._calls = cleanup.enter_context(contextlib.closing(BucketCalls(bucket)))
        self._tier = S3Tier(
            bucket, settings.s3_size, compression=settings.s3_compression, specs=namespaces.spec
        )
        self._fleet = None
        if settings.directory is not None:
            # Late, so that a single daemon needs no valkey package.
            from kvtier.server.assembly.fleet import FleetLink

            self._fleet = FleetLink(settings, tls, cleanup)
            self.capacities.insert(0, (PEER, 0))

    def open(
        self,
        queue: WriteQueue,
        peers: TierState | None,
        placement: PlacementIndex,
        counters: Counter[str],
    ) -> tuple[S3Backend, list[ChunkSource]]:
        backend = S3Backend(
            self._tier, queue, placement, counters, self._calls, self._mark, self._collection
        )
        if self._fleet is None or peers is None:
            return backend, []
        return backend, [self._fleet.open(peers, placement, counters, backend)]

    def _collection(self) -> Callable[[], Collected]:
        quota_of = self._quota_of if self._allowances.has_plans else None
        ttl_seconds = self._settings.kv_ttl
        return partial(
            self._tier.collect,
            *(time.time(), ttl_seconds, self._namespaces.retired(), quota_of),
            period_seconds=listing_seconds(ttl_seconds),
            most_ranges=1,
        )

    def _quota_of(self, namespace: bytes) -> tuple[str, int] | None:
        tenant = self._namespaces.tenant(namespace)
        size_bytes = self._allowances.of(tenant).quotas.get("s3") if tenant else None
        return None if size_bytes is None else (tenant, size_bytes)

    def share(self, sessions: Sessions, cache: CacheManager, chunks: SessionChunks) -> RemoteParts:
        settings, calls, namespaces = self._settings, self._calls, self._namespaces
        poll_seconds, ttl_seconds = settings.s3_poll, settings.history_ttl
        grace_seconds = poll_seconds + (settings.s3_grace or float("inf"))
        state = BucketState(sessions.journal, calls.bucket, grace_seconds)
        writer, counters, is_fleet = state.record.writer, cache.counters, self._fleet is not None
        histories = HistoryReplicator(
            sessions, namespaces, chunks, counters, calls, writer, ttl_seconds, is_fleet=is_fleet
        )
        epochs = EpochSync(namespaces, chunks, calls, state)
        delete_log = DeleteLog(sessions.database, calls, histories, state)
        puller = Puller(calls, state, histories, delete_log, epochs)
        outbox = Outbox(sessions, histories, delete_log)
        evictor = HistoryEvictor(sessions, histories, outbox, calls, counters)
        inventory = BucketInventory(calls, histories.heads, writer, ttl_seconds)
        (backend,) = (one for one in cache.backends if isinstance(one, S3Backend))
        locator = BucketLocator(calls, state, epochs, backend, namespaces, cache, settings.kv_ttl)
        eventual = EventualConsistency(calls, puller, outbox, poll_seconds)
        make_sync = partial(BucketSync, sessions, inventory, puller, outbox, evictor)

        async def start(deadline: Deadline) -> None:
            await state.write()
            if not self._mark.is_stored:
                await self._mark.move(self._mark.at)
            with contextlib.suppress(Unavailable):
                await calls.need(puller.catch_up(), deadline)

        jobs = [
            outbox.run,
            every(poll_seconds, delete_log.poll),
            every(NOTICE_SECONDS / 4, delete_log.merge_if_due, lambda: delete_log.may_have_spool),
            every(poll_seconds, epochs.sync),
            every(_STATE_SECONDS, state.write),
            every(1.0, delete_log.recheck),
            every(1.0, evictor.evict_if_due),
            every(1.0, DeleteMigration(calls, histories.heads, delete_log).resume),
            every(min(1.0, poll_seconds), locator.collect_if_due),
        ]
        alone = RemoteParts(make_sync(eventual), locator, [start], jobs)
        if self._fleet is None:
            return alone
        return self._fleet.join(alone, make_sync, eventual, locator, chunks)
