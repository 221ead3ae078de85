"""A drive's folder: who owns it, which format its files have, and how far they may grow."""

import errno
import fcntl
import os
import re
import secrets
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from kvtier.core.errors import StartupError

FORMAT = 2
FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SPARED_BYTES = 4 * 2**30


def format_line(version: int) -> bytes:
    """The hash tells a flipped digit, which is damage, from a newer format, which is refused."""
    name = f"kvtier-disk {version}".encode()
    return name + f" {xxh3_64_hexdigest(name)}\n".encode()


def preallocate(fd: int, size_bytes: int, *, spare_room: bool) -> bool:
    """Lengthen a file, unless its file system is too full. Says whether it is that long now.

    Histories may need the file system too. Where little is free, `spare_room` leaves them half.
    """
    start = os.fstat(fd).st_size
    if size_bytes <= start:
        return True
    stats = os.fstatvfs(fd)
    spared_bytes = min(stats.f_blocks * stats.f_frsize // 10, _SPARED_BYTES, size_bytes)
    left_bytes = stats.f_bavail * stats.f_frsize - (size_bytes - start)
    # Some network and FUSE file systems give their size as 0.
    if spare_room and stats.f_blocks and left_bytes < spared_bytes:
        return False
    try:
        os.posix_fallocate(fd, start, size_bytes - start)
    except OSError as error:
        if error.errno not in FULL_ERRNOS:
            raise
        # What it did get would be the last room that the histories have.
        os.ftruncate(fd, start)
        return False
    return True


class Folder:
    """Locked for as long as it is open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = path / "index.mdb"
        self.draft = path / "index.new"
        """An index that is being built. It takes the place of `index` by a rename."""
        self.delete_count = path / "deletes"
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise StartupError(
                f"another daemon is using {path}; stop it, or choose another data_dir or disk_dirs"
            ) from None

    def check_format(self) -> None:
        line = self._read("format")
        match = re.fullmatch(rb"kvtier-disk (\d{1,9}) \w+\n", line)
        if match and line == format_line(version := int(match[1])) and version > FORMAT:
            raise StartupError(
                f"{self.path} has disk format {version}, and this kvtier reads up to {FORMAT}; "
                "upgrade kvtier, or delete that folder, which holds only KV"
            )

    def prepare(self) -> None:
        """Refuse a newer format, and otherwise leave the folder in this one."""
        self.check_format()
        self.draft.unlink(missing_ok=True)
        if self._read("format") != format_line(FORMAT):
            self._write("format", format_line(FORMAT))

    def identify(self) -> int:
        """The drive's random id, which it keeps wherever it is mounted."""
        if not re.fullmatch(rb"[0-9a-f]{16}\n", line := self._read("id")):
            self._write("id", line := f"{secrets.token_hex(8)}\n".encode())
        return int(line, 16)

    def empty(self) -> None:
        """Remove every chunk. The id goes last, so that the next start finishes what this began."""
        for file in [self.index, *self.path.glob("extents.*")]:
            file.unlink(missing_ok=True)
        self.sync()
        (self.path / "id").unlink()

    def adopt_draft(self) -> None:
        self.draft.replace(self.index)
        self.sync()

    def sync(self) -> None:
        os.fsync(self._fd)

    def _read(self, name: str) -> bytes:
        return (self.path / name).read_bytes() if (self.path / name).exists() else b""

    def _write(self, name: str, line: bytes) -> None:
        """In place, so that it works on a full file system."""
        with open(os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o600), "wb", 0) as file:
            file.write(line)
            file.truncate()
            os.fsync(file.fileno())
        self.sync()

    def close(self) -> None:
        os.close(self._fd)
