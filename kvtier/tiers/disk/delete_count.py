"""How many deletes a drive has committed, by which an old copy of its folder is told from it.

The count is also synced to the data folder before a delete is acknowledged. So an old copy passes
only if that folder is put back to the same time too.
"""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from kvtier.files import sync_folder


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
    """For one thread at a time. A count is durable when `add` returns.

    Evictions count too, since the tier is not told when their sessions are deleted later.
    """

    def __init__(self, files: Sequence[Path], count: int) -> None:
        """The files are synced in their order, so no crash leaves one ahead of an earlier one."""
        self._files = files
        self._count = count
        self._fds: dict[Path, int] = {}
        self._stack = ExitStack()
        self._write()

    def add(self) -> None:
        self._count += 1
        self._write()

    def _write(self) -> None:
        """In place, which needs no room and no commit of the file system's journal."""
        with suppress(OSError):  # A full file system needs its deletes most.
            for file in self._files:
                fd = self._fds.get(file) or self._open(file)
                os.pwrite(fd, _line(self._count), 0)
                os.fdatasync(fd)

    def _open(self, file: Path) -> int:
        fd = os.open(file, os.O_WRONLY | os.O_CREAT, 0o600)
        self._stack.callback(os.close, fd)
        sync_folder(file.parent)
        return self._fds.setdefault(file, fd)

    def close(self) -> None:
        self._stack.close()
