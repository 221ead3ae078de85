"""Opens the tiers, and builds the cache over them."""

import asyncio
import contextlib
import logging
import math
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvtier.cache import PEER, Backend, CacheManager, ChunkSource, StateStore
from kvtier.cache.backends.delete_log import PendingDeleteLog
from kvtier.cache.backends.delete_queue import DeleteQueue
from kvtier.cache.backends.disk import DiskBackend
from kvtier.cache.backends.write_back import WriteBack
from kvtier.cache.backends.write_limit import WriteLimit
from kvtier.cache.backends.write_queue import WriteQueue
from kvtier.cache.gpu import GpuCopier, GpuPool
from kvtier.cache.loader import ChunkLoader
from kvtier.cache.pool import HostPool
from kvtier.cache.tenants.activity import TenantActivity
from kvtier.cache.tenants.lease_shares import LeaseShares
from kvtier.cache.tenants.quotas import Allowances, TierQuotas
from kvtier.core.presence import Presence
from kvtier.core.units import format_size
from kvtier.eventloop.wait_queue import TenantWaitQueues
from kvtier.history import Namespaces
from kvtier.memory.gpu.device import DeviceError
from kvtier.memory.gpu.devices import device_uuids
from kvtier.policy.budget import DRIVE_WRITES_PER_DAY, WriteBudget
from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.factory import make_policy
from kvtier.policy.index import Chunk, TierState, make_tier_states
from kvtier.policy.placement import PlacementIndex
from kvtier.server.assembly.upgrade import migrate_disk
from kvtier.server.config.settings import Settings
from kvtier.tiers.disk import DiskTier, migration
from kvtier.tiers.gpu import GpuTier
from kvtier.tiers.host import HostTier
from kvtier.transfer.session_refs import SessionRefs

if TYPE_CHECKING:
    from kvtier.server.assembly.bucket import BucketLink

log = logging.getLogger(__name__)

# With the host tier off, chunks still pass through this much host memory.
_STAGING_BYTES = 256 * 2**20
# Each batch on a disk costs several syncs, during which a fast device idles.
_BATCH_BYTES = {"disk": 128 * 2**20, "s3": 64 * 2**20}
_MAX_QUEUED_DELETES = {"s3": 2**17}


class Tiers(NamedTuple):
    """Each pool comes with the queues that it wakes when pages come free."""

    gpus: list[tuple[GpuTier, TenantWaitQueues]]
    host: tuple[HostTier, TenantWaitQueues]
    disk: DiskTier | None
    gpu_notes: list[str]
    """Why some GPUs have no pool."""
    off: dict[str, str]
    """The reason for each tier that is off."""


def open_host(settings: Settings) -> tuple[HostTier, TenantWaitQueues]:
    waiters, is_staged = (
        TenantWaitQueues(),
        settings.disk_size or settings.s3 or settings.gpu_memory,
    )
    size_bytes = settings.host_memory or (_STAGING_BYTES if is_staged else 0)
    return HostTier(size_bytes, waiters.wake, settings.huge_pages), waiters


def open_disk(settings: Settings, namespaces: Namespaces) -> DiskTier | None:
    if not settings.disk_size:
        return None
    migration.prepare(settings.data_dir / "kv")
    return DiskTier(
        settings.drives,
        settings.disk_size,
        compression=settings.disk_compression,
        specs=namespaces.spec,
        roster=settings.data_dir / "drives.json",
    )


def open_tiers(
    settings: Settings, host: tuple[HostTier, TenantWaitQueues], disk: DiskTier | None
) -> Tiers:
    if disk:
        migrate_disk(settings.data_dir / "kv", disk)
        if settings.disk_dirs:
            _check_drives(settings, disk.paths)
    gpus, gpu_notes = _open_gpus(settings.gpu_memory, host[0])
    reasons = (
        ("disk", disk, "disk_size is 0"),
        ("s3", settings.s3, "s3 is not set"),
        ("host", settings.host_memory, "host_memory is 0"),
        ("gpu", gpus, "; ".join(gpu_notes)),
    )
    off = {name: f"off: {reason}" for name, is_on, reason in reasons if not is_on}
    return Tiers(gpus, host, disk, gpu_notes, off)


def _check_drives(settings: Settings, paths: list[Path]) -> None:
    """Warn of `disk_dirs` that can't be what the operator meant."""
    default = settings.data_dir / "kv"
    if any(default.glob("extents.*")) and default.resolve() not in map(Path.resolve, paths):
        log.warning("%s holds KV but is not in disk_dirs; add it there, or delete it", default)
    for path in paths:
        if path.stat().st_dev == Path("/").stat().st_dev and path != default:
            log.warning("%s lies on the root file system; is its drive mounted?", path)
        elif 0 < (total_bytes := shutil.disk_usage(path).total) < settings.disk_size:
            log.warning("%s has only %s, less than disk_size", path, format_size(total_bytes))


def _open_gpus(
    size_bytes: int, host: HostTier
) -> tuple[list[tuple[GpuTier, TenantWaitQueues]], list[str]]:
    if not size_bytes:
        return [], ["gpu_memory is 0"]
    gpus, notes = [], []
    try:
        uuids = device_uuids()
    except DeviceError as error:
        uuids, notes = [], [str(error)]
    for uuid in uuids:
        waiters = TenantWaitQueues()
        try:
            gpus.append((GpuTier(uuid, size_bytes, host.arena, waiters.wake), waiters))
        except DeviceError as error:
            notes.append(str(error))
    for note in notes:
        log.warning("the host tier serves in place of a gpu pool: %s", note)
    return gpus, notes


