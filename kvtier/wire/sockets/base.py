"""Moves bytes between memory and a non-blocking socket, plain, under TLS or by a ring."""

import contextlib
import ctypes
import os
import resource
import select
import socket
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
        self._buffers: list[object] = []

    @classmethod
    def over(cls, buffers: Iterable[bytes | bytearray | memoryview], *, receive: bool) -> Self:
        kept = [buffer for buffer in buffers if buffer]
        rows = [(_native.address_of(buffer), len(buffer)) for buffer in kept]
        vector = cls(np.array(rows, np.int64).reshape(-1, 2), receive=receive)
        vector._buffers += kept
        return vector

    @classmethod
    def completing(cls, head: bytes, size_bytes: int) -> tuple[memoryview, Self]:
        """A buffer that starts with `head`, and the vector that receives its rest."""
        buffer = np.empty(size_bytes, np.uint8).data
        buffer[: len(head)] = head
        return buffer, cls.over([buffer[len(head) :]], receive=True)

    @property
    def is_done(self) -> bool:
        return not len(self.spans)

    @property
    def left_bytes(self) -> int:
        return sum(self.spans[:, 1].tolist())

    def prepend(self, data: bytes) -> None:
        """To what is to be sent."""
        self._buffers.append(data)
        self.spans = np.concatenate([[(_native.address_of(data), len(data))], self.spans])

    def fill(self, data: bytes) -> None:
        """Take bytes that have been received already."""
        while data:
            address, size_bytes = self.spans[0].tolist()
            ctypes.memmove(address, data, taken_bytes := min(size_bytes, len(data)))
            data = data[taken_bytes:]
            if taken_bytes == size_bytes:
                self.spans = self.spans[1:]
            else:
                self.spans[0] = address + taken_bytes, size_bytes - taken_bytes


class Socket:
    def __init__(self, raw: socket.socket) -> None:
        self.raw = raw
        """If there is a `layer`, only that reads and writes it."""
        self.tls: _sockets.TlsSession | None = None
        self.ring: _sockets.Ring | None = None

    @property
    def layer(self) -> _sockets.Layer | None:
        return self.tls or self.ring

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
        return _sockets.has_ended(self.raw.fileno())

    @property
    def has_buffered(self) -> bool:
        """Whether the layer holds received bytes, which the kernel will not announce again."""
        return (layer := self.layer) is not None and layer.has_buffered

    @property
    def certificate_names(self) -> frozenset[str] | None:
        """The common name, and the DNS and URI alternative names, if the other end showed any."""
        tls = self.tls
        return frozenset(tls.certificate_names) if tls and tls.certificate else None

    def send_now(self, data: bytes | bytearray | memoryview) -> int:
        """Returns how many bytes there was room for. Offer the rest again, unchanged."""
        return _sockets.send_now(self.raw.fileno(), data, self.layer)

    def receive_now(self, limit_bytes: int, wait_seconds: float = 0.0) -> bytes:
        """Empty if nothing has come."""
        wait_ms = round(1000 * wait_seconds)
        data = _sockets.receive_some(self.raw.fileno(), limit_bytes, wait_ms, self.layer)
        if data == b"":
            raise ConnectionResetError(END_OF_FILE)
        return data or b""

    def poll(self, events: int, wait_seconds: float | None) -> bool:
        if events & select.POLLIN and self.has_buffered:
            return True
        poller = select.poll()
        poller.register(self.raw, events)
        return bool(poller.poll(None if wait_seconds is None else 1000 * wait_seconds))

    def pump(self, vector: IoVector, wait_seconds: float, turn_seconds: float) -> int:
        """Move bytes until the socket is idle for `wait_seconds` or the turn is over.

        Returns how many moved.
        """
        wait_ms, turn_ms = round(1000 * wait_seconds), round(1000 * turn_seconds)
        done, moved_bytes = _sockets.pump(
            self.raw.fileno(), vector.spans, vector.is_receive, wait_ms, turn_ms, self.layer
        )
        vector.spans = vector.spans[done:]
        return moved_bytes

    def shut_down(self) -> None:
        """Wakes all that wait on it, at both ends. It may be closed already."""
        try:
            self.raw.shutdown(socket.SHUT_RDWR)
        except OSError as error:
            if error.errno is None:  # From a signal handler.
                raise

    def close(self) -> None:
        self.raw.close()
        self.ring = None


def max_open_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@contextlib.contextmanager
def short_name(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket address, however long its folder's is."""
    opened: list[int] = []
    try:
        # All in C, so that no interrupt comes between opening it and noting that.
        opened += map(os.open, [str(path.parent)], [os.O_PATH])
        yield min(str(path), f"/proc/self/fd/{opened[0]}/{path.name}", key=len)
    finally:
        if opened:
            os.close(opened[0])
