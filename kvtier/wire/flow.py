"""Bytes on their way between memory and a non-blocking socket, plain or TLS."""

import select
import socket
import ssl
import time
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvtier import _native, _sockets
from kvtier.wire.deadline import Deadline

# A blocking caller comes up this often, so that it sees signals.
_TURN_SECONDS = 0.25


def tune(connected: socket.socket) -> None:
    connected.setblocking(False)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that vanishes sends no end of file. This finds it out in a minute.
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)


def is_ready(connected: socket.socket, events: int, wait_seconds: float) -> bool:
    poller = select.poll()
    poller.register(connected, events)
    return bool(poller.poll(1000 * wait_seconds))


def shut_down(connected: socket.socket) -> None:
    """Wakes every thread that waits on it, and leaves TLS's state alone. It may be closed."""
    try:
        socket.socket.shutdown(connected, socket.SHUT_RDWR)
    except OSError as error:
        if error.errno is None:  # From a signal handler.
            raise


class Flow:
    """Rows of (address, size), in order. Whoever makes one keeps that memory alive."""

    def __init__(self, spans: NDArray[np.int64], *, receive: bool) -> None:
        self._spans = spans
        self._receive = receive
        self._buffers: list[object] = []
        self.wants_read = receive
        """What the socket must be ready for. TLS may have to read in order to write."""

    @classmethod
    def over(cls, buffers: Iterable[bytes | bytearray | memoryview], *, receive: bool) -> Self:
        kept = [buffer for buffer in buffers if buffer]
        rows = [(_native.address_of(buffer), len(buffer)) for buffer in kept]
        flow = cls(np.array(rows, np.int64).reshape(-1, 2), receive=receive)
        flow._buffers += kept
        return flow

    @property
    def is_done(self) -> bool:
        return not len(self._spans)

    def pump(self, connected: socket.socket, wait_seconds: float, turn_seconds: float) -> int:
        """Move bytes until the socket is idle for `wait_seconds` or the turn is over.

        Returns how many moved. Raises `OSError`, also at an end of file.
        """
        if isinstance(connected, ssl.SSLSocket):
            # Uncorked, each record of 16 KiB would be a packet, and wake the other end.
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, not self._receive)
            try:
                return self._pump_tls(connected, wait_seconds, time.monotonic() + turn_seconds)
            finally:
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, False)
        wait_ms, turn_ms = round(1000 * wait_seconds), round(1000 * turn_seconds)
        done, moved_bytes = _sockets.pump(
            connected.fileno(), self._spans, self._receive, wait_ms, turn_ms
        )
        self._spans = self._spans[done:]
        return moved_bytes

    def _pump_tls(self, connected: ssl.SSLSocket, wait_seconds: float, end: float) -> int:
        moved_bytes = 0
        while not self.is_done:
            address, size_bytes = self._spans[0].tolist()
            memory, at = _sockets.memory_at(address, size_bytes), 0
            is_blocked = False
            try:
                while at < size_bytes:
                    rest = memory[at:]
                    step = connected.recv_into(rest) if self._receive else connected.send(rest)
                    if not step:
                        raise ConnectionResetError("the socket was closed at the other end")
                    at += step
                self._spans = self._spans[1:]
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as blocked:
                self._spans[0] = address + at, size_bytes - at
                self.wants_read = isinstance(blocked, ssl.SSLWantReadError)
                is_blocked = True
            moved_bytes += at
            events = select.POLLIN if self.wants_read else select.POLLOUT
            if is_blocked and not is_ready(connected, events, wait_seconds):
                break
            # OpenSSL may hold the rest of a record, which no poll would announce.
            if time.monotonic() >= end and not (self._receive and connected.pending()):
                break
        return moved_bytes

    def finish(self, connected: socket.socket, deadline: Deadline) -> None:
        """Block until all has moved. Raises `OSError`, and `TimeoutError` at the deadline."""
        while not self.is_done:
            if not (left_seconds := deadline.left_seconds):
                raise TimeoutError("timed out")
            turn_seconds = min(left_seconds + 0.001, _TURN_SECONDS)
            self.pump(connected, turn_seconds, turn_seconds)
