"""What a daemon must have to itself: its data folder, its sockets, and enough files."""

import contextlib
import fcntl
import os
import resource
import stat
from collections.abc import Iterator
from pathlib import Path

from kvtier.core.errors import PermissionDenied, StartupError
from kvtier.wire.address import UnixAddress, check_private

_FOLDER_LOCK = "daemon.lock"
# The daemon opens about 40 as it starts, and gRPC crashes if it is the one to run out.
_MIN_OPEN_FILES = 128


@contextlib.contextmanager
def _lock(path: Path, what: str, setting: str, folder_mode: int) -> Iterator[int]:
    try:
        path.parent.mkdir(mode=folder_mode, parents=True, exist_ok=True)
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise StartupError(f"can't use {what}: {error}; change {setting}") from None
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(fd, 16).decode(errors="replace").strip() or "unknown"
            raise StartupError(
                f"another kvtier daemon (pid {holder}) is using {what}; "
                f"stop it, or change {setting}"
            ) from None
        yield fd
    finally:
        os.close(fd)


def _sign(fd: int) -> None:
    with contextlib.suppress(OSError):
        os.write(fd, f"{os.getpid():<15}\n".encode())


def _lock_folder(folder: Path) -> contextlib.AbstractContextManager[int]:
    return _lock(folder / _FOLDER_LOCK, f"the folder {folder}", "data_dir", 0o700)


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    with _lock_folder(folder) as fd:
        _sign(fd)
        yield


def check_folder_is_free(folder: Path) -> None:
    """Writes nothing."""
    if os.path.exists(folder / _FOLDER_LOCK):
        with _lock_folder(folder):
            pass


@contextlib.contextmanager
def lock_socket(address: UnixAddress, folder_mode: int) -> Iterator[None]:
    """Without this, gRPC would silently take the path over from a running daemon."""
    path = address.path
    with _lock(path.with_name(path.name + ".lock"), str(address), "listen", folder_mode) as fd:
        _sign(fd)
        check_socket_path(address)
        yield


def check_socket_path(address: UnixAddress) -> None:
    try:
        check_private(address)
    except PermissionDenied as error:
        raise StartupError(str(error)) from None
    if os.path.lexists(path := address.path) and not stat.S_ISSOCK(path.lstat().st_mode):
        raise StartupError(f"{path} exists and is not a socket; change listen")


def check_open_files() -> int:
    """Returns the hard limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < _MIN_OPEN_FILES:
        raise StartupError(
            f"the daemon needs at least {_MIN_OPEN_FILES} open files, but may have {hard}; "
            "raise that limit (ulimit -Hn, or LimitNOFILE)"
        )
    return hard
