"""How many deletes a drive has committed, by which an old copy of its folder is told from it."""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from kvtier.files import sync_folder
from kvtier.tiers.disk.workers import Workers

_PAUSE_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0


def _line(count: int) -> bytes:
    digits = f"{count:016x}"
    return f"{digits} {xxh3_64_hexdigest(digits.encode())}\n".encode()


def read_count(file: Path) -> int | None:
    """None if the file is damaged."""
    line = file.read_bytes()[: len(_line(0))] if file.exists() else b""
    if not line:
        return 0
    match = re.match(rb"[0-9a-f]{16}", line)
    return count if match and line == _line(count := int(match[0], 16)) else None


class DeleteCount:
    """For one thread at a time. No delete waits for a sync of it.

    A thread of its own syncs the count, and only then tells `on_durable`. So no crash leaves a
    drive with less than was told.
    """

    def __init__(self, file: Path, count: int, on_durable: Callable[[int], None]) -> None:
        self._folder = file.parent
        self._count = count
        self._on_durable = on_durable
        self._fd = os.open(file, os.O_WRONLY | os.O_CREAT, 0o600)
        self._syncer = Workers("kvtier-disk-count", 1)
        self._is_sync_queued = False
        self._closing = threading.Event()
        if count:
            self._write(count)

    def add(self) -> None:
        self._write(self._count + 1)

    def _write(self, count: int) -> None:
        with suppress(OSError):  # A full file system needs its deletes most.
            os.pwrite(self._fd, _line(count), 0)
            self._count = count
            if not self._is_sync_queued:
                self._is_sync_queued = True
                self._syncer.submit(self._sync, _PATIENCE_SECONDS)

    def _sync(self) -> None:
        self._is_sync_queued = False
        count = self._count
        with suppress(OSError):  # The next delete, or the next start, tries again.
            os.fdatasync(self._fd)
            sync_folder(self._folder)
            self._on_durable(count)
        self._closing.wait(_PAUSE_SECONDS)

    def close(self) -> None:
        self._closing.set()
        if self._syncer.close():
            os.close(self._fd)
