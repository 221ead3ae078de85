"""The LMDB environment that holds histories. Every call blocks, and a write is durable."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import lmdb
import xxhash

from kvtier.core.errors import Error, StartupError, Unavailable

FORMAT_VERSION = 1
Table = Literal[
    "sessions",
    "tokens",
    "attachments",
    "namespaces",
    "epochs",
    "deletions",
    "state",
    "deleted",
    "deleted_order",
]
_TABLES: tuple[Table, ...] = get_args(Table)
_CHECKSUM_BYTES = 8
_SPARE_BYTES = 8 * 2**20
_SCAN_ROWS = 512


class Put(NamedTuple):
    table: Table
    key: bytes
    value: bytes


class Delete(NamedTuple):
    """Removes the keys from `first` to `last`, both included."""

    table: Table
    first: bytes
    last: bytes


Change = Put | Delete


class Damaged(Error):
    """What was stored does not read back."""


def _checksum(key: bytes, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(key))


def _unseal(key: bytes, sealed: bytes) -> bytes | None:
    value = sealed[_CHECKSUM_BYTES:]
    return value if sealed[:_CHECKSUM_BYTES] == _checksum(key, value) else None


class Snapshot:
    """One consistent view of the database."""

    def __init__(self, transaction: Any, tables: dict[Table, Any]) -> None:
        self._transaction = transaction
        self._tables = tables

    def get(self, table: Table, key: bytes) -> bytes | None:
        sealed = self._transaction.get(key, db=self._tables[table])
        if sealed is None:
            return None
        if (value := _unseal(key, sealed)) is None:
            raise Damaged(f"a value in {table} fails its checksum")
        return value

    def rows(self, table: Table, first: bytes, count: int) -> list[tuple[bytes, bytes | None]]:
        cursor = self._transaction.cursor(self._tables[table])
        if not cursor.set_range(first):
            return []
        return [
            (key, _unseal(key, sealed))
            for _, (key, sealed) in zip(range(count), cursor, strict=False)
        ]


class Database:
    def __init__(self, path: Path, quota_bytes: int) -> None:
        self.path = path
        if not path.exists():
            self._create()
        self._file = path / "data.mdb"
        try:
            if self._file.stat().st_size == 0:
                raise Damaged("its file is empty")
            self._env = self._open(path, map_size=4 * quota_bytes + 2**30)
            self._check()
        except (lmdb.Error, OSError, Damaged) as error:
            raise self.refusal(error) from None

    def refusal(self, error: Exception) -> StartupError:
        return StartupError(
            f"the session database in {self.path} is damaged ({error}). It is left as it is: "
            "restore it from a backup, or move it away to start without its histories"
        )

    @staticmethod
    def _open(path: Path, map_size: int) -> Any:
        return lmdb.open(
            str(path), map_size=map_size, max_dbs=32, mode=0o700, readahead=False, lib_version=0
        )

    def _create(self) -> None:
        """Build it aside, so that a folder without a whole database always means damage."""
        draft = self.path.with_name(self.path.name + ".new")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            with self._open(draft, map_size=2**20) as env, env.begin(write=True) as transaction:
                transaction.put(b"format", str(FORMAT_VERSION).encode())
                for table in _TABLES:
                    env.open_db(table.encode(), txn=transaction)
        except lmdb.Error as error:
            raise StartupError(f"can't create {self.path}: {error}; change data_dir") from None
        _sync_folder(draft)
        draft.rename(self.path)
        _sync_folder(self.path.parent)

    def _check(self) -> None:
        # Reading past the end of a truncated file would kill the process with SIGBUS.
        if self._file.stat().st_size < self._used_bytes():
            raise Damaged("its file is truncated")
        with self._env.begin() as transaction:
            version = transaction.get(b"format", b"")
        if not version.isdigit():
            raise Damaged("it has no format version")
        if int(version) > FORMAT_VERSION:
            raise StartupError(
                f"the session database in {self.path} has format {int(version)}, and this kvtier "
                f"reads up to {FORMAT_VERSION}. It is left as it is: upgrade kvtier"
            )
        self._tables = {
            table: self._env.open_db(table.encode(), create=table.startswith("deleted"))
            for table in _TABLES
        }

    def _used_bytes(self) -> int:
        return int((self._env.info()["last_pgno"] + 1) * os.sysconf("SC_PAGE_SIZE"))

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        try:
            with self._env.begin() as transaction:
                yield Snapshot(transaction, self._tables)
        except lmdb.Error as error:
            raise Damaged(str(error)) from None

    def scan(self, table: Table, first: bytes = b"") -> Iterator[tuple[bytes, bytes | None]]:
        """Keys in order from `first`, each with its value, or with None where that is damaged.

        It takes many short snapshots, since a long one would keep LMDB from reusing pages.
        """
        while True:
            with self.snapshot() as snapshot:
                rows = snapshot.rows(table, first, _SCAN_ROWS)
            yield from rows
            if len(rows) < _SCAN_ROWS:
                return
            if rows[-1][0] < first:
                raise Damaged(f"the keys of {table} are out of order")
            first = rows[-1][0] + b"\0"

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all the changes or none. For one thread only."""
        try:
            self._grow(sum(2 * len(change[2]) + 32 * 1024 for change in changes))
            with self._env.begin(write=True) as transaction:
                for change in changes:
                    table = self._tables[change.table]
                    if isinstance(change, Put):
                        sealed = _checksum(change.key, change.value) + change.value
                        transaction.put(change.key, sealed, db=table)
                    else:
                        cursor = transaction.cursor(table)
                        while cursor.set_range(change.first) and cursor.key() <= change.last:
                            cursor.delete()
        except (lmdb.Error, OSError) as error:
            raise Unavailable(f"the history could not be written to {self.path}: {error}") from None

    def _grow(self, by_bytes: int) -> None:
        """Keep the file ahead of its pages.

        LMDB leaves a page unwritten if one transaction takes and frees it, and a file that ended
        before such a page would look truncated. The spare room also lets histories be saved for
        a while after something else has filled the disk.
        """
        used = self._used_bytes()
        needed = used + by_bytes + 2**20
        if self._file.stat().st_size < needed:
            with self._file.open("r+b") as file:
                file.truncate(needed)
                with contextlib.suppress(OSError):
                    os.posix_fallocate(file.fileno(), needed - 2**20, _SPARE_BYTES)

    def close(self) -> None:
        self._env.close()


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
