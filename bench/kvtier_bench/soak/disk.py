"""A small file system for the daemon's data, which the soak can really fill."""

import contextlib
import errno
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import lmdb

from kvtier.history.database import digest_of
from kvtier.history.session import session_key
from kvtier_bench.daemon import private_folder
from kvtier_bench.errors import require

_SIZE_BYTES = 256 * 2**20
_MAX_BYTES = 2 * 2**30
_MOUNT = 'mount -t tmpfs -o "size=$1" tmpfs "$2" && echo mounted && exec cat'


@contextlib.contextmanager
def small_disk(given: Path | None, scratch: Path) -> Iterator[Path]:
    """A folder on the given file system, or on a tmpfs that no other process has mounted."""
    if given is not None:
        found = os.statvfs(given)
        require(
            given.is_mount()
            and {path.name for path in given.iterdir()} <= {"lost+found"}
            and _SIZE_BYTES <= found.f_blocks * found.f_frsize <= _MAX_BYTES,
            "--disk will be filled, so it must be where an empty file system of 256MiB to 2GiB "
            "is mounted",
        )
        with private_folder(given) as folder:
            yield folder
        return
    point = scratch.resolve() / "disk"
    point.mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, "sh"]
    command += [str(_SIZE_BYTES), str(point)]
    # The mount lasts while the holder does, and that ends with its input.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        require(
            bool(holder.stdout and holder.stdout.readline()),
            "this user may not mount a tmpfs in a namespace of its own; give --disk",
        )
        yield Path(f"/proc/{holder.pid}/root{point}")


@contextlib.contextmanager
def filled(folder: Path, spare_bytes: int = 0) -> Iterator[None]:
    """Within this, another file takes all the room but `spare_bytes`."""
    path = folder / "filler"
    try:
        with path.open("wb", buffering=0) as file:
            step_bytes = 2**26
            while step_bytes >= 2**12:
                try:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, step_bytes)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    step_bytes //= 4
            file.truncate(max(0, path.stat().st_size - spare_bytes))
        yield
    finally:
        path.unlink(missing_ok=True)


def flip(file: Path, offsets: list[int]) -> None:
    with file.open("r+b", buffering=0) as opened:
        for offset in offsets:
            byte = os.pread(opened.fileno(), 1, offset)[0]
            os.pwrite(opened.fileno(), bytes([byte ^ 1 << offset % 8]), offset)


def flip_copies(file: Path, needle: bytes) -> bool:
    """Damage every copy, since LMDB keeps old pages around. Says whether there was one."""
    data, offsets = file.read_bytes(), [-1]
    while (at := data.find(needle, offsets[-1] + 1)) >= 0:
        offsets.append(at)
    flip(file, offsets[1:])
    return len(offsets) > 1


def kv_files(drive: Path) -> list[Path]:
    """Its index and its extent files, unless they are empty."""
    files = [*drive.glob("index.mdb"), *drive.glob("extents.*")]
    return [file for file in files if file.stat().st_size]


def stored_row(
    data_dir: Path, table: str, tenant: str, session_id: str, part: bytes = b""
) -> bytes:
    """The encrypted bytes by which one of a session's rows can be found in the file."""
    key = digest_of(session_key(tenant, session_id)) + part
    folder = str(data_dir / "sessions")
    with lmdb.open(folder, readonly=True, lock=False, max_dbs=32, lib_version=0) as env:
        rows = env.open_db(table.encode(), create=False)
        with env.begin(db=rows) as transaction:
            if (row := transaction.get(key)) is None:
                raise LookupError(f"session {session_id!r} has no such row in {table}")
            return bytes(row[-16:])
