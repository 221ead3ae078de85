"""A drive's extent files: one range of blocks, which holds the payloads and their headers."""

import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvtier import _disk
from kvtier.tiers.base import Buffers
from kvtier.tiers.disk.folder import preallocate
from kvtier.tiers.disk.record import BLOCK_BYTES, Fragments, Rows

FILE_BLOCKS = 2**40 // BLOCK_BYTES
"""A drive can be larger than the largest file of its file system."""


class ExtentFiles:
    """Reads and writes may run on many threads. Each is native code that holds no GIL."""

    def __init__(self, folder: Path, drive_id: int) -> None:
        self.folder = folder
        self.seed = drive_id
        """Seals the headers. It is secret, so that a payload can't pass for one."""
        self.blocks = 0
        self._fds: list[tuple[int, int]] = []
        """Of each file, with O_DIRECT and without."""
        self.scheduler = _disk.Scheduler()
        self._native = self._fds, FILE_BLOCKS, self.scheduler

    def open(self) -> None:
        numbers = [file.suffix[1:] for file in self.folder.glob("extents.*")]
        for number in range(max(map(int, filter(str.isdecimal, numbers)), default=0) + 1):
            if size_bytes := os.fstat(self._file(number)).st_size:
                self.blocks = number * FILE_BLOCKS + size_bytes // BLOCK_BYTES

    def _file(self, number: int) -> int:
        if number == len(self._fds):
            path = self.folder / f"extents.{number}"
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            self._fds.append((fd, fd))
            try:
                self._fds[number] = os.open(path, os.O_RDWR | os.O_DIRECT), fd
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        return self._fds[number][1]

    def _ranges(self, first_block: int, end_block: int) -> Iterator[tuple[int, int, int]]:
        """The blocks as a descriptor, an offset and a size in bytes for each file."""
        while first_block < end_block:
            number, in_file = divmod(first_block, FILE_BLOCKS)
            blocks = min(end_block - first_block, FILE_BLOCKS - in_file)
            yield self._file(number), in_file * BLOCK_BYTES, blocks * BLOCK_BYTES
            first_block += blocks

    def grow(self, blocks: int, *, spare_room: bool) -> None:
        """Lengthen the files to so many blocks, if the file system has room."""
        for fd, offset_bytes, size_bytes in self._ranges(self.blocks, blocks):
            if not preallocate(fd, offset_bytes + size_bytes, spare_room=spare_room):
                return
            self.blocks += size_bytes // BLOCK_BYTES

    def truncate(self, blocks: int) -> None:
        for fd, offset_bytes, _ in self._ranges(blocks, self.blocks):
            os.ftruncate(fd, offset_bytes)
        self.blocks = min(self.blocks, blocks)

    def read(
        self, locations: Rows, fragments: Fragments, into: Sequence[Buffers] | None
    ) -> list[int]:
        """Gives each chunk's errno, or 0. Without buffers, the chunks are only checked."""
        return _disk.read(self._native, locations, fragments, into)

    def write(
        self, records: Rows, fragments: Fragments, stored: Sequence[Buffers], abandoned: _disk.Flag
    ) -> None:
        """Also fills in the records' checksums."""
        _disk.write(self._native, records, fragments, stored, self.seed, abandoned)

    def read_blocks(self, first_block: int, blocks: int) -> tuple[int, bytes]:
        """For recovery. Skips what was never written, and says at which block it began."""
        fd, offset_bytes, size_bytes = next(self._ranges(first_block, first_block + blocks))
        try:
            skipped = (os.lseek(fd, offset_bytes, os.SEEK_DATA) - offset_bytes) // BLOCK_BYTES
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            skipped = FILE_BLOCKS - first_block % FILE_BLOCKS
        if skipped:
            return first_block + skipped, b""
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        data = os.pread(fd, size_bytes, offset_bytes)
        os.posix_fadvise(fd, offset_bytes, size_bytes, os.POSIX_FADV_DONTNEED)
        return first_block, data.ljust(size_bytes, b"\0")

    def wipe_headers(self, locations: Rows) -> None:
        _disk.wipe_headers(self._native, locations)

    def erase(self, first_block: int, blocks: int) -> None:
        for fd, offset_bytes, size_bytes in self._ranges(first_block, first_block + blocks):
            _disk.erase_range(fd, offset_bytes, size_bytes)

    def sync(self) -> None:
        for _, fd in self._fds:
            if not os.fstat(fd).st_nlink:
                raise OSError(errno.ENOENT, "its files have been removed; restart the daemon")
            os.fdatasync(fd)

    def close(self) -> None:
        while self._fds:
            for fd in set(self._fds.pop()):
                os.close(fd)
