"""Builds the store that the settings describe."""

import contextlib
import logging
import math
import shutil
from typing import NamedTuple

from kvtier.cache.backends import Backing, WriteLimit
from kvtier.cache.manager import CacheManager, MakeBacking
from kvtier.core.errors import Error, StartupError
from kvtier.history.database import Damaged, Database
from kvtier.history.journal import Journal
from kvtier.history.namespaces import Namespaces
from kvtier.memory.gpu.device import DeviceError
from kvtier.memory.gpu.devices import device_uuids
from kvtier.policy.budget import DRIVE_WRITES_PER_DAY, WriteBudget
from kvtier.policy.costs import Costs
from kvtier.policy.factory import make_policy
from kvtier.policy.index import Chunk
from kvtier.server.config.settings import Settings
from kvtier.server.fleet.joining import check_fleet, make_fleet
from kvtier.tiers.base import Tier
from kvtier.tiers.disk import DiskTier
from kvtier.tiers.gpu import GpuTier
from kvtier.tiers.host import HostTier
from kvtier.transfer.lifecycle import Store
from kvtier.transfer.trace import Trace
from kvtier.wire.deadline import Deadline

log = logging.getLogger(__name__)

# With the host tier off, chunks still pass through this much host memory.
_STAGING_BYTES = 256 * 2**20
_CATCH_UP_SECONDS = 5.0


class Assembly(NamedTuple):
    store: Store
    tiers_off: dict[str, str]
    """The reason for each tier that is off."""


async def assemble(settings: Settings, cleanup: contextlib.ExitStack) -> Assembly:
    check_fleet(settings)
    # Histories come first: if they are damaged, nothing else is touched.
    database = Database(settings.data_dir / "sessions", settings.history_size)
    # Until the disk has been measured, which is before the daemon listens.
    history_bytes = settings.history_size or database.map_bytes // 2
    journal = Journal(database)
    cleanup.callback(journal.close)
    try:
        namespaces = Namespaces(journal)
        mover, tiers_off, gpu_notes = _open_tiers(settings, journal, namespaces, cleanup)
        cleanup.callback(mover.close)
        _limit_writes(settings, mover, journal)
        store = Store(journal, namespaces, mover, history_bytes)
        store.policy_name, store.gpu_notes = settings.policy, gpu_notes
        if settings.tokens_file or settings.tls_client_roles:
            # Without either there is one tenant.
            mover.share_leases()
            store.leases.shares = mover.host.lease_shares
        store.trace = Trace(settings.trace_file) if settings.trace_file else None
        if settings.s3:
            _share(store, settings)
        cleanup.callback(store.elsewhere.close)
        await store.recover()
    except Damaged as error:
        raise database.refusal(error) from None
    _ = mover.arena  # It has been in the making since the tiers were opened.
    try:
        await store.elsewhere.start(Deadline.after(_CATCH_UP_SECONDS))
    except Error as error:
        raise StartupError(str(error)) from None
    return Assembly(store, tiers_off)


def _open_tiers(
    settings: Settings, journal: Journal, namespaces: Namespaces, cleanup: contextlib.ExitStack
) -> tuple[CacheManager, dict[str, str], list[str]]:
    tiers_off = {}
    slower: list[tuple[Tier, MakeBacking]] = []
    if settings.disk_size:
        disk = DiskTier(
            settings.data_dir / "kv",
            settings.disk_size,
            compression=settings.disk_compression,
            specs=namespaces.spec,
        )
        slower.append((disk, Backing))
    else:
        tiers_off["disk"] = "off: disk_size is 0"
    if settings.s3:
        slower.append(_open_s3(settings, settings.s3, namespaces, cleanup))
    else:
        tiers_off["s3"] = "off: s3 is not set"
    host_keeps = settings.host_memory > 0
    if not host_keeps:
        tiers_off["host"] = "off: host_memory is 0"
    host = HostTier(
        settings.host_memory or (_STAGING_BYTES if slower or settings.gpu_memory else 0)
    )
    gpus, gpu_notes = _open_gpus(settings.gpu_memory, host)
    if not gpus:
        tiers_off["gpu"] = "off: " + "; ".join(gpu_notes)
    costs = Costs(settings.gpu_profile)
    mover = CacheManager(
        gpus,
        host,
        slower,
        lambda tiers: make_policy(settings.policy, tiers, costs, settings.policy_settings),
        costs,
        journal,
        write_delay_seconds=settings.write_delay if host_keeps else 0.0,
        host_keeps=host_keeps or not slower,
        has_peers=settings.directory is not None,
    )
    # Where nothing lies below the host tier, each newcomer there costs another chunk for good.
    mover.host.is_selective = settings.policy == "learned" and not (slower or gpus)

    def tenant_of(chunk: Chunk) -> str:
        namespace = namespaces.get(chunk.info.namespace)
        return namespace.tenant if namespace else ""

    mover.placement.tenant_of = tenant_of
    return mover, tiers_off, gpu_notes


def _limit_writes(settings: Settings, mover: CacheManager, journal: Journal) -> None:
    per_day = settings.disk_writes_per_day
    if not settings.disk_size or per_day == math.inf:
        return
    if per_day is None:
        # A drive spreads its wear over all of itself, however small the tier is.
        # Some network and FUSE file systems give their size as 0.
        drive_bytes = shutil.disk_usage(settings.data_dir / "kv").total
        per_day = DRIVE_WRITES_PER_DAY * (drive_bytes or settings.disk_size)
    disk = mover.backings[0]
    disk.limit = WriteLimit(WriteBudget(per_day), disk.state, mover, journal)


def _open_gpus(size_bytes: int, host: HostTier) -> tuple[list[GpuTier], list[str]]:
    """A pool on each GPU that can have one, and the reasons for those that have none."""
    if not size_bytes:
        return [], ["gpu_memory is 0"]
    gpus, notes = [], []
    try:
        uuids = device_uuids()
    except DeviceError as error:
        uuids, notes = [], [str(error)]
    for uuid in uuids:
        try:
            gpus.append(GpuTier(uuid, size_bytes, host.arena))
        except DeviceError as error:
            notes.append(str(error))
    for note in notes:
        log.warning("the host tier serves in place of a gpu pool: %s", note)
    return gpus, notes


# These two import late, because boto3 costs a daemon without S3 some 30 MiB and a second.


def _open_s3(
    settings: Settings, url: str, namespaces: Namespaces, cleanup: contextlib.ExitStack
) -> tuple[Tier, MakeBacking]:
    from kvtier.remote.s3.chunks import SharedBacking
    from kvtier.tiers.bucket import Bucket
    from kvtier.tiers.s3 import S3Tier

    bucket = Bucket(url, settings.s3_endpoint)
    cleanup.callback(bucket.close)
    bucket.check()
    tier = S3Tier(
        bucket, settings.s3_size, compression=settings.s3_compression, specs=namespaces.spec
    )
    return tier, SharedBacking


def _share(store: Store, settings: Settings) -> None:
    from kvtier.remote.s3.chunks import SharedBacking
    from kvtier.remote.s3.sharing import Sharing

    backing = next(one for one in store.mover.backings if isinstance(one, SharedBacking))
    if settings.directory is None:
        store.elsewhere = Sharing(store, backing, settings.lifetimes, settings.s3_poll)
    else:
        store.elsewhere = make_fleet(store, backing, settings)
