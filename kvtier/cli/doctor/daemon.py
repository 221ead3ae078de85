"""Checks that a worker reaches the daemon, and what a running daemon says of itself."""

import contextlib
import os
import socket
from importlib.metadata import version

from kvtier.cli.doctor.finding import Outcomes
from kvtier.core.errors import PermissionDenied, StartupError
from kvtier.core.units import format_duration, format_size
from kvtier.server.config.security import load_security, parse_addresses, resolve
from kvtier.server.config.settings import Settings
from kvtier.server.locks import check_socket_path
from kvtier.wire.address import Address, TcpAddress, UnixAddress, default_address, parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.sockets.listen import listen_tcp
from kvtier.wire.transports.connector import Connector, find_choice
from kvtier.wire.transports.remote import RemoteTransport
from kvtier.wire.v1 import admin_pb2 as pb

_ANSWER_SECONDS = 10.0
_OFF_BY_CHOICE = (" is 0", " is not set")
"""How the note of a tier ends that the settings leave off."""


def is_listening(address: Address) -> bool:
    """Or is there, but closed to this user."""
    try:
        if isinstance(address, TcpAddress):
            socket.create_connection((address.host, address.port), _ANSWER_SECONDS).close()
        else:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(_ANSWER_SECONDS)
                probe.connect(os.fsencode(address.path))
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def check_listen(settings: Settings) -> Outcomes:
    """For a daemon that has yet to start."""
    addresses = parse_addresses(settings.listen)
    load_security(settings, addresses)
    _try_ports(settings, addresses)
    for address in addresses:
        if isinstance(address, UnixAddress):
            check_socket_path(address)
            folder = next(path for path in address.path.parents if os.path.exists(path))
            if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
                raise PermissionDenied(f"this user can't make {address}; change listen")
            if is_listening(address):
                raise StartupError(f"{address} is in use; stop what listens, or change listen")
            if settings.socket_mode == "group" and not folder.stat().st_mode & 0o011:
                yield "warn", f"the daemon's group can't enter {folder}; chmod g+x it"
        yield "ok", f"the daemon will listen at {address}{_reach(address, settings.socket_mode)}"


def _try_ports(settings: Settings, addresses: list[Address]) -> None:
    """Holds them all at once, as the daemon will."""
    hosts = [address for address in addresses if isinstance(address, TcpAddress)]
    ports = [("listen", resolve(host, "listen"), host.port) for host in hosts]
    if settings.bulk_port and (hosts or settings.directory):
        ips = list(dict.fromkeys(ip for _, found, _ in ports for ip in found))
        ports.append(("bulk_port", ips or ["127.0.0.1"], settings.bulk_port))
    if settings.http and isinstance(http := parse_address(settings.http), TcpAddress):
        ports.append(("http", resolve(http, "http"), http.port))
    with contextlib.ExitStack() as held:
        for setting, ips, port in ports:
            try:
                for one in listen_tcp(ips, port):
                    held.enter_context(one)
            except OSError as error:
                problem = f"can't listen on port {port}: {error}"
                raise StartupError(f"{problem}; change {setting}") from None


def check_reach(channel: Channel) -> Outcomes:
    """Connects as a worker with these variables would."""
    address, choice = channel.address, find_choice(None)
    transport = Connector(channel, choice).open(Deadline.after(_ANSWER_SECONDS))
    with contextlib.closing(transport):
        if not isinstance(transport, RemoteTransport):
            assert isinstance(address, UnixAddress)
            mode = "group" if address.path.stat().st_mode & 0o060 else "user"
            yield "ok", f"workers get shared memory at {address}{_reach(address, mode)}"
        elif transport.has_bulk_sockets or choice == "streams":
            way = "gRPC, as KVTIER_TRANSPORT asks" if choice == "streams" else "the bulk socket"
            yield "ok", f"workers reach {address}, and KV is copied over {way}"
        else:
            advice = "open the daemon's bulk_port"
            yield "warn", f"workers reach {address}, but KV goes the slow way, by gRPC; {advice}"


def _reach(address: Address, socket_mode: str) -> str:
    if isinstance(address, TcpAddress):
        return ""
    who = "the daemon's user and group" if socket_mode == "group" else "the daemon's user alone"
    named = "" if address == default_address() else " Workers need it as KVTIER_ADDRESS."
    return f", for {who}.{named} A container needs {address.path.parent} mounted"


def ask_status(channel: Channel) -> pb.Status:
    return channel.call(pb.GetStatusRequest(), pb.Status, Deadline.after(_ANSWER_SECONDS))


def check_status(status: pb.Status) -> Outcomes:
    tiers = ", ".join(
        f"{name} {format_size(tier.capacity_bytes)}"
        for name, tier in sorted(status.tiers.items())
        if tier.capacity_bytes
    )
    up = format_duration(status.uptime_seconds)
    yield "ok", f"kvtier {status.version} has served for {up}, with {tiers or 'no KV tier'}"
    if status.version != (ours := version("kvtier")):
        yield "warn", f"this environment has kvtier {ours}; upgrade the older one"
    for name, tier in sorted(status.tiers.items()):
        if tier.note and not tier.note.endswith(_OFF_BY_CHOICE):
            yield "warn", f"{name}: {tier.note}"
        for drive in (drive for drive in tier.drives if drive.note):
            yield "warn", f"{drive.path} is {drive.state}: {drive.note}"
    if status.history.note:
        yield "warn", f"histories: {status.history.note}"
    for reason in status.fallbacks:
        yield "warn", f"a worker reports: {reason}"