def build_cache(
    settings: Settings,
    tiers: Tiers,
    bucket: "BucketLink | None",
    store: StateStore,
    namespaces: Namespaces,
    allowances: Allowances,
    refs: SessionRefs,
    presence: Presence | None,
    cleanup: contextlib.ExitStack,
) -> CacheManager:
    host_tier, host_waiters = tiers.host
    local = [*(gpu for gpu, _ in tiers.gpus), host_tier, tiers.disk]
    capacities = [(tier.name, tier.capacity_bytes) for tier in local if tier]
    states = make_tier_states(capacities + (bucket.capacities if bucket else []))
    named = {state.name: state for state in states}
    queues = {
        name: _write_queue(settings, named[name], tiers, store)
        for name in ("disk", "s3")
        if name in named
    }
    below, counters, costs = [*queues.values()], Counter[str](), Costs(settings.gpu_profile)
    placement = PlacementIndex(
        states,
        make_policy(settings.policy, states, costs, settings.policy_settings),
        lambda chunk: namespaces.tenant(chunk.info.namespace),
        [refs.lost, *(queue.cancel for queue in below)],
        {named["disk"]: budget} if (budget := _write_budget(settings, tiers.disk)) else {},
        presence,
    )

    copiers = [GpuCopier(gpu, states[at], placement) for at, (gpu, _) in enumerate(tiers.gpus)]
    backends: list[Backend] = []
    if tiers.disk:
        most_bytes = _max_batch_bytes(tiers)
        backends.append(DiskBackend(tiers.disk, most_bytes, queues["disk"], placement, counters))
    sources: list[ChunkSource] = [*copiers, *backends]
    if bucket:
        s3, peers = bucket.open(queues["s3"], named.get(PEER), placement, counters)
        backends.append(s3)
        sources += [*peers, s3]
    for close in (*(one.close for one in copiers), *(one.close for one in backends)):
        cleanup.callback(close)

    activity = TenantActivity()

    def shares(state: TierState) -> LeaseShares | None:
        has_tenants = settings.tokens_file or settings.tls_client_roles
        return LeaseShares(state.capacity_bytes, activity) if has_tenants else None

    host = HostPool(
        host_tier,
        named["host"],
        host_waiters,
        placement,
        counters,
        below,
        shares(named["host"]),
        # Where nothing lies below the host tier, each newcomer there costs another chunk for good.
        is_selective=settings.policy == "learned" and len(states) == 1,
        keeps_chunks=settings.host_memory > 0 or not below,
    )
    loader = ChunkLoader(host, sources, below)
    gpus = [
        GpuPool(gpu, one.state, waiters, placement, counters, below, shares(one.state), one, loader)
        for one, (gpu, waiters) in zip(copiers, tiers.gpus, strict=True)
    ]

    def on_settled(chunks: Iterable[Chunk]) -> None:
        host.release_written(chunks)
        for pool in (*gpus, host):
            pool.waiters.wake()

    limits = {tier: WriteLimit(tier, placement, counters, store) for tier in placement.budgets}
    writers = [
        WriteBack(one, loader, placement, costs, counters, limits.get(one.state), on_settled)
        for one in backends
    ]
    own = [one for one in backends if not one.is_shared]
    quotas = TierQuotas(placement, [*gpus, host, *own], activity, allowances)
    return CacheManager(placement, costs, counters, host, gpus, writers, sources, loader, quotas)


def _max_batch_bytes(tiers: Tiers) -> int:
    """A batch pins its pages."""
    return tiers.host[0].capacity_bytes // 4


def _write_queue(
    settings: Settings, tier: TierState, tiers: Tiers, store: StateStore
) -> WriteQueue:
    name, has_work = tier.name, asyncio.Event()
    log = PendingDeleteLog(store, name)
    deletes = DeleteQueue(name, log, has_work.set, _MAX_QUEUED_DELETES.get(name))
    drives = len(tiers.disk.paths) if tiers.disk and name == "disk" else 1
    batch_bytes = min(_BATCH_BYTES[name] * drives, _max_batch_bytes(tiers))
    if name == "s3":
        # A collection frees a tenth of the quota, and a batch must fit into that.
        batch_bytes = min(batch_bytes, tier.capacity_bytes // 16)
    delay_seconds = settings.write_delay if settings.host_memory else 0.0
    return WriteQueue(tier, deletes, has_work, delay_seconds, batch_bytes)


def _write_budget(settings: Settings, disk: DiskTier | None) -> WriteBudget | None:
    """One for all drives, over which writes are spread evenly."""
    per_day = settings.disk_writes_per_day
    if disk is None or per_day == math.inf:
        return None
    if per_day is not None:
        return WriteBudget(per_day * len(disk.paths))
    # A drive spreads its wear over all of itself, however small the tier is.
    # Some network and FUSE file systems give their size as 0.
    sizes = {
        path.stat().st_dev: shutil.disk_usage(path).total or settings.disk_size
        for path in disk.paths
    }
    return WriteBudget(DRIVE_WRITES_PER_DAY * sum(sizes.values()))
