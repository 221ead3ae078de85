"""The daemon's life: start, serve until a signal, write host KV to disk, stop."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import threading
from collections.abc import Callable

from kvtier.core.errors import Error
from kvtier.core.units import format_size
from kvtier.server.admission import attach as capacity
from kvtier.server.config.security import load_security, parse_addresses
from kvtier.server.config.settings import Settings
from kvtier.server.fleet import attach as fleet
from kvtier.server.locks import lock_folder, lock_socket
from kvtier.server.maintenance import garbage, heap, histories
from kvtier.server.maintenance.upkeep import upkeep
from kvtier.server.monitoring import attach as watch
from kvtier.server.net.endpoints import Endpoints
from kvtier.server.net.workers import Workers
from kvtier.server.parts import Parts
from kvtier.server.rpc import pages_service
from kvtier.server.rpc.admin_service import AdminService
from kvtier.server.rpc.cache_service import CacheService
from kvtier.server.storage import assemble
from kvtier.transfer.lifecycle import Store
from kvtier.wire.address import UnixAddress
from kvtier.wire.deadline import Deadline

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0


async def serve(settings: Settings, reread_settings: Callable[[], Settings]) -> None:
    heap.share()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    addresses = parse_addresses(settings.listen)
    access = load_security(settings, addresses)
    _allow_more_files()
    is_shared = settings.socket_mode == "group"
    os.umask(0o067 if is_shared else 0o077)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(lock_folder(settings.data_dir))
        for address in addresses:
            if isinstance(address, UnixAddress):
                cleanup.enter_context(lock_socket(address, 0o710 if is_shared else 0o700))
        with garbage.lasting():
            assembly = await assemble(settings, cleanup)
        store = assembly.store
        _prefault(store, cleanup)
        workers = Workers(store, access, settings.lease_timeout)
        parts = Parts(
            settings, reread_settings, access, store, workers, assembly.tiers_off, cleanup
        )
        parts.services["Cache"] = CacheService(store)
        parts.services["Admin"] = AdminService(store, assembly.tiers_off)
        for feature in (histories, pages_service, capacity, fleet, watch):
            await feature.attach(parts)
        parts.jobs += [garbage.keep_sweeping, heap.keep_trimming, *access.jobs()]
        endpoints = Endpoints(parts)
        parts.addresses = await endpoints.start(addresses, cleanup)
        bound = ",".join(parts.addresses)
        jobs = (*upkeep(store, settings.lifetimes), workers.watch(), *(job() for job in parts.jobs))
        work = [asyncio.ensure_future(job) for job in jobs]
        tier_states = (
            h.state for h in store.mover.holders if h.state.name not in assembly.tiers_off
        )
        tiers = ", ".join(f"{s.name} {format_size(s.capacity_bytes)}" for s in tier_states)
        log.info("serving on %s: %s; %d sessions", bound, tiers or "no KV", store.sessions.count)

        # Upkeep never ends by itself. If it does, serving on would hide a fault.
        stopping = asyncio.create_task(stop.wait())
        ended, _ = await asyncio.wait([stopping, *work], return_when=asyncio.FIRST_COMPLETED)
        failed = ended - {stopping}
        for task in failed:
            log.critical("background work failed", exc_info=task.exception())
        deadline = Deadline.after(settings.shutdown_timeout)
        for farewell in parts.on_stop:
            await farewell(deadline)
        await endpoints.stop(min(_GRACE_SECONDS, deadline.left_seconds / 2))
        is_saved = await _save_state(store, deadline)
        if failed or not is_saved:
            _exit_now(1 if failed else 0)
        for task in (*work, *store.moves):
            task.cancel()
        await asyncio.wait(work)
    log.info("stopped")


def _prefault(store: Store, cleanup: contextlib.ExitStack) -> None:
    stop = threading.Event()
    thread = threading.Thread(target=store.mover.arena.prefault, args=(stop,), daemon=True)
    thread.start()
    cleanup.callback(thread.join)
    cleanup.callback(stop.set)


def _allow_more_files() -> None:
    """Each worker takes a few sockets, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _save_state(store: Store, deadline: Deadline) -> bool:
    try:
        async with asyncio.timeout_at(deadline.at):
            await store.flush()
    except (TimeoutError, Error) as error:
        pending = sum(backing.pending_writes for backing in store.mover.backings)
        reason = str(error) or "shutdown_timeout has passed"
        log.warning("stopping with %d chunks unwritten: %s. Histories are safe", pending, reason)
        return False
    return True


def _exit_now(code: int) -> None:
    """Leave without waiting for threads. Every stored format survives that."""
    logging.shutdown()
    os._exit(code)
