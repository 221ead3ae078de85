"""Moves bytes between memory and a non-blocking socket, plain or TLS."""

import contextlib
import os
import select
import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvtier import _native, _sockets

END_OF_FILE = "the socket was closed at the other end"


class IoVector:
    """Memory to send or to receive into, as rows of (address, size). Its maker keeps it alive."""

    def __init__(self, spans: NDArray[np.int64], *, receive: bool) -> None:
        self.spans = spans
        """What has yet to move."""
        self.is_receive = receive
        self.wants_read = receive
        """What the socket must be ready for. TLS may have to read in order to write."""
        self._buffers: list[object] = []

    @classmethod
    def over(cls, buffers: Iterable[bytes | bytearray | memoryview], *, receive: bool) -> Self:
        kept = [buffer for buffer in buffers if buffer]
        rows = [(_native.address_of(buffer), len(buffer)) for buffer in kept]
        vector = cls(np.array(rows, np.int64).reshape(-1, 2), receive=receive)
        vector._buffers += kept
        return vector

    @property
    def is_done(self) -> bool:
        return not len(self.spans)


class Socket:
    def __init__(self, raw: socket.socket) -> None:
        self.raw = raw

    def configure(self) -> None:
        """Call it once the socket is connected."""
        raw = self.raw
        raw.setblocking(False)
        if raw.family != socket.AF_UNIX:
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A host that vanishes sends no end of file. This finds it out in a minute.
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)

    @property
    def is_closed(self) -> bool:
        """At either end. Does not block."""
        return self.raw.fileno() < 0 or self.poll(select.POLLRDHUP, 0)

    def poll(self, events: int, wait_seconds: float | None) -> bool:
        poller = select.poll()
        poller.register(self.raw, events)
        return bool(poller.poll(None if wait_seconds is None else 1000 * wait_seconds))

    def pump(self, vector: IoVector, wait_seconds: float, turn_seconds: float) -> int:
        """Move bytes until the socket is idle for `wait_seconds` or the turn is over.

        Returns how many moved.
        """
        if isinstance(raw := self.raw, ssl.SSLSocket):
            # Uncorked, each record of 16 KiB would be a packet, and wake the other end.
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, not vector.is_receive)
            try:
                return self._pump_tls(raw, vector, wait_seconds, time.monotonic() + turn_seconds)
            finally:
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, False)
        wait_ms, turn_ms = round(1000 * wait_seconds), round(1000 * turn_seconds)
        done, moved_bytes = _sockets.pump(
            raw.fileno(), vector.spans, vector.is_receive, wait_ms, turn_ms
        )
        vector.spans = vector.spans[done:]
        return moved_bytes

    def _pump_tls(
        self, raw: ssl.SSLSocket, vector: IoVector, wait_seconds: float, ends_at: float
    ) -> int:
        move = raw.recv_into if vector.is_receive else raw.send
        moved_bytes = 0
        while not vector.is_done:
            address, size_bytes = vector.spans[0].tolist()
            memory, at = _sockets.memory_at(address, size_bytes), 0
            try:
                while at < size_bytes:
                    if not (step := move(memory[at:])):
                        raise ConnectionResetError(END_OF_FILE)
                    at += step
                vector.spans = vector.spans[1:]
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as blocked:
                vector.spans[0] = address + at, size_bytes - at
                vector.wants_read = isinstance(blocked, ssl.SSLWantReadError)
            moved_bytes += at
            events = select.POLLIN if vector.wants_read else select.POLLOUT
            if at < size_bytes and not self.poll(events, wait_seconds):
                break
            # OpenSSL may hold the rest of a record, which no poll would announce.
            if time.monotonic() >= ends_at and not (vector.is_receive and raw.pending()):
                break
        return moved_bytes

    def shut_down(self) -> None:
        """Wakes all that wait on it, at both ends. It may be closed already."""
        try:
            # Not SSLSocket's own, after which another thread would go on in plain text.
            socket.socket.shutdown(self.raw, socket.SHUT_RDWR)
        except OSError as error:
            if error.errno is None:  # From a signal handler.
                raise

    def close(self) -> None:
        self.raw.close()


@contextlib.contextmanager
def short_name(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket address, however long its folder's is."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield min(str(path), f"/proc/self/fd/{folder}/{path.name}", key=len)
    finally:
        os.close(folder)
