"""The worker's end of the bulk socket. frames.py describes what travels on it."""

import contextlib
import os
import select
import socket
import ssl
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from kvtier.core.chunks import Slot
from kvtier.core.errors import Unavailable
from kvtier.memory.host_copy import copy_threads
from kvtier.memory.views import View
from kvtier.wire import frames
from kvtier.wire.address import TcpAddress
from kvtier.wire.credentials import Credentials
from kvtier.wire.deadline import Deadline
from kvtier.wire.flow import Flow, is_ready, tune
from kvtier.wire.forks import no_fork
from kvtier.wire.frames import Operation
from kvtier.wire.parcels import Staged, chunk_bytes, parcels

_MAX_SOCKETS = 8
# One socket keeps one core busy at each end, so a large window is spread over a few.
_MAX_SOCKETS_PER_COPY = 4
_MIN_SHARE_BYTES = 4 * 2**20

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A child's copy would hide the parent's death from the daemon."""
    for inherited in list(_open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


def _write(connected: socket.socket, data: bytes | memoryview, deadline: Deadline) -> None:
    Flow.over([data], receive=False).finish(connected, deadline)


def _expect(connected: socket.socket, expected: bytes, otherwise: str, deadline: Deadline) -> None:
    data = bytearray(len(expected))
    Flow.over([data], receive=True).finish(connected, deadline)
    if data != expected:
        raise ConnectionError(otherwise)


def _spread(move: Callable[[Sequence[Slot]], None], view: View, slots: Sequence[Slot]) -> None:
    """Returns or raises only when every share is over."""
    shares = sum(map(chunk_bytes, slots)) // _MIN_SHARE_BYTES
    shares = min(shares, len(slots), copy_threads(), _MAX_SOCKETS_PER_COPY)
    if shares < 2 or view.device is not None:
        move(slots)
        return
    with ThreadPoolExecutor(shares - 1, "kvtier-bulk") as threads:
        own, others = list(slots[::shares]), []
        for share in range(1, shares):
            try:
                others.append(threads.submit(move, slots[share::shares]))
            except RuntimeError:
                # Python is exiting, and starts no thread for a save that is still pending.
                own += slots[share::shares]
        move(own)
        for other in others:
            other.result()


class BulkSockets:
    """One socket that the connection ends with, and more for the copies under way."""

    def __init__(
        self,
        address: TcpAddress,
        credentials: Credentials,
        connection: int,
        key: bytes,
        deadline: Deadline,
    ) -> None:
        """Raises `OSError` if the daemon can't be reached this way."""
        self._address = address
        self._credentials = credentials
        self._hello = frames.HELLO.pack(frames.MAGIC, connection, key)
        self._room = threading.BoundedSemaphore(_MAX_SOCKETS)
        self._idle: list[socket.socket] = []
        self._lock = threading.RLock()
        self._is_broken = False
        *others, last = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        for candidate in (*others, last):
            self._family, self._peer = candidate[0], candidate[4]
            share_seconds = deadline.left_seconds / (1 if candidate is last else 2)
            try:
                self._keeper = self._open(deadline.within(share_seconds))
                break
            except OSError:
                if candidate is last:
                    raise
        self._notify(frames.encode_request(Operation.KEEP))

    def _open(self, deadline: Deadline) -> socket.socket:
        tls = self._credentials.tls_to_connect()
        with no_fork.within(deadline):
            opened = socket.socket(self._family)
            if tls is not None:
                opened = tls.context.wrap_socket(opened, server_hostname=self._address.host)
            _open_sockets.add(opened)
        try:
            opened.settimeout(max(deadline.left_seconds, 0.001))
            opened.connect(self._peer)
            tune(opened)
            _expect(opened, frames.MAGIC, "something other than kvtier answers", deadline)
            _write(opened, self._hello, deadline)
            _expect(opened, frames.OK, "the daemon there refused this connection", deadline)
        except BaseException:
            opened.close()
            raise
        return opened

    @property
    def alive(self) -> bool:
        with self._lock:
            return not self._is_broken and not is_ready(self._keeper, select.POLLRDHUP, 0)

    def send(self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
        _spread(lambda share: self._send(lease, view, share, deadline), view, slots)

    def receive(self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
        _spread(lambda share: self._receive(lease, view, share, deadline), view, slots)

    def _send(self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
        with self._request(Operation.WRITE, lease, slots, deadline) as connected:
            for parcel in parcels(view, slots):
                if isinstance(parcel, Staged):
                    parcel.gather()
                    _write(connected, parcel.data, deadline)
                else:
                    Flow(parcel, receive=False).finish(connected, deadline)
            _expect(connected, frames.OK, "the lease has ended", deadline)

    def _receive(self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
        with self._request(Operation.READ, lease, slots, deadline) as connected:
            _expect(connected, frames.OK, "the lease has ended", deadline)
            for parcel in parcels(view, slots):
                if isinstance(parcel, Staged):
                    Flow.over([parcel.data], receive=True).finish(connected, deadline)
                    parcel.scatter()
                else:
                    Flow(parcel, receive=True).finish(connected, deadline)

    @contextlib.contextmanager
    def _request(
        self, operation: Operation, lease: int, slots: Sequence[Slot], deadline: Deadline
    ) -> Iterator[socket.socket]:
        starts, size_bytes = [slot.start for slot in slots], sum(map(chunk_bytes, slots))
        if not self._room.acquire(timeout=deadline.left_seconds):
            raise Unavailable("other copies of this client kept all its sockets busy")
        try:
            connected = self._take(deadline)
            try:
                request = frames.encode_request(operation, lease, starts, size_bytes)
                _write(connected, request, deadline)
                yield connected
            except BaseException:
                # It is in the middle of a frame, so it can't serve another.
                connected.close()
                raise
            self._idle.append(connected)
        except OSError as error:
            raise Unavailable(f"the bulk socket at {self._address} failed: {error}") from None
        finally:
            self._room.release()

    def _take(self, deadline: Deadline) -> socket.socket:
        with self._lock:
            while self._idle:
                if not is_ready(idle := self._idle.pop(), select.POLLRDHUP, 0):
                    return idle
                idle.close()
        try:
            return self._open(deadline)
        except OSError:
            # The next connection finds out whether streams must take over.
            self._is_broken = True
            raise

    def release(self, lease: int) -> None:
        self._notify(frames.encode_request(Operation.RELEASE, lease))

    def _notify(self, frame: bytes) -> None:
        with self._lock:
            try:
                flags = 0 if isinstance(self._keeper, ssl.SSLSocket) else socket.MSG_NOSIGNAL
                sent_bytes = self._keeper.send(frame, flags)
            except OSError:
                sent_bytes = 0
            if sent_bytes != len(frame):
                self._is_broken = True

    def close(self) -> None:
        with self._lock:
            self._is_broken = True
            for each in (self._keeper, *self._idle):
                each.close()
