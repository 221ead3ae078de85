"""The calling end of a socket. Every wait ends at a deadline, and no forked child keeps a copy."""

import math
import os
import socket
import ssl
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kvtier.wire.address import TcpAddress
from kvtier.wire.deadline import Deadline
from kvtier.wire.forks import no_fork
from kvtier.wire.sockets.base import IoVector, Socket, short_name

Result = TypeVar("Result")

# A caller comes up from native code this often, so that it sees signals.
_TURN_SECONDS = 0.25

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

    def send(self, data: bytes | memoryview, deadline: Deadline) -> None:
        self.transfer(IoVector.over([data], receive=False), deadline)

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
            if (left_seconds := ends_at - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            turn_seconds = min(left_seconds + 0.001, _TURN_SECONDS)
            ends_at += self.pump(vector, turn_seconds, turn_seconds) / min_bytes_per_second
            ends_at = min(ends_at, time.monotonic() + silence_seconds)

    def try_send(self, frame: bytes) -> bool:
        """Send without waiting. False if the socket is closed, or has no room for all of it."""
        flags = 0 if isinstance(self.raw, ssl.SSLSocket) else socket.MSG_NOSIGNAL
        try:
            return self.raw.send(frame, flags) == len(frame)
        except OSError as error:
            if error.errno is None:  # From a signal handler.
                raise
            return False


def connect(
    address: SocketAddress,
    deadline: Deadline,
    tls: ssl.SSLContext | None = None,
    server_name: str | None = None,
) -> BlockingSocket:
    def create() -> BlockingSocket:
        raw = socket.socket(address.family)
        if tls is not None:
            raw = tls.wrap_socket(raw, server_hostname=server_name)
        _open_sockets.add(raw)
        return BlockingSocket(raw)

    created = no_fork.run(create)
    try:
        created.raw.settimeout(max(deadline.left_seconds, 0.001))
        created.raw.connect(address.name)
        created.configure()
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
