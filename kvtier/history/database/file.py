"""The LMDB environment, and the room that its file has on the disk."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import lmdb

from kvtier.core.errors import Damaged
from kvtier.history.database.changes import TABLES, Table

DATA_FILE = "data.mdb"
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_LOCK_BYTES = 8192
_SPARE_BYTES = 8 * 2**20
# A delete copies pages before it frees any. No write that adds data may take these.
_DELETE_RESERVE_BYTES = 2 * 2**20


class Usage(NamedTuple):
    filled_bytes: int
    """The pages that hold rows."""
    allocated_bytes: int
    """What the file has of the disk, without the reserve for deletes."""


class DataFile:
    """Raises `lmdb.Error`, `OSError` and `Damaged`."""

    def __init__(
        self, folder: Path, map_bytes: int, *, syncs: bool = True, is_read_only: bool = False
    ) -> None:
        self.path = folder / DATA_FILE
        self.tables: dict[Table, Any] = {}
        if not is_read_only:
            folder.mkdir(0o700, exist_ok=True)
            # LMDB maps this file, and touching a hole in it on a full disk would be a SIGBUS.
            with (folder / "lock.mdb").open("ab") as lock:
                os.posix_fallocate(lock.fileno(), 0, _LOCK_BYTES)
        self.env = lmdb.open(
            str(folder),
            map_size=map_bytes,
            max_dbs=32,
            mode=0o700,
            readahead=False,
            sync=syncs,
            readonly=is_read_only,
            lock=not is_read_only,
            lib_version=0,
        )
        self._allocated_to = 0

    def create(self, version: int) -> None:
        with self.env.begin(write=True) as transaction:
            transaction.put(b"format", str(version).encode())
            for table in TABLES:
                self.tables[table] = self.env.open_db(table.encode(), txn=transaction)

    def version(self) -> int:
        # Reading past the end of a truncated file would kill the process with SIGBUS.
        if self.path.stat().st_size < self._end_bytes():
            raise Damaged("its file is truncated")
        with self.env.begin() as transaction:
            version = transaction.get(b"format", b"")
        if not version.isdigit():
            raise Damaged("it has no format version")
        return int(version)

    def open_tables(self, tables: tuple[Table, ...]) -> None:
        self.tables = {table: self.env.open_db(table.encode(), create=False) for table in tables}

    def usage(self) -> Usage:
        with self.env.begin() as transaction:
            stats = [transaction.stat(table) for table in self.tables.values()]
        pages = sum(s["branch_pages"] + s["leaf_pages"] + s["overflow_pages"] for s in stats)
        return Usage(pages * _PAGE_BYTES, self.path.stat().st_blocks * 512 - _DELETE_RESERVE_BYTES)

    def grow(self, changes: int, added_bytes: int, *, may_use_reserve: bool = True) -> None:
        """Keep the file ahead of the pages that a transaction may take.

        LMDB leaves a page unwritten if one transaction takes and frees it, and a file that ended
        before such a page would look truncated. The spare room also lets histories be saved for
        a while after something else has filled the disk.
        """
        end = self._end_bytes()
        needed = end + 2 * added_bytes + changes * 32 * 1024 + _DELETE_RESERVE_BYTES
        if needed <= self._allocated_to:
            return
        with self.path.open("r+b") as file:
            if os.fstat(file.fileno()).st_size < needed:
                file.truncate(needed)
            # Few of those pages are really taken, so most of a large estimate stays a hole.
            wanted = added_bytes + _SPARE_BYTES
            for size_bytes in (wanted, added_bytes + _DELETE_RESERVE_BYTES):
                with contextlib.suppress(OSError):
                    os.posix_fallocate(file.fileno(), end, size_bytes)
                    self._allocated_to = end + size_bytes
                    return
        if not may_use_reserve:
            filled_bytes, allocated_bytes = self.usage()
            if filled_bytes + added_bytes > allocated_bytes + shutil.disk_usage(self.path).free:
                raise OSError("the disk is full")

    def _end_bytes(self) -> int:
        return int((self.env.info()["last_pgno"] + 1) * _PAGE_BYTES)

    def close(self) -> None:
        self.env.close()
