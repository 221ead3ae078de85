"""One LMDB file: its transactions, and the room that they need.

Only the writer's thread enters LMDB. Readers find their pages through a checked `Snapshot`, so
there are no read transactions to hold back the reuse of pages.
"""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lmdb

from kvtier._btree import Damaged, Snapshot
from kvtier.tiers.base import TierFull
from kvtier.tiers.disk.slices import PAGE_BYTES, Slice

FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_GROWTH_BYTES = 64 * 2**20
_SPARED_BYTES = 4 * 2**30
_MAX_CHUNKS = 512
_COPIED_PAGES = 16
"""A bound on the tree pages that LMDB copies to change one chunk."""


def reserve_pages(file_pages: int) -> int:
    """Pages that no write may take, since a delete needs free pages too."""
    return max(128, file_pages // 128)


def capacity_bytes(quota_bytes: int) -> int:
    """A tenth stays free, so that long runs of pages keep turning up in a churned file."""
    pages = quota_bytes // PAGE_BYTES
    return (pages - reserve_pages(pages)) * 9 // 10 * PAGE_BYTES


class LmdbFile:
    @staticmethod
    def create(path: Path) -> None:
        with _open_lmdb(path, 64 * PAGE_BYTES) as env:
            with env.begin(write=True) as txn:
                env.open_db(b"chunks", txn)
                env.open_db(b"slices", txn)
            env.sync(True)

    def __init__(self, path: Path, quota_bytes: int) -> None:
        """Raises `Damaged` before LMDB sees a file that could crash it."""
        self._quota_pages = quota_bytes // PAGE_BYTES
        self._snapshot_lock = threading.Lock()
        with ExitStack() as stack:
            self.fd = os.open(path, os.O_RDWR)
            stack.callback(os.close, self.fd)
            os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_RANDOM)
            self._snapshot = Snapshot(self.fd, PAGE_BYTES)
            self.orphans = self._snapshot.check()
            """The bodies that no record named when the file was opened."""
            # The pages that a commit frees can't be used by the very next one.
            self._held_pages = self._snapshot.end_pages - self._snapshot.live_pages
            self._file_pages = self._snapshot.end_pages
            if os.fstat(self.fd).st_size > quota_bytes:
                os.ftruncate(self.fd, max(self._quota_pages, self._file_pages) * PAGE_BYTES)
            self._allocate(os.fstat(self.fd).st_size // PAGE_BYTES)
            self._env = stack.enter_context(_open_lmdb(path, self._file_pages * PAGE_BYTES))
            with self._env.begin(write=True) as txn:
                self.chunks_db = self._env.open_db(b"chunks", txn, create=False)
                self.slices_db = self._env.open_db(b"slices", txn, create=False)
            self.direct_fd = _open_direct(path)
            if self.direct_fd is not None:
                stack.callback(os.close, self.direct_fd)
            self._stack = stack.pop_all()

    @property
    def over_quota(self) -> bool:
        return self._file_pages > self._quota_pages

    def records(self, prefix: bytes, value_bytes: int) -> bytes:
        """The chunks' keys that start with `prefix`, each followed by the head of its value."""
        with self._snapshot_lock:
            return self._snapshot.records(prefix, value_bytes)

    def slices(self, body: bytes) -> list[Slice]:
        with self._snapshot_lock:
            return self._snapshot.slices(body)

    def checked_slices(self, body: bytes) -> list[Slice]:
        """`slices`, for a delete. Raises `Damaged` if freeing their pages could crash LMDB."""
        self._snapshot.check_slices(found := self.slices(body))
        return found

    def make_room(self, pages: int) -> None:
        """Allocate ahead of LMDB, so that a full file system refuses writes but never deletes."""
        self.check_length()
        wanted = self._snapshot.end_pages + pages + reserve_pages(self._file_pages + pages)
        if self._file_pages < min(wanted, self._quota_pages) and not self._grow(
            min(wanted + _GROWTH_BYTES // PAGE_BYTES, self._quota_pages)
        ):
            self._grow(min(wanted, self._quota_pages))
        if self._held_pages:
            self.release_held_pages()
        if self._spare_pages() < pages + reserve_pages(self._file_pages):
            full = "its file system" if self._file_pages < self._quota_pages else "its quota"
            raise TierFull(f"the disk tier has filled {full}")

    def _grow(self, pages: int) -> bool:
        """Histories need the file system too. Where little is free, each gets half."""
        stats = os.fstatvfs(self.fd)
        spared_bytes = min(stats.f_blocks * stats.f_frsize // 10, _SPARED_BYTES, pages * PAGE_BYTES)
        left_bytes = stats.f_bavail * stats.f_frsize - (pages - self._file_pages) * PAGE_BYTES
        return (left_bytes >= spared_bytes or not stats.f_blocks) and self._allocate(pages)

    def _allocate(self, pages: int) -> bool:
        if pages > self._file_pages:
            try:
                start = self._file_pages * PAGE_BYTES
                os.posix_fallocate(self.fd, start, pages * PAGE_BYTES - start)
            except OSError as error:
                if error.errno not in FULL_ERRNOS:
                    raise
                # What it did get would be the last room that the sessions have.
                os.ftruncate(self.fd, start)
                return False
            self._file_pages = pages
        return True

    def _spare_pages(self) -> int:
        return self._file_pages - self._snapshot.live_pages - self._held_pages

    def batch_chunks(self) -> int:
        """A commit that copied into all of the spare pages would leave none for the next one."""
        pages = self._spare_pages() // 3
        if self._snapshot.tree_pages <= pages:
            return _MAX_CHUNKS
        return max(1, min(pages // _COPIED_PAGES, _MAX_CHUNKS))

    def release_held_pages(self) -> None:
        with self.transaction() as txn:
            # LMDB skips a commit that changes nothing. No chunk has a key this short.
            txn.put(b"-", b"", db=self.chunks_db)
            txn.delete(b"-", db=self.chunks_db)
        self._held_pages = 0

    def check_length(self) -> None:
        if os.fstat(self.fd).st_size < self._file_pages * PAGE_BYTES:
            raise Damaged("the file was truncated")

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        self.check_length()
        self._env.set_mapsize(self._file_pages * PAGE_BYTES)
        try:
            with self._env.begin(write=True) as txn:
                yield txn
        finally:
            # Mapping the file anew unmaps the pages that LMDB looked at.
            self._env.set_mapsize(self._file_pages * PAGE_BYTES)
        snapshot = Snapshot(self.fd, PAGE_BYTES)
        self._held_pages = max(0, self._snapshot.live_pages - snapshot.live_pages)
        with self._snapshot_lock:
            self._snapshot = snapshot

    def sync(self) -> None:
        """Each commit syncs its pages, and the commit before it. This syncs the last one."""
        self._env.sync(True)

    def close(self) -> None:
        self._stack.close()


def _open_direct(path: Path) -> int | None:
    try:
        return os.open(path, os.O_RDWR | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return None


def _open_lmdb(path: Path, map_bytes: int) -> lmdb.Environment:
    return lmdb.Environment(
        str(path),
        map_size=map_bytes,
        subdir=False,
        metasync=False,
        mode=0o600,
        readahead=False,
        max_dbs=2,
        lock=False,  # The folder is locked.
        lib_version=0,
    )
