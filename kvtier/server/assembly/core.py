"""Builds the sessions and the cache, and takes up what an earlier run left."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kvtier.cache import CacheManager
from kvtier.cache.calibration import Calibration
from kvtier.cache.recovery import recover
from kvtier.cache.tenants.quotas import Allowances
from kvtier.core.errors import Damaged, Error, StartupError
from kvtier.eventloop.periodic import Job
from kvtier.history import HistorySync, Namespaces, Sessions, UnsentQueue
from kvtier.history.database import Database
from kvtier.history.database.database import refusal
from kvtier.history.database.journal import Journal
from kvtier.history.database.state import StateTable
from kvtier.history.quota.limits import HistoryQuota
from kvtier.history.sync import Inventory
from kvtier.memory.key_filter import OwnedKeyFilter
from kvtier.server.assembly.tiers import Tiers, build_cache, open_disk, open_host, open_tiers
from kvtier.server.auth.tls import ServerTls
from kvtier.server.config.settings import Settings
from kvtier.server.fleet.joining import check_fleet
from kvtier.server.maintenance.upkeep import Upkeep
from kvtier.transfer import ChunkLocator, Leases, SessionLifecycle
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.transfer.session_refs import SessionRefs
from kvtier.transfer.trace import Trace
from kvtier.wire.deadline import Deadline
from kvtier.wire.security.watched import Watched

if TYPE_CHECKING:
    from kvtier.server.assembly.fleet import Fleet

_CATCH_UP_SECONDS = 5.0


class Core(NamedTuple):
    namespaces: Namespaces
    sessions: Sessions
    sync: HistorySync
    tiers: Tiers
    cache: CacheManager
    chunks: SessionChunks
    locator: ChunkLocator
    leases: Leases
    lifecycle: SessionLifecycle
    upkeep: Upkeep
    key_filter: OwnedKeyFilter | None
    fleet: "Fleet | None"
    jobs: list[Job]


async def build_core(
    settings: Settings,
    allowances: Allowances,
    tls: Watched[ServerTls] | None,
    cleanup: contextlib.ExitStack,
) -> Core:
    check_fleet(settings)
    # Histories come first: if they are damaged, nothing else is touched.
    database = Database(settings.data_dir / "sessions", settings.history_size, recover=False)
    journal = Journal(database)
    cleanup.callback(journal.close)
    try:
        return await _build(settings, journal, allowances, tls, cleanup)
    except Damaged as error:
        raise refusal(database.path, error) from None


async def _build(
    settings: Settings,
    journal: Journal,
    allowances: Allowances,
    tls: Watched[ServerTls] | None,
    cleanup: contextlib.ExitStack,
) -> Core:
    namespaces, store, refs = Namespaces(journal), StateTable(journal), SessionRefs()
    # The kernel clears the arena, and other processes read the drives' indexes, while this one
    # decrypts the sessions.
    host = open_host(settings)
    with ThreadPoolExecutor(1, "kvtier-disk-open") as thread:
        disk = thread.submit(open_disk, settings, namespaces)
        journal.recover()
    tiers, bucket = open_tiers(settings, host, disk.result()), None
    if settings.s3:
        # Late, because boto3 costs a daemon without S3 some 30 MiB and a second.
        from kvtier.server.assembly.bucket import BucketLink

        bucket = BucketLink(settings, settings.s3, store, namespaces, allowances, tls, cleanup)
    # What a bucket or a peer holds is known only by asking, so with them no miss is sure.
    key_filter = None if bucket else cleanup.enter_context(contextlib.closing(OwnedKeyFilter()))
    cache = build_cache(
        settings, tiers, bucket, store, namespaces, allowances, refs, key_filter, cleanup
    )
    leases = Leases(cache.host, cache.gpus)
    chunks = SessionChunks(cache, namespaces, refs, leases)
    quota = HistoryQuota(
        # Until the disk has been measured, which is before the daemon listens.
        settings.history_size or journal.database.map_bytes // 2,
        partial(_history_quota, allowances),
        follows_disk=settings.history_size is None,
    )
    unsent = UnsentQueue(bucket.identity if bucket else "", settings.history_ttl)
    ahead_seconds = bucket.clock.ahead_seconds if bucket else lambda: 0.0
    sessions = Sessions(
        journal, quota, unsent, chunks, settings.replaced_ttl, key_filter, ahead_seconds
    )
    remote = bucket.share(sessions, cache, chunks) if bucket else None
    sync = remote.sync if remote else HistorySync(sessions, Inventory())
    locator = remote.locator if remote else ChunkLocator()
    may_shorten = settings.ladder.cap_context is not None
    lifecycle = SessionLifecycle(sync, namespaces, cache, chunks, locator, may_shorten)
    calibration = Calibration(store, cache.costs, cache.placement.policy)
    trace = Trace(settings.trace_file) if settings.trace_file else None
    upkeep = Upkeep(sync, cache, leases, lifecycle, calibration, trace)

    calibration.recover()
    await _recover(namespaces, sessions, cache, chunks)
    _ = cache.host.arena  # It has been in the making since the tiers were opened.
    try:
        deadline = Deadline.after(_CATCH_UP_SECONDS)
        for start in remote.starts if remote else ():
            await start(deadline)
    except Error as error:
        raise StartupError(str(error)) from None
    jobs = upkeep.jobs(settings.kv_ttl, settings.history_ttl) + (remote.jobs if remote else [])
    fleet = remote.fleet if remote else None
    return Core(
        namespaces,
        sessions,
        sync,
        tiers,
        cache,
        chunks,
        locator,
        leases,
        lifecycle,
        upkeep,
        key_filter,
        fleet,
        jobs,
    )


async def _recover(
    namespaces: Namespaces, sessions: Sessions, cache: CacheManager, chunks: SessionChunks
) -> None:
    used = recover(cache.placement, cache.backends, namespaces.holds_live_kv)
    for record in sessions.recover():
        used.update(chain.namespace for chain in record.chains)
        chunks.recover(record)
    await namespaces.keep_only(used)
    for namespace in (known := list(filter(None, map(namespaces.get, used)))):
        cache.bind(namespace)
    await chunks.drop_orphans(known)


def _history_quota(allowances: Allowances, tenant: str) -> float:
    quotas = allowances.of(tenant).quotas if allowances.has_plans else {}
    return quotas.get("history", math.inf)
