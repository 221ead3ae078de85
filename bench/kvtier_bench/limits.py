"""What the hardware can do with no kvtier in the way.

The drive's limit is that of the fastest of six patterns, from 4 MiB calls one at a time to 256 KiB
calls 32 deep. Each thread reuses one buffer, so the limit does less work than a restore, which
fills distinct memory, hashes it and copies it. The write limit is given with and without a final
fdatasync, since the calls alone may only fill a drive's or a hypervisor's cache.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvtier.core.units import format_size
from kvtier_bench.daemon import private_folder
from kvtier_bench.errors import BenchError, require
from kvtier_bench.report import Progress
from kvtier_bench.stats import timed

CALL_BYTES = 4 * 2**20
MEMCPY, DIRECT_READ, DIRECT_WRITE = "memcpy", "O_DIRECT read", "O_DIRECT write"
SYNCED_WRITE, NEW_FILE_WRITE = "O_DIRECT write + sync", "O_DIRECT write of a new file + sync"
_TRIALS = 3

Limit = Callable[[], dict[str, float]]
"""Each call measures anew. It gives seconds per byte, by the name of each way to count them."""


class Pattern(NamedTuple):
    """How a sweep through a file is cut into calls, and how many are under way at once."""

    call_bytes: int
    depth: int

    def __str__(self) -> str:
        return f"{format_size(self.call_bytes)} calls, {self.depth} deep"


PATTERNS = (
    Pattern(CALL_BYTES, 1),
    Pattern(CALL_BYTES, 2),
    Pattern(CALL_BYTES, 8),
    Pattern(CALL_BYTES // 4, 4),
    Pattern(CALL_BYTES // 4, 16),
    Pattern(CALL_BYTES // 16, 32),
)
_Call = Callable[[int, list[memoryview], int], int]


def memcpy_limit(size_bytes: int) -> Limit:
    """One call of the C library's copy, on one thread, between touched buffers."""
    source, target = np.full(size_bytes, 1, np.uint8), np.full(size_bytes, 2, np.uint8)

    def measure() -> dict[str, float]:
        _, span = timed(lambda: ctypes.memmove(target.ctypes.data, source.ctypes.data, size_bytes))
        return {MEMCPY: span.seconds / size_bytes}

    return measure


class DiskLimits:
    """Made by `disk_limits`. Each direction goes by the pattern that was fastest in its trials."""

    def __init__(
        self, folder: Path, fd: int, size_bytes: int, threads: Executor, progress: Progress
    ) -> None:
        self._folder, self._fd, self._threads, self._progress = folder, fd, threads, progress
        self._size_bytes = -(-size_bytes // CALL_BYTES) * CALL_BYTES
        self._best: dict[_Call, Pattern] = {}
        # O_DIRECT needs aligned memory, which a mapping is. In scattered pages a call becomes many
        # requests, and the limit would vary severalfold with the luck of the allocation.
        memory = mmap.mmap(
            -1, max(one.call_bytes * one.depth for one in PATTERNS), mmap.MAP_PRIVATE
        )
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory.write(os.urandom(len(memory)))
        self._buffer = memoryview(memory)
        self._sweep(os.pwritev, fd, PATTERNS[0])
        os.fdatasync(fd)

    def read(self) -> dict[str, float]:
        return {DIRECT_READ: self._sweep(os.preadv, self._fd, self._pattern(os.preadv))}

    def write(self) -> dict[str, float]:
        """The calls alone may fill only a drive's or a hypervisor's cache. A flush is durable."""
        calls = self._sweep(os.pwritev, self._fd, self._pattern(os.pwritev))
        return {DIRECT_WRITE: calls, SYNCED_WRITE: calls + self._sync(self._fd)}

    def write_new_file(self) -> dict[str, float]:
        """Into blocks that are allocated and were never written, as those of a new tier are."""
        pattern, path = self._pattern(os.pwritev), self._folder / "new"
        with _open_direct(path) as fd:
            path.unlink()
            os.posix_fallocate(fd, 0, self._size_bytes)
            return {NEW_FILE_WRITE: self._sweep(os.pwritev, fd, pattern) + self._sync(fd)}

    def _pattern(self, call: _Call) -> Pattern:
        if call not in self._best:
            trials: dict[Pattern, list[float]] = {pattern: [] for pattern in PATTERNS}
            for _ in range(_TRIALS):
                for pattern, found in trials.items():
                    found.append(self._sweep(call, self._fd, pattern))
                    os.fdatasync(self._fd)
            self._best[call] = min(trials, key=lambda one: statistics.median(trials[one]))
            self._progress(f"the drive's {call.__name__} is fastest in {self._best[call]}")
        return self._best[call]

    def _sweep(self, call: _Call, fd: int, pattern: Pattern) -> float:
        call_bytes, depth = pattern
        offsets = iter(range(0, self._size_bytes, call_bytes))

        def take_turns(thread: int) -> int:
            buffer = self._buffer[thread * call_bytes :][:call_bytes]
            return sum(call(fd, [buffer], offset) for offset in offsets)

        moved_bytes, span = timed(lambda: sum(self._threads.map(take_turns, range(depth))))
        require(moved_bytes == self._size_bytes, f"the disk of {self._folder.parent} is full")
        return span.seconds / self._size_bytes

    def _sync(self, fd: int) -> float:
        return timed(lambda: os.fdatasync(fd))[1].seconds / self._size_bytes


@contextlib.contextmanager
def _open_direct(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def disk_limits(parent: Path, size_bytes: int, progress: Progress) -> Iterator[DiskLimits]:
    """O_DIRECT calls through a file whose blocks are already written."""
    with private_folder(parent) as folder, contextlib.ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(max(one.depth for one in PATTERNS)))
        try:
            fd = cleanup.enter_context(_open_direct(folder / "limit"))
            limits = DiskLimits(folder, fd, size_bytes, threads, progress)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            raise BenchError(
                f"the file system of {parent} refuses O_DIRECT, so the disk's limit can't be "
                "measured; choose a folder on a local disk with --folder"
            ) from None
        yield limits
