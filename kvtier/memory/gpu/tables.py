"""Brings the kernel its lists of pieces."""

import ctypes

from kvtier import _native
from kvtier.memory.gpu.device import PIECES_PER_BLOCK, Device, DeviceEvent, Stream

TABLE_BYTES = 4 * 2**20


class _Table:
    def __init__(self, device: Device, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.on_host = device.allocate_pinned(size_bytes)
        self.on_device = device.allocate(size_bytes)
        self.used_bytes = 0
        self.last_read: DeviceEvent | None = None


class PieceTables:
    """Two tables, filled in turn, so that the host waits only when it is a whole table ahead.

    The caller takes turns at `upload` and `launch`, and always launches on one stream.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._current, self._other = _Table(device, TABLE_BYTES), _Table(device, TABLE_BYTES)
        self._address = self._count = 0

    def upload(self, stream: Stream, pieces: bytes) -> None:
        size = len(pieces)
        if self._current.used_bytes + size > self._current.size_bytes:
            if self._other.last_read:
                self._other.last_read.synchronize()
            if size > self._other.size_bytes:
                self._other = _Table(self._device, size)
            self._current, self._other = self._other, self._current
            self._current.used_bytes = 0
        table = self._current
        source = table.on_host.address + table.used_bytes
        self._address = table.on_device.address + table.used_bytes
        self._count = size // _native.PIECE_BYTES
        table.used_bytes += size
        ctypes.memmove(source, pieces, size)
        stream.copy(self._address, source, size)

    def launch(self, stream: Stream, to_pool: bool, max_blocks: int) -> DeviceEvent:
        """Run the pieces of the last upload. The caller has ordered `stream` after that."""
        blocks = min(-(-self._count // PIECES_PER_BLOCK), max_blocks)
        stream.launch(self._address, self._count, to_pool, blocks)
        done = self._current.last_read = stream.record()
        return done
