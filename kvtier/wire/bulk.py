"""The worker's end of the bulk socket. frames.py describes what travels on it."""

import os
import select
import socket
import ssl
import weakref
from collections.abc import Sequence
from functools import partial

from kvtier.core.chunks import Slot
from kvtier.core.errors import Unavailable
from kvtier.memory.host_copy import copy_threads
from kvtier.memory.views import View
from kvtier.threads.interrupts import finishing, undoing
from kvtier.threads.primitives import Condition, Future, spawn, stop
from kvtier.wire import frames
from kvtier.wire.address import TcpAddress
from kvtier.wire.credentials import ClientTls, Credentials
from kvtier.wire.deadline import Deadline
from kvtier.wire.flow import Flow, is_ready, shut_down, tune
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


def _send(connected: socket.socket, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
    for parcel in parcels(view, slots):
        if isinstance(parcel, Staged):
            parcel.gather()
            _write(connected, parcel.data, deadline)
        else:
            Flow(parcel, receive=False).finish(connected, deadline)
    _expect(connected, frames.OK, "the lease has ended", deadline)


def _receive(
    connected: socket.socket, view: View, slots: Sequence[Slot], deadline: Deadline
) -> None:
    _expect(connected, frames.OK, "the lease has ended", deadline)
    for parcel in parcels(view, slots):
        if isinstance(parcel, Staged):
            Flow.over([parcel.data], receive=True).finish(connected, deadline)
            parcel.scatter()
        else:
            Flow(parcel, receive=True).finish(connected, deadline)


class _Turn:
    """A copy's right to a socket."""

    def __init__(self, lease: int) -> None:
        self.lease = lease
        self.socket: socket.socket | None = None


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
        self._turns: set[_Turn] = set()
        self._idle: list[socket.socket] = []
        self._lock = Condition()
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

    def _make_socket(self, tls: ClientTls | None) -> socket.socket:
        made = socket.socket(self._family)
        if tls is not None:
            made = tls.context.wrap_socket(made, server_hostname=self._address.host)
        _open_sockets.add(made)
        return made

    def _open(self, deadline: Deadline) -> socket.socket:
        opened = no_fork.run(partial(self._make_socket, self._credentials.tls_to_connect()))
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
        self._spread(Operation.WRITE, lease, view, slots, deadline)

    def receive(self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
        self._spread(Operation.READ, lease, view, slots, deadline)

    def cancel(self, lease: int | None = None) -> None:
        """Have the copies that are under way fail: the lease's, or all."""
        with self._lock:
            for turn in self._turns:
                if turn.socket is not None and lease in (None, turn.lease):
                    shut_down(turn.socket)

    def _spread(
        self,
        operation: Operation,
        lease: int,
        view: View,
        slots: Sequence[Slot],
        deadline: Deadline,
    ) -> None:
        """Returns or raises only when every share is over."""
        move = partial(self._move, operation, lease, view, deadline)
        shares = sum(map(chunk_bytes, slots)) // _MIN_SHARE_BYTES
        shares = min(shares, len(slots), copy_threads(), _MAX_SOCKETS_PER_COPY)
        if shares < 2 or view.device is not None:
            move(slots)
            return
        others = [Future[None]() for _ in range(1, shares)]

        def move_all() -> None:
            for share, other in enumerate(others, start=1):
                spawn(other, partial(move, slots[share::shares]), "kvtier-bulk")
            move(slots[::shares])
            for other in others:
                other.result()

        def give_up() -> None:
            self.cancel(lease)
            stop(*others)

        undoing(move_all, give_up)

    def _move(
        self,
        operation: Operation,
        lease: int,
        view: View,
        deadline: Deadline,
        slots: Sequence[Slot],
    ) -> None:
        starts, size_bytes = [slot.start for slot in slots], sum(map(chunk_bytes, slots))
        turn = _Turn(lease)

        def move() -> None:
            with self._lock:
                if not self._lock.wait_for(self._has_room, deadline.left_seconds):
                    raise Unavailable("other copies of this client kept all its sockets busy")
                self._turns.add(turn)
            connected = turn.socket = self._take(deadline)
            _write(connected, frames.encode_request(operation, lease, starts, size_bytes), deadline)
            (_send if operation is Operation.WRITE else _receive)(connected, view, slots, deadline)
            with self._lock:
                turn.socket = None
                self._idle.append(connected)

        try:
            finishing(move, partial(self._end, turn))
        except OSError as error:
            if type(error) is TimeoutError and error.errno is None and deadline.left_seconds:
                raise  # From a signal handler.
            raise Unavailable(f"the bulk socket at {self._address} failed: {error}") from None

    def _has_room(self) -> bool:
        return len(self._turns) < _MAX_SOCKETS

    def _end(self, turn: _Turn) -> None:
        with self._lock:
            # It is in the middle of a frame, so it can't serve another.
            if turn.socket is not None:
                turn.socket.close()
            self._turns.discard(turn)
            self._lock.notify_all()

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
            except OSError as error:
                if error.errno is None:  # From a signal handler.
                    raise
                sent_bytes = 0
            if sent_bytes != len(frame):
                self._is_broken = True

    def close(self) -> None:
        with self._lock:
            self._is_broken = True
            for each in (self._keeper, *self._idle):
                each.close()
