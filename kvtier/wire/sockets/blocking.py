"""The calling end of a socket. Every wait ends at a deadline, and no forked child keeps a copy."""

import ipaddress
import math
import os
import socket
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kvtier._sockets import TlsContext, TlsSession
from kvtier.wire.address import TcpAddress
from kvtier.wire.deadline import Deadline
from kvtier.wire.forks import no_fork
from kvtier.wire.sockets.base import IoVector, Socket, short_name

Result = TypeVar("Result")

# A caller comes up from native code this often, so that it sees signals.
_TURN_SECONDS = 0.25
_SHORT_BYTES = 64 * 2**10

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A child's copy would hide the parent's death from the other end."""
    for inherited in list(_open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


class SocketAddress(NamedTuple):
    family: socket.AddressFamily
    name: Any
    """As `socket.connect` takes it."""


class BlockingSocket(Socket):
    """Its waits raise `TimeoutError` at the deadline."""

    def start_tls(self, context: TlsContext, host: str, deadline: Deadline) -> None:
        """If the context has authorities, the other end's certificate must name the host."""
        self.tls = TlsSession(context, host.encode("idna").decode(), _is_ip(host))
        while events := self.tls.handshake(self.raw.fileno()):
            self.poll(events, _turn_seconds(deadline.at))

    def send(self, data: bytes | memoryview, deadline: Deadline) -> None:
        if len(data) <= _SHORT_BYTES and deadline.left_seconds:
            data = data[self.send_now(data) :]
        if data:
            self.transfer(IoVector.over([data], receive=False), deadline)

    def receive_some(self, limit_bytes: int, deadline: Deadline) -> bytes:
        while not (data := self.receive_now(limit_bytes, _turn_seconds(deadline.at))):
            pass
        return data

    def ask(self, request: bytes, limit_bytes: int, deadline: Deadline) -> bytes:
        """Send, and return the first bytes of the answer."""
        self.send(request, deadline)
        return self.receive_some(limit_bytes, deadline)

    def receive(self, size_bytes: int, deadline: Deadline) -> bytes:
        data = bytearray(size_bytes)
        self.transfer(IoVector.over([data], receive=True), deadline)
        return bytes(data)

    def expect(self, expected: bytes, otherwise: str, deadline: Deadline) -> None:
        if self.receive(len(expected), deadline) != expected:
            raise ConnectionError(otherwise)

    def transfer(
        self, vector: IoVector, deadline: Deadline, min_bytes_per_second: float = math.inf
    ) -> None:
        """Bytes that move put the deadline off at this rate, never further than it was at first."""
        ends_at, silence_seconds = deadline.at, deadline.left_seconds
        while not vector.is_done:
            turn_seconds = _turn_seconds(ends_at)
            ends_at += self.pump(vector, turn_seconds, turn_seconds) / min_bytes_per_second
            ends_at = min(ends_at, time.monotonic() + silence_seconds)

    def try_send(self, frame: bytes) -> bool:
        """Send without waiting. False if the socket is closed, or has no room for all of it."""
        try:
            return self.send_now(frame) == len(frame)
        except OSError as error:
            if error.errno is None:  # From a signal handler.
                raise
            return False


def _turn_seconds(ends_at: float) -> float:
    if (left_seconds := ends_at - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return min(left_seconds + 0.001, _TURN_SECONDS)


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def connect(
    address: SocketAddress,
    deadline: Deadline,
    tls: TlsContext | None = None,
    server_name: str = "",
) -> BlockingSocket:
    def create() -> BlockingSocket:
        raw = socket.socket(address.family)
        _open_sockets.add(raw)
        return BlockingSocket(raw)

    created = no_fork.run(create)
    try:
        created.raw.settimeout(max(deadline.left_seconds, 0.001))
        created.raw.connect(address.name)
        created.configure()
        if tls is not None:
            created.start_tls(tls, server_name, deadline)
    except BaseException:
        created.close()
        raise
    return created


def connect_unix(path: Path, deadline: Deadline) -> BlockingSocket:
    with short_name(path) as name:
        return connect(SocketAddress(socket.AF_UNIX, name), deadline)


def try_addresses(
    host: TcpAddress, deadline: Deadline, attempt: Callable[[SocketAddress, Deadline], Result]
) -> Result:
    """Try each IP address of the host until one works. Each but the last gets half the time."""
    found = socket.getaddrinfo(host.host, host.port, type=socket.SOCK_STREAM)
    *others, last = (SocketAddress(family, name) for family, *_, name in found)
    for address in others:
        try:
            return attempt(address, deadline.within(deadline.left_seconds / 2))
        except OSError:
            continue
    return attempt(last, deadline)
