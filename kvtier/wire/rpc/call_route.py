"""Opens call sockets, and leaves a daemon alone for a while if it offers none."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvtier.core.errors import Error
from kvtier.threads.interrupts import undoing
from kvtier.threads.primitives import start_thread
from kvtier.wire.address import Address, TcpAddress, UnixAddress, check_private
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc import call_frames as frames
from kvtier.wire.security.credentials import Credentials
from kvtier.wire.sockets.blocking import (
    BlockingSocket,
    SocketAddress,
    connect,
    connect_unix,
    try_addresses,
)
from kvtier.wire.transports import bulk_frames
from kvtier.wire.transports.local_frames import memory_socket
from kvtier.wire.v1.transfer_pb2 import GetCallPortResponse

_RETRY_SECONDS = 1.0
_PROBE_SECONDS = 5.0
_PROBE_RETRY_SECONDS = 30.0
# Nothing cancels this wait, and gRPC must have time left if a firewall has begun to drop packets.
_CONNECT_SECONDS = 1.0

GetCallPort = Callable[[Deadline], GetCallPortResponse]


def is_interrupt(error: OSError, deadline: Deadline) -> bool:
    """Whether a signal handler raised it, and no socket."""
    return type(error) is TimeoutError and error.errno is None and deadline.left_seconds > 0


class _Port(NamedTuple):
    address: SocketAddress
    key: bytes


class CallRoute:
    """A TCP daemon's port is sought in the background, so no call waits for one out of reach."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self._address = address
        self._credentials = credentials
        self._port: _Port | None = None
        self._retry_at = -math.inf

    def open(self, token: str, deadline: Deadline) -> BlockingSocket | None:
        address, port = self._address, self._port
        deadline = deadline.within(min(_CONNECT_SECONDS, deadline.left_seconds / 2))
        try:
            if isinstance(address, UnixAddress):
                if time.monotonic() >= self._retry_at:
                    return self._open_local(address, token, deadline)
            elif port is not None:
                return self._open_remote(address, port, token, deadline)
        except OSError as error:
            if is_interrupt(error, deadline):
                raise
            self._port, self._retry_at = None, time.monotonic() + _RETRY_SECONDS
        return None

    def seek(self, get_port: GetCallPort) -> None:
        """Call it when gRPC has answered in place of a call socket. It does not wait."""
        address, now = self._address, time.monotonic()
        if isinstance(address, TcpAddress) and self._port is None and now >= self._retry_at:
            self._retry_at = now + _PROBE_RETRY_SECONDS
            probe = partial(self._probe, address, get_port)
            start_thread(threading.Thread(target=probe, name="kvtier-probe", daemon=True))

    def _probe(self, address: TcpAddress, get_port: GetCallPort) -> None:
        def attempt(resolved: SocketAddress, share: Deadline) -> _Port:
            port = _Port(resolved, offer.key)
            self._open_remote(address, port, self._credentials.token, share).close()
            return port

        deadline = Deadline.after(_PROBE_SECONDS)
        try:
            if (offer := get_port(deadline)).port:
                # The host's name may stand for several daemons, and only one knows this key.
                self._port = try_addresses(TcpAddress(address.host, offer.port), deadline, attempt)
        except (OSError, Error):
            return  # The transport warns of a bulk port that is out of reach.

    def _open_local(self, address: UnixAddress, token: str, deadline: Deadline) -> BlockingSocket:
        check_private(address)
        opened = connect_unix(memory_socket(address), deadline)
        return undoing(partial(_greet, opened, token, deadline), opened.close)

    def _open_remote(
        self, address: TcpAddress, port: _Port, token: str, deadline: Deadline
    ) -> BlockingSocket:
        tls = self._credentials.tls_to_connect()
        opened = connect(port.address, deadline, tls.context if tls else None, address.host)

        def greet() -> BlockingSocket:
            bulk_frames.greet(opened, bulk_frames.HELLO.pack(frames.MAGIC, 0, port.key), deadline)
            return _greet(opened, token, deadline)

        return undoing(greet, opened.close)


def _greet(opened: BlockingSocket, token: str, deadline: Deadline) -> BlockingSocket:
    opened.send(frames.HELLO.pack(frames.MAGIC, token.encode()), deadline)
    opened.expect(frames.OK, "the daemon takes no calls here", deadline)
    return opened
