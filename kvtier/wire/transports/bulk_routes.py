"""The two ways in which a worker opens the bulk sockets of a connection."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from kvtier.threads.interrupts import undoing
from kvtier.wire.address import TcpAddress, UnixAddress
from kvtier.wire.deadline import Deadline
from kvtier.wire.security.credentials import Credentials
from kvtier.wire.sockets.blocking import (
    BlockingSocket,
    SocketAddress,
    connect,
    connect_unix,
    try_addresses,
)
from kvtier.wire.sockets.ring import accept_ring
from kvtier.wire.transports import bulk_frames, local_frames


class BulkRoute(Protocol):
    """Its sockets have been greeted. It raises `OSError`."""

    @property
    def address(self) -> object:
        """For messages."""

    def open_control(self, deadline: Deadline) -> BlockingSocket:
        """Call it first."""

    def open_for_copies(self, deadline: Deadline) -> BlockingSocket: ...


class TcpRoute:
    def __init__(self, address: TcpAddress, credentials: Credentials, hello: bytes) -> None:
        self.address = address
        self._credentials = credentials
        self._hello = hello

    def open_control(self, deadline: Deadline) -> BlockingSocket:
        # The host's name may stand for several daemons, and only one knows this connection.
        self._resolved, control = try_addresses(
            self.address, deadline, lambda one, share: (one, self._open(one, share))
        )
        return control

    def open_for_copies(self, deadline: Deadline) -> BlockingSocket:
        return self._open(self._resolved, deadline)

    def _open(self, resolved: SocketAddress, deadline: Deadline) -> BlockingSocket:
        tls = self._credentials.tls_to_connect()
        opened = connect(resolved, deadline, tls.context if tls else None, self.address.host)
        return _prepared(opened, partial(bulk_frames.greet, opened, self._hello, deadline))


class UnixRoute:
    """For a worker on the daemon's host that may not map the arena."""

    def __init__(self, address: UnixAddress, hello: bytes) -> None:
        self.address = local_frames.memory_socket(address)
        self._hello = local_frames.HELLO.pack(bulk_frames.MAGIC, hello)

    def open_control(self, deadline: Deadline) -> BlockingSocket:
        opened = connect_unix(self.address, deadline)

        def greet() -> None:
            opened.send(self._hello, deadline)
            opened.expect(bulk_frames.OK, "the daemon refused it, and may be older", deadline)

        return _prepared(opened, greet)

    def open_for_copies(self, deadline: Deadline) -> BlockingSocket:
        opened = self.open_control(deadline)

        def ask_for_ring() -> None:
            opened.send(bulk_frames.encode_request(bulk_frames.Operation.RING), deadline)
            accept_ring(opened, deadline)

        return _prepared(opened, ask_for_ring)


def _prepared(opened: BlockingSocket, prepare: Callable[[], None]) -> BlockingSocket:
    undoing(prepare, opened.close)
    return opened
