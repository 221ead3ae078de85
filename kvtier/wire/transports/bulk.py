"""The worker's end of the bulk socket. bulk_frames.py describes what travels on it."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial

from kvtier.core.chunks import Slot
from kvtier.core.errors import Unavailable
from kvtier.memory.host_copy import copy_threads
from kvtier.memory.views.view import View
from kvtier.threads.interrupts import undoing
from kvtier.threads.primitives import Future, spawn, stop
from kvtier.wire.deadline import Deadline
from kvtier.wire.nixl.staging import PIECE_BYTES, Declined, Lane, Staging
from kvtier.wire.rpc.call_route import is_interrupt
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.sockets.blocking import BlockingSocket
from kvtier.wire.sockets.pool import SocketPool
from kvtier.wire.transports import bulk_frames
from kvtier.wire.transports.bulk_frames import Operation
from kvtier.wire.transports.bulk_routes import BulkRoute
from kvtier.wire.transports.staging import StagingBuffer, chunk_bytes, pieces, segments

_MAX_SOCKETS = 8
# One socket keeps one core busy at each end, so a large window is spread over a few.
_MAX_SOCKETS_PER_COPY = 4
_MIN_SHARE_BYTES = 4 * 2**20


def _send(socket: BlockingSocket, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
    for segment in segments(view, slots):
        if isinstance(segment, StagingBuffer):
            segment.gather()
            socket.send(segment.data, deadline)
        else:
            socket.transfer(IoVector(segment, receive=False), deadline)
    socket.expect(bulk_frames.OK, "the lease has ended", deadline)


def _receive(socket: BlockingSocket, view: View, slots: Sequence[Slot], deadline: Deadline) -> None:
    socket.expect(bulk_frames.OK, "the lease has ended", deadline)
    for segment in segments(view, slots):
        if isinstance(segment, StagingBuffer):
            socket.transfer(IoVector.over([segment.data], receive=True), deadline)
            segment.scatter()
        else:
            socket.transfer(IoVector(segment, receive=True), deadline)


def _attach(socket: BlockingSocket, deadline: Deadline, message: bytes) -> bool:
    header = bulk_frames.encode_request(Operation.ATTACH, size_bytes=len(message))
    return socket.ask(header + message, 1, deadline) == bulk_frames.OK


def _request(operation: Operation, lease: int, slots: Sequence[Slot]) -> bytes:
    starts, size_bytes = [slot.start for slot in slots], sum(map(chunk_bytes, slots))
    return bulk_frames.encode_request(operation, lease, starts, size_bytes)


class BulkSockets:
    """A control socket that the connection ends with, and a pool for the copies."""

    def __init__(self, route: BulkRoute, deadline: Deadline, nixl: Staging | None = None) -> None:
        """Raises `OSError` if the daemon can't be reached this way."""
        self._route = route
        self._nixl = nixl
        self._pool = SocketPool(_MAX_SOCKETS, _MAX_SOCKETS)
        self._control_lock = threading.RLock()
        self._is_broken = False
        self._control = route.open_control(deadline)
        self._notify(bulk_frames.encode_request(Operation.KEEP))

    def _open_another(self, deadline: Deadline) -> BlockingSocket:
        try:
            return self._route.open_for_copies(deadline)
        except OSError:
            # The next connection finds out whether streams must take over.
            self._is_broken = True
            raise

    @property
    def alive(self) -> bool:
        with self._control_lock:
            return not (self._is_broken or self._control.is_closed)

    def cancel(self) -> None:
        """Have the copies that are under way fail."""
        self._pool.cancel()

    def copy(
        self, lease: int, view: View, slots: Sequence[Slot], deadline: Deadline, is_write: bool
    ) -> None:
        """Returns or raises only when every share is over."""
        operation = Operation.WRITE if is_write else Operation.READ

        def request(share: Sequence[Slot], socket: BlockingSocket) -> None:
            socket.send(_request(operation, lease, share), deadline)
            (_send if is_write else _receive)(socket, view, share, deadline)

        def move(share: Sequence[Slot]) -> None:
            def by_nixl(socket: BlockingSocket) -> None:
                if not self._by_nixl(socket, lease, view, share, deadline, is_write):
                    request(share, socket)

            if self._nixl is not None:
                with contextlib.suppress(Declined):
                    return self._run(lease, by_nixl, deadline)
            return self._run(lease, partial(request, share), deadline)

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
            self._pool.cancel(lease)
            stop(*others)

        undoing(move_all, give_up)

    def _by_nixl(
        self,
        socket: BlockingSocket,
        lease: int,
        view: View,
        slots: Sequence[Slot],
        deadline: Deadline,
        is_write: bool,
    ) -> bool:
        """False if the socket must carry the bytes."""
        cut = list(pieces(view, slots, PIECE_BYTES))
        sizes = [size_bytes for size_bytes, _, _ in cut]
        if self._nixl is None or not 0 < max(sizes, default=0) <= PIECE_BYTES:
            return False

        def copy(at: int, data: memoryview) -> None:
            buffer = StagingBuffer(view, data, *cut[at][1:])
            (buffer.gather if is_write else buffer.scatter)()

        def work(lane: Lane) -> None:
            operation = Operation.NIXL_WRITE if is_write else Operation.NIXL_READ
            socket.send(_request(operation, lease, slots), deadline)
            lane.move(sizes, copy if is_write else None, None if is_write else copy, deadline)

        return self._nixl.run(self._route.address, socket, partial(_attach, socket, deadline), work)

    def _run(self, lease: int, work: Callable[[BlockingSocket], None], deadline: Deadline) -> None:
        try:
            self._pool.run(None, partial(self._open_another, deadline), work, deadline, lease)
        except OSError as error:
            if isinstance(error, Declined) or is_interrupt(error, deadline):
                raise
            address = self._route.address
            raise Unavailable(f"the bulk socket at {address} failed: {error}") from None

    def release(self, lease: int) -> None:
        self._notify(bulk_frames.encode_request(Operation.RELEASE, lease))

    def _notify(self, frame: bytes) -> None:
        with self._control_lock:
            if not self._control.try_send(frame):
                self._is_broken = True

    def close(self) -> None:
        with self._control_lock:
            self._control.close()
        self._pool.close()
