"""Reads the file of disk format 1, and gives its room back piece by piece.

The file is an LMDB environment. `chunks` has a record for each chunk, which ends with a random
name, the body. `slices` has the stored bytes under that name, in values that fill whole pages.
"""

import ctypes
import mmap
import os
import signal
import struct
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import LifoQueue
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_digest

from kvtier.core.chunks import ChunkInfo
from kvtier.tiers.disk.migration import locator

READERS = 4
"""How many threads may read at once."""

_FIELDS = struct.Struct("<32s32s32sQIQdBQQ")
_PAGE_BYTES = min(mmap.PAGESIZE, 2**15)
_HEADER_BYTES = 16
_PAYLOAD_BYTES = {
    257 * _PAGE_BYTES - _HEADER_BYTES: 256 * _PAGE_BYTES,
    16 * _PAGE_BYTES - _HEADER_BYTES: 16 * _PAGE_BYTES - _HEADER_BYTES,
    _PAGE_BYTES - _HEADER_BYTES: _PAGE_BYTES - _HEADER_BYTES,
}
"""By the size of a slice. What is not payload is padding at its front."""
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_MAX_CRASHES = 50
"""For each reader. With damage near the root, every lookup would cost a new process."""
_PUNCH_HOLE_KEEP_SIZE = 3

_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class OldRecord(NamedTuple):
    chunk: ChunkInfo
    used_at: float
    coding: int
    stored_bytes: int
    checksum: int
    body: bytes


class OldSlice(NamedTuple):
    start: int
    """Its offset in the chunk's stored bytes."""
    offset_bytes: int
    size_bytes: int


class OldFile:
    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDWR)
        self.is_damaged = False
        """Whether a record or a part of the tree was unreadable."""
        self._locators: LifoQueue[_LocatorProcess] = LifoQueue()
        for _ in range(READERS):
            self._locators.put(_LocatorProcess(path))

    def trim(self) -> None:
        """Frees what was allocated past LMDB's last page.

        A truncated file gets zeros for what it has lost, which LMDB can read without a SIGBUS.
        """
        os.fsync(self._fd)
        if length := self._ask(locator.LENGTH):
            with suppress(OSError, OverflowError):
                os.ftruncate(self._fd, int(length))

    def records(self, first_byte: int) -> list[OldRecord]:
        """The sound records of the chunks whose keys start with this byte."""
        entries = self._ask(locator.RECORDS + bytes([first_byte]))
        records = []
        for fields, seal, body in struct.iter_unpack(f"{_FIELDS.size}s8s32s", entries):
            if xxh3_64_digest(fields) == seal:
                values = _FIELDS.unpack(fields)
                records.append(OldRecord._make((ChunkInfo._make(values[:6]), *values[6:], body)))
            else:
                self.is_damaged = True
        return records

    def slices(self, record: OldRecord) -> list[OldSlice]:
        found = locator.SLICE.iter_unpack(self._ask(locator.SLICES + record.body))
        return [
            OldSlice(start, offset_bytes, size_bytes)
            for start, offset_bytes, size_bytes in found
            if size_bytes in _PAYLOAD_BYTES and offset_bytes % _PAGE_BYTES == _HEADER_BYTES
        ]

    def read(self, record: OldRecord, slices: Iterable[OldSlice], into: memoryview) -> bool:
        """Returns whether `into` now has the chunk's stored bytes."""
        try:
            for start, offset_bytes, size_bytes in slices:
                payload_bytes = _PAYLOAD_BYTES[size_bytes]
                payload = into[start : start + payload_bytes]
                os.preadv(self._fd, [payload], offset_bytes + size_bytes - payload_bytes)
        except (OSError, OverflowError):
            return False
        digest = xxh3_64(record.chunk.key)
        digest.update(into)
        return digest.intdigest() == record.checksum

    def release(self, slices: Iterable[OldSlice]) -> bool:
        """Punches the slices out of the file. Returns False if the file system can't.

        A slice has its pages to itself, so the tree and every other chunk stay readable.
        """
        runs: list[list[int]] = []
        for _, offset_bytes, size_bytes in sorted(slices, key=lambda piece: piece.offset_bytes):
            start, end = offset_bytes - _HEADER_BYTES, offset_bytes + size_bytes
            if runs and runs[-1][1] == start:
                runs[-1][1] = end
            else:
                runs.append([start, end])
        for start, end in runs:
            if _fallocate(self._fd, _PUNCH_HOLE_KEEP_SIZE, start, end - start):
                return False
        os.fsync(self._fd)  # A journalling file system reuses the blocks only after a commit.
        return True

    def _ask(self, request: bytes) -> bytes:
        process = self._locators.get()
        try:
            reply = process.ask(request)
        finally:
            self._locators.put(process)
        if not reply.endswith(b"\1"):
            self.is_damaged = True
        return reply[:-1]

    def close(self) -> None:
        while not self._locators.empty():
            self._locators.get().close()
        os.close(self._fd)


class _LocatorProcess:
    """Starts at the first request, and again after a crash. It ends when the daemon does."""

    def __init__(self, path: Path) -> None:
        self._command = [sys.executable, "-P", locator.__file__, str(path)]
        self._process: subprocess.Popen[bytes] | None = None
        self._crashes = 0

    def ask(self, request: bytes) -> bytes:
        """The reply is empty if the request crashed LMDB."""
        if self._crashes >= _MAX_CRASHES:
            return b""
        if not self._process:
            self._connection, theirs = Pipe()
            with theirs:
                self._process = subprocess.Popen(self._command, stdin=theirs.fileno())
        try:
            self._connection.send_bytes(request)
            return self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            # Any other end, such as a kill for memory, says nothing about the file.
            if -(code := self.close()) not in _CRASHES:
                raise OSError(f"the process that reads it ended with code {code}") from None
            self._crashes += 1
            return b""

    def close(self) -> int:
        """Returns the exit code."""
        process, self._process = self._process, None
        if not process:
            return 0
        self._connection.close()
        return process.wait()
