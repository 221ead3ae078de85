"""The daemon's life: start, serve until a signal, write host KV to disk, stop."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable

from kvtier.core.errors import Error
from kvtier.core.units import format_size
from kvtier.server.assembly.core import Core
from kvtier.server.assembly.services import build_daemon
from kvtier.server.config.security import load_security, parse_addresses
from kvtier.server.config.settings import Settings
from kvtier.server.locks import check_open_files, lock_folder, lock_socket
from kvtier.server.maintenance import heap
from kvtier.wire.address import UnixAddress
from kvtier.wire.deadline import Deadline

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0
# After each system call, the loop may wait this long for a thread that runs Python. The default is
# 5 ms, and a call makes several.
_SWITCH_SECONDS = 0.0002


async def serve(settings: Settings, reread_settings: Callable[[], Settings]) -> None:
    heap.use_one_arena()
    sys.setswitchinterval(_SWITCH_SECONDS)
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
        daemon = await build_daemon(settings, reread_settings, addresses, access, cleanup)
        core, cache = daemon.core, daemon.core.cache
        work = [asyncio.ensure_future(job()) for job in daemon.jobs]
        states = (tier.state for tier in cache.tiers if tier.state.name not in core.tiers.off)
        tiers = ", ".join(f"{one.name} {format_size(one.capacity_bytes)}" for one in states)
        bound = ",".join(daemon.addresses)
        log.info("serving on %s: %s; %d sessions", bound, tiers or "no KV", core.sessions.count)

        # Upkeep never ends by itself. If it does, serving on would hide a fault.
        stopping = asyncio.create_task(stop.wait())
        ended, _ = await asyncio.wait([stopping, *work], return_when=asyncio.FIRST_COMPLETED)
        failed = ended - {stopping}
        for task in failed:
            log.critical("background work failed", exc_info=task.exception())
        deadline = Deadline.after(settings.shutdown_timeout)
        for on_stop in daemon.on_stop:
            await on_stop()
        await daemon.endpoints.stop(min(_GRACE_SECONDS, deadline.left_seconds / 2))
        is_saved = await _save_state(core, deadline)
        if failed or not is_saved:
            _exit_now(1 if failed else 0)
        for task in (*work, *cache.prefetcher.tasks):
            task.cancel()
        await asyncio.wait(work)
    log.info("stopped")


def _allow_more_files() -> None:
    """Each worker takes a few sockets, and the usual soft limit is 1,024."""
    hard = check_open_files()
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _save_state(core: Core, deadline: Deadline) -> bool:
    try:
        async with asyncio.timeout_at(deadline.at):
            await core.upkeep.flush()
    except (TimeoutError, Error) as error:
        pending = sum(len(backend.queue) for backend in core.cache.backends)
        reason = str(error) or "shutdown_timeout has passed"
        log.warning("stopping with %d chunks unwritten: %s. Histories are safe", pending, reason)
        return False
    return True


def _exit_now(code: int) -> None:
    """Leave without waiting for threads. Every stored format survives that."""
    logging.shutdown()
    os._exit(code)
