"""The asking end: a registered buffer that daemons read and write, and which no tensor is part of.

A daemon's write may land long after its copy was given up. In the engine's own blocks it would
damage another request. So KV passes through this buffer, and a copy that breaks off retires it.
"""

import ctypes
import logging
import math
import mmap
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from kvtier.threads.interrupts import undoing
from kvtier.threads.primitives import start_thread
from kvtier.wire.deadline import Deadline
from kvtier.wire.nixl import frames
from kvtier.wire.nixl.agent import Agent, NixlError, address_of
from kvtier.wire.sockets.blocking import BlockingSocket
from kvtier.wire.transports.bulk_frames import OK

log = logging.getLogger(__name__)

PIECE_BYTES = 16 * 2**20
_LANES = 8
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 300.0
_DECLINED_SECONDS = 60.0

_set_aside: list[mmap.mmap] = []
"""Their addresses stay taken: on one host, UCX writes to a process whatever it has registered."""

OnPiece = Callable[[int, memoryview], None]
"""Takes a piece's number, and its place in the buffer."""


class Declined(ConnectionError):
    """The daemon can't move these bytes with NIXL. It may still send them on a new socket."""


class _Memory:
    def __init__(self) -> None:
        # Shared, since after a fork a private page could move away from under the network card.
        self.mapping = mmap.mmap(-1, 2 * _LANES * PIECE_BYTES)
        self.agent = Agent()
        self.agent.register(address_of(memoryview(self.mapping)), len(self.mapping))
        self.unsettled: set[object] = set()
        """The copies and probes that have begun, and have not been seen to end."""
        self._pid = os.getpid()

    def dispose(self, buffer: "weakref.ref[_Buffer]") -> None:
        if self._pid != os.getpid():
            # In a forked child, the agent would wait for a thread that only the parent has.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        del self.agent
        # At the process's exit it may still be in use, and a daemon must not store zeros.
        if self.unsettled and buffer() is None:
            self.mapping.madvise(mmap.MADV_REMOVE)
            _set_aside.append(self.mapping)


class _Buffer:
    """It is disposed of when the last copy has left it."""

    def __init__(self) -> None:
        memory = self.memory = _Memory()
        weakref.finalize(self, memory.dispose, weakref.ref(self))
        whole = memoryview(memory.mapping)
        halves = [whole[at : at + PIECE_BYTES] for at in range(0, len(whole), PIECE_BYTES)]
        self.lanes = deque(zip(halves[::2], halves[1::2], strict=True))
        self.attach_message = frames.ATTACH.pack(address_of(whole)) + memory.agent.metadata()
        self.attached = weakref.WeakSet[BlockingSocket]()


class Lane(NamedTuple):
    """Room for two pieces: one moves while the other is gathered or scattered."""

    halves: tuple[memoryview, memoryview]
    socket: BlockingSocket

    def move(
        self, sizes: Sequence[int], fill: OnPiece | None, drain: OnPiece | None, deadline: Deadline
    ) -> None:
        places = [self.halves[at % 2][:size] for at, size in enumerate(sizes)]
        for at in range(len(places) + 1):
            if at < len(places):
                if fill is not None:
                    fill(at, places[at])
                self.socket.send(frames.PIECE.pack(address_of(places[at]), sizes[at]), deadline)
            if at:
                if (status := self.socket.receive(1, deadline)) == frames.DECLINED:
                    raise Declined("NIXL has failed at the other end, whose log says why")
                if status != OK:
                    raise ConnectionError("the lease has ended")
                if drain is not None:
                    drain(at - 1, places[at - 1])


class Staging:
    """Safe across threads. While it has no buffer, one is made on a thread, and sockets serve."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._buffer: _Buffer | None = None
        self._lock = threading.RLock()
        self._maker: threading.Thread | None = None
        self._make_at = -math.inf
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        self._declined_until: dict[Hashable, float] = {}
        self._has_warned = self._is_closed = False
        self._make_if_due()

    @property
    def is_inherited(self) -> bool:
        """A forked child needs its own."""
        return self._pid != os.getpid()

    def wait(self, seconds: float) -> None:
        """Until the buffer that is being made is there, or has failed."""
        if (maker := self._maker) is not None and maker.is_alive():
            maker.join(seconds)

    def _make_if_due(self) -> None:
        with self._lock:
            if self._buffer is None and not self._is_closed and time.monotonic() >= self._make_at:
                self._make_at = math.inf
                self._maker = threading.Thread(target=self._make, name="kvtier-nixl")
                if not start_thread(self._maker):
                    self._make_at = time.monotonic() + _FIRST_PAUSE_SECONDS

    def _make(self) -> None:
        try:
            buffer = _Buffer()
        except (NixlError, OSError) as error:
            self._warn(error)
            self._make_at = time.monotonic() + _LONGEST_PAUSE_SECONDS
            return
        with self._lock:
            self._buffer = None if self._is_closed else buffer

    def _warn(self, reason: object) -> None:
        log.log(
            logging.DEBUG if self._has_warned else logging.WARNING,
            "KV moves over sockets for now, and not with NIXL: %s",
            reason,
        )
        self._has_warned = True

    def run(
        self,
        destination: Hashable,
        socket: BlockingSocket,
        attach: Callable[[bytes], bool],
        work: Callable[[Lane], None],
    ) -> bool:
        """Do the work in a lane, or say False if the socket must carry the bytes itself.

        `attach` sends its message on a socket that is new to the buffer, and says if it was taken.
        """
        if (buffer := self._buffer) is None:
            self._make_if_due()
            return False
        unsettled, turn = buffer.memory.unsettled, object()
        if socket not in buffer.attached:
            if self._is_declined(destination):
                return False
            unsettled.add(turn)
            try:
                is_taken = attach(buffer.attach_message)
            except TimeoutError:
                # Or else calls with less time than a probe may take would all fail, one by one.
                self._decline(destination, f"{destination} has not got through in time")
                raise
            if not is_taken:
                self._decline(destination, f"{destination} has it off, or its log says what fails")
                return False
            unsettled.remove(turn)
            buffer.attached.add(socket)
        try:
            halves = buffer.lanes.pop()
        except IndexError:
            return False

        def use() -> None:
            unsettled.add(turn)
            work(Lane(halves, socket))
            unsettled.remove(turn)

        try:
            undoing(use, lambda: self._retire(buffer))
        except Declined as error:
            self._decline(destination, error)
            raise
        buffer.lanes.append(halves)
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        return True

    def _is_declined(self, destination: Hashable) -> bool:
        return time.monotonic() < self._declined_until.get(destination, -math.inf)

    def _decline(self, destination: Hashable, reason: object) -> None:
        now = time.monotonic()
        with self._lock:
            recent = {one: at for one, at in self._declined_until.items() if at > now}
            self._declined_until = recent | {destination: now + _DECLINED_SECONDS}
        self._warn(reason)

    def _retire(self, buffer: _Buffer) -> None:
        with self._lock:
            if self._buffer is buffer:
                self._make_at = time.monotonic() + self._pause_seconds
                self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
                self._buffer = None

    def close(self) -> None:
        self._is_closed = True
        if not self.is_inherited:
            with self._lock:
                self._buffer = None
