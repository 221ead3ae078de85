"""Builds the daemon, up to listeners that serve."""

import asyncio
import contextlib
import os
import signal
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import prometheus_client

from kvtier.core.errors import Unavailable
from kvtier.eventloop.periodic import REST_SECONDS, Job, every
from kvtier.history import Sessions
from kvtier.history.quota.space import HistorySpace
from kvtier.remote.fleet.estimates import Estimator
from kvtier.server.admission.admission_service import AdmissionService
from kvtier.server.admission.capacity_service import CapacityService
from kvtier.server.admission.controller import TICK_SECONDS, keep_ticking, resume_admission
from kvtier.server.admission.state import StateFile
from kvtier.server.admission.tenants import PlanAllowances, QuotaEnforcer
from kvtier.server.admission.tickets import TicketRegistry
from kvtier.server.assembly.core import Core, build_core
from kvtier.server.auth.access import Access
from kvtier.server.config.settings import Settings
from kvtier.server.events.service import EventsService
from kvtier.server.fleet.alone import AloneService
from kvtier.server.maintenance import garbage, heap
from kvtier.server.maintenance.catalog import Catalog
from kvtier.server.maintenance.deleting import BulkDeleter
from kvtier.server.maintenance.verify import verify
from kvtier.server.monitoring.delays import Delays
from kvtier.server.monitoring.page import http_routes
from kvtier.server.monitoring.service import WatchService
from kvtier.server.monitoring.status import StatusReporter
from kvtier.server.monitoring.systemd import notify
from kvtier.server.monitoring.timings import Timings
from kvtier.server.net.endpoints import Endpoints
from kvtier.server.net.misses import FilterServer
from kvtier.server.net.workers import WorkerRegistry
from kvtier.server.requests.outcomes_service import OutcomesService
from kvtier.server.requests.recent import RecentLog
from kvtier.server.requests.requests_service import RequestsService
from kvtier.server.requests.writer import LogWriter
from kvtier.server.rpc.admin_service import AdminService
from kvtier.server.rpc.cache_service import CacheService
from kvtier.server.rpc.pages_service import PagesService
from kvtier.server.rpc.ranks_service import RanksService
from kvtier.server.rpc.transfer_service import TransferService
from kvtier.tiers.disk import DiskTier
from kvtier.transfer import PageTransfers, Restores, Saves
from kvtier.transfer.hybrid import HybridPlanner
from kvtier.transfer.shared import SharedJobs
from kvtier.transfer.uses import UseRecorder
from kvtier.wire.address import Address

_REMEMBERED_FALLBACKS = 16
_EXPIRY_SECONDS = 60.0


class Daemon(NamedTuple):
    core: Core
    endpoints: Endpoints
    addresses: list[str]
    """Where it listens, each with the port that it got."""
    jobs: list[Job]
    on_stop: list[Callable[[], Awaitable[None]]]
    """Called at a shutdown, while the daemon still listens."""


