"""Brings the kernel its lists of pieces, and launches it."""

import ctypes

from kvtier import _native
from kvtier.memory.gpu.device import PIECES_PER_BLOCK, Device, DeviceEvent, Stream

TABLE_BYTES = 4 * 2**20


class _Table:
    def __init__(self, device: Device, size_bytes: int) -> None:
        self.on_host = device.allocate_pinned(size_bytes)
        self.on_device = device.allocate(size_bytes)
        self.used_bytes = 0
        self.last_read: DeviceEvent | None = None


class PieceTables:
    """Two tables, filled in turn, so that the host waits only when it is a whole table ahead.

    They never grow, since to allocate or free memory can wait for all work on the device.
    """

    def __init__(self, device: Device, kernels: Stream, *, to_pool: bool) -> None:
        self._kernels = kernels
        self._to_pool = to_pool
        self._size_bytes = TABLE_BYTES - TABLE_BYTES % _native.PIECE_BYTES
        self._current, self._other = (_Table(device, self._size_bytes) for _ in range(2))

    def launch(self, pieces: bytes, max_blocks: int, uploads: Stream) -> DeviceEvent:
        """Copy one piece or more, after all that `uploads` has queued. Callers take turns."""
        for at in range(0, len(pieces), self._size_bytes):
            some = pieces[at : at + self._size_bytes]
            address = self._upload(uploads, some)
            if uploads is not self._kernels:
                self._kernels.wait(uploads.record())
            count = len(some) // _native.PIECE_BYTES
            blocks = min(-(-count // PIECES_PER_BLOCK), max_blocks)
            self._kernels.launch(address, count, self._to_pool, blocks)
            done = self._current.last_read = self._kernels.record()
        return done

    def _upload(self, stream: Stream, pieces: bytes) -> int:
        if self._current.used_bytes + len(pieces) > self._size_bytes:
            if self._other.last_read:
                self._other.last_read.synchronize()
            self._current, self._other = self._other, self._current
            self._current.used_bytes = 0
        table, offset = self._current, self._current.used_bytes
        table.used_bytes += len(pieces)
        ctypes.memmove(table.on_host.address + offset, pieces, len(pieces))
        stream.copy(table.on_device.address + offset, table.on_host.address + offset, len(pieces))
        return table.on_device.address + offset
