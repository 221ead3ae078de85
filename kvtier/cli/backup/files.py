"""Where a backup is written to and read from: a file, a link to one, a pipe, a device or `-`."""

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO

from kvtier.files import sync_folder

STANDARD = "-"
_STDIN, _STDOUT = 0, 1


def is_stdout(name: str | Path) -> bool:
    """Also under another name, such as /dev/stdout."""
    with contextlib.suppress(OSError):
        return name == STANDARD or os.path.samestat(os.stat(name), os.fstat(_STDOUT))
    return False


def open_input(name: str | Path) -> BufferedReader:
    return open(_STDIN, "rb", closefd=False) if name == STANDARD else open(name, "rb")


def replaced_file(name: str | Path) -> Path | None:
    """The plain file that writing to this name makes or replaces. None for a stream."""
    if is_stdout(name):
        return None
    path = Path(os.path.realpath(name))
    try:
        found = os.stat(name)
    except FileNotFoundError:
        # `realpath` has dropped the slash of what was meant as a folder.
        return None if str(name).endswith("/") else path
    # /dev/fd/N may lead to a file that has no name.
    return path if stat.S_ISREG(found.st_mode) and found.st_nlink else None


@contextlib.contextmanager
def open_output(name: str | Path, suffix: Callable[[], str]) -> Iterator[IO[bytes]]:
    """A plain file is written aside, and takes its place only if the block ends well.

    `suffix` is asked then what to add to that file's name.
    """
    if is_stdout(name):
        sys.stdout.flush()
        with open(_STDOUT, "wb", closefd=False) as stream:
            yield stream
    elif (path := replaced_file(name)) is None:
        with open(name, "wb") as stream:
            yield stream
    else:
        descriptor, draft = tempfile.mkstemp(prefix=".kvtier-export-", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                yield file
                file.flush()
                _inherit(descriptor, path)
                os.fsync(descriptor)
            os.replace(draft, f"{path}{suffix()}")
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise
        # A drop folder can be written, but not opened.
        with contextlib.suppress(PermissionError):
            sync_folder(path.parent)


def _inherit(descriptor: int, path: Path) -> None:
    """Give the new file the old one's owner, group and mode, as far as this user may."""
    try:
        old = path.stat()
    except FileNotFoundError:
        return
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    # What the old group was allowed is not meant for another.
    is_same_group = os.fstat(descriptor).st_gid == old.st_gid
    os.fchmod(descriptor, mode if is_same_group else mode & ~stat.S_IRWXG)