async def build_daemon(
    settings: Settings,
    reread_settings: Callable[[], Settings],
    addresses: Sequence[Address],
    access: Access,
    cleanup: contextlib.ExitStack,
) -> Daemon:
    # They would add a series beside every counter and histogram, and nothing reads them.
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    metrics = prometheus_client.CollectorRegistry()
    registry, gate_file = TicketRegistry(settings.ticket_timeout), StateFile(settings.data_dir)
    admission = resume_admission(settings.rules, registry, gate_file, metrics)
    allowances = PlanAllowances(admission)
    with garbage.long_lived():
        core = await build_core(settings, allowances, access.tls, cleanup)
    sync, cache, tiers, quota = core.sync, core.cache, core.tiers, core.sessions.quota

    enforcer = QuotaEnforcer(allowances, cache.quotas)
    tickets = AdmissionService(admission, registry, sync, access)
    capacity = CapacityService(
        settings, reread_settings, access, admission, registry, enforcer, quota, gate_file
    )
    hung_up = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)

    fallbacks = deque[str](maxlen=_REMEMBERED_FALLBACKS)
    workers = WorkerRegistry(
        core.leases, cache.host.tier, cache.counters, access, settings.lease_timeout
    )
    reporter = StatusReporter(
        sync,
        core.namespaces,
        cache,
        core.leases,
        settings.policy,
        tiers.off,
        tiers.gpu_notes,
        fallbacks,
        tiers.disk,
        workers.ring_bytes,
    )
    recent = RecentLog(settings.recent_memory, core.namespaces)
    watch = WatchService(reporter, cache.counters, quota, metrics, recent, settings.gpu_memory > 0)
    core.sessions.on_deleted += recent.forget_session, watch.timings.forget_session
    jobs: list[Job] = [
        *core.jobs,
        cache.host.tier.grow,
        *access.jobs(),
        await _watch_history_space(settings, core.sessions, tiers.disk, access),
        partial(keep_ticking, admission, tickets, gate_file.state.models),
        # Without plans there are no quotas, and the ladder is off while admission rests.
        every(
            TICK_SECONDS,
            enforcer.maintain,
            lambda: allowances.has_plans or not admission.is_at_rest,
        ),
        every(REST_SECONDS, partial(gate_file.keep, admission)),
        partial(capacity.reload_on, hung_up),
        workers.watch,
        watch.keep_reading,
        every(_EXPIRY_SECONDS, recent.expire),
        Delays(metrics).watch,
        garbage.keep_sweeping,
        heap.keep_trimming,
    ]
    if path := os.environ.get("NOTIFY_SOCKET"):
        jobs.append(partial(notify, path))

    filters = FilterServer(core.key_filter, cache.counters, core.namespaces, access)
    endpoints = Endpoints(settings, access, workers, filters)
    bound = [str(endpoints.listen(address, cleanup)) for address in addresses]
    endpoints.listen_http(http_routes(watch))
    bulk_port = endpoints.listen_bulk(addresses, core.fleet.server if core.fleet else None)
    on_stop: list[Callable[[], Awaitable[None]]] = []
    node: object
    if core.fleet is None:
        estimator = Estimator(sync, core.namespaces, cache)
        describe = partial(reporter.node, bound[0])
        node = AloneService(sync, estimator, cache.costs, describe, core.upkeep.flush)
    else:
        # Late, so that a single daemon needs no valkey package.
        from kvtier.server.assembly.node import build_node

        node = build_node(
            settings, core, core.fleet, reporter.node, bound, bulk_port, access.tls, metrics
        )
        core.fleet.server.nixl = endpoints.nixl
        jobs.append(node.heartbeat.run)
        on_stop.append(node.heartbeat.leave)
    services = _worker_services(core, settings, watch.timings, fallbacks, recent) | {
        "Admin": _admin_service(core, reporter),
        "Transfer": TransferService(workers, bulk_port, endpoints.calls.key, settings.nixl),
        "Admission": tickets,
        "Capacity": capacity,
        "Watch": watch,
        "Requests": RequestsService(recent, sync, core.namespaces, cache.losses),
        "Locator": node,
        "Cluster": node,
    }
    await endpoints.start(services, watch.calls.ended)
    return Daemon(core, endpoints, bound, jobs, on_stop)


def _worker_services(
    core: Core, settings: Settings, timings: Timings, fallbacks: deque[str], recent: RecentLog
) -> dict[str, object]:
    sync, namespaces, cache = core.sync, core.namespaces, core.cache
    locator, leases, lifecycle = core.locator, core.leases, core.lifecycle
    uses = UseRecorder(cache, locator, core.upkeep.trace)
    notes = LogWriter(recent, namespaces, cache.losses)
    lifecycle.on_dropped.append(notes.dropped)
    saves = Saves(sync, namespaces, cache, core.chunks, locator, leases, uses, notes)
    restores = Restores(sync, namespaces, cache, locator, leases, uses, timings, notes)
    pages = PageTransfers(namespaces, cache, locator, leases, uses, restores)
    service = CacheService(
        sync,
        namespaces,
        cache,
        locator,
        leases,
        saves,
        restores,
        HybridPlanner(cache, restores),
        lifecycle,
        timings,
        fallbacks,
    )
    return {
        "Cache": service,
        "Outcomes": OutcomesService(recent, namespaces, cache),
        "Ranks": RanksService(service, SharedJobs(leases, settings.lease_timeout)),
        "Events": EventsService(namespaces, cache, settings.event_tokens),
        "Pages": PagesService(namespaces, locator, lifecycle, pages),
    }


def _admin_service(core: Core, reporter: StatusReporter) -> AdminService:
    sync, namespaces, cache, lifecycle = core.sync, core.namespaces, core.cache, core.lifecycle
    catalog = Catalog(sync, namespaces, cache, lifecycle, core.chunks.refs)
    deleter = BulkDeleter(sync, namespaces, cache, lifecycle)
    check = partial(verify, core.sessions, cache, core.leases, core.chunks.refs)
    return AdminService(
        sync, namespaces, cache, lifecycle, catalog, deleter, reporter, core.upkeep, check
    )


async def _watch_history_space(
    settings: Settings, sessions: Sessions, disk: DiskTier | None, access: Access
) -> Job:
    """The disk is measured once before the daemon listens."""
    quota, device = sessions.quota, sessions.database.path.stat().st_dev
    space = HistorySpace(
        sessions.database,
        quota,
        settings.history_size,
        [path for path in (disk.paths if disk else ()) if path.stat().st_dev == device],
        settings.disk_size,
        has_s3=settings.s3 is not None,
    )

    async def review() -> None:
        for share in (quota, quota.replaced):
            share.expect(access.tenants)
        await space.measure_if_due()

    # The job logs it, if it lasts.
    with contextlib.suppress(Unavailable):
        await review()
    return every(REST_SECONDS, review)
