"""Which checks apply: those before a daemon's start, or those of one that runs."""

import contextlib
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from kvtier.cli.doctor import daemon, machine
from kvtier.cli.doctor.engines import check_engine
from kvtier.cli.doctor.finding import Finding, Outcomes, run_check
from kvtier.cli.doctor.gpus import check_gpus
from kvtier.cli.doctor.sessions import check_sessions
from kvtier.cli.doctor.stores import check_bucket, check_directory
from kvtier.core.errors import PermissionDenied
from kvtier.engines.versions import TESTED
from kvtier.memory.kernel_files import MACHINE, KernelFiles
from kvtier.server.config.security import parse_addresses
from kvtier.server.config.settings import Settings
from kvtier.server.fleet.settings import is_wildcard
from kvtier.wire.address import Address, UnixAddress, find_address
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.v1 import admin_pb2 as pb


def examine(
    settings: Settings, given: str | None, files: KernelFiles = MACHINE
) -> Iterator[Finding]:
    """`given` is the daemon's address. Without it, one that is not running is no fault."""
    own, status = parse_addresses(settings.listen), pb.Status()
    is_named = bool(given or os.environ.get("KVTIER_ADDRESS"))
    address = find_address(given) if is_named else own[0]
    is_running = daemon.is_listening(address)
    if is_running or (is_named and address not in own):
        if settings.tls_cert and not is_named and _is_wildcard(address):
            advice = "pass --address with a host that its certificate names"
            yield Finding("daemon", "skip", f"one listens at {address}; {advice}")
        else:
            yield from run_check("daemon", _check_daemon(address, status))
        yield Finding("memory", "skip", "it is checked only for a daemon that has yet to start")
    else:
        yield Finding("daemon", "skip", f"none runs at {address}; `kvtier serve` starts it")
        yield from run_check("socket", daemon.check_listen(settings))
        room = machine.check_memory(settings.host_memory, settings.huge_pages, files)
        yield from run_check("memory", room)
        yield from run_check("histories", machine.check_histories(settings.data_dir, files))
        yield from run_check("histories", check_sessions(settings.data_dir))
        yield from run_check("drives", machine.check_idle_drives(settings, files))
        if (trace := settings.trace_file) and trace.parent != settings.data_dir:
            yield from run_check("trace", machine.check_trace_file(trace))
    # A daemon that runs may have been given other settings than these.
    drives = [Path(drive.path) for drive in status.tiers["disk"].drives]
    if isinstance(address, UnixAddress) and drives and all(os.access(it, os.W_OK) for it in drives):
        quota_bytes = max(drive.capacity_bytes for drive in status.tiers["disk"].drives)
        yield from run_check("drives", machine.check_drives(drives, quota_bytes, files))
    host_bytes = status.tiers["host"].capacity_bytes or settings.host_memory
    yield from run_check("limits", machine.check_limits(host_bytes, files))
    has_driver = machine.has_nvidia_driver(files)
    needs_cuda = settings.gpu_memory > 0 or (has_driver and any(map(find_spec, TESTED)))
    yield from run_check("GPUs", check_gpus(has_driver, needs_cuda))
    yield from run_check("S3", check_bucket(settings))
    yield from run_check("Valkey", check_directory(settings))
    for name in TESTED:
        yield from run_check(name, check_engine(name))


def _is_wildcard(address: Address) -> bool:
    return not isinstance(address, UnixAddress) and is_wildcard(address.host)


def _check_daemon(address: Address, status: pb.Status) -> Outcomes:
    """Fills `status`, if this caller may have it."""
    with contextlib.closing(Channel(address, find_credentials(None, None, None, None))) as channel:
        yield from daemon.check_reach(channel)
        try:
            status.CopyFrom(daemon.ask_status(channel))
        except PermissionDenied:
            yield "skip", "its tiers are shown only to an admin's token"
            return
        yield from daemon.check_status(status)
