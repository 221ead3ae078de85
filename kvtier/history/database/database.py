"""Reads and commits. Every call blocks, and a write is durable."""

import contextlib
import errno
import itertools
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Literal, TypeVar

import lmdb

from kvtier.core.errors import Damaged, StartupError, Unavailable
from kvtier.history.database.changes import (
    TABLES,
    Change,
    OwnedTable,
    PlainTable,
    Table,
    digest_of,
    numbered_part,
)
from kvtier.history.database.file import DATA_FILE, DataFile, Usage
from kvtier.history.database.index import UNNAMED, SessionIndex, entry
from kvtier.history.database.keys import KeyFile
from kvtier.history.database.sealing import Opened, Sealer, checked, slot_of
from kvtier.history.database.versions import FORMAT_VERSION, create, remove_draft, upgrade
from kvtier.history.database.writing import Writer, growth_of

SessionsTable = Literal["sessions"]
_Table = TypeVar("_Table", bound=Table)
_Value = TypeVar("_Value")

_SCAN_ROWS = 512
_MAX_MAP_BYTES = 2**45
# These say nothing of the database, which must not be given up for them.
_LACKS = (lmdb.MemoryError, lmdb.DiskError, lmdb.ReadonlyError, PermissionError)
_LACK_NUMBERS = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class Snapshot:
    """One consistent view of the database."""

    def __init__(self, transaction: Any, tables: dict[Table, Any], sealer: Sealer) -> None:
        self._transaction = transaction
        self._tables = tables
        self._sealer = sealer

    def get(self, table: PlainTable, key: bytes) -> bytes | None:
        if (row := self.raw(table, key)) is None:
            return None
        if (value := checked(key, row)) is None:
            raise Damaged(f"a value in {table} fails its checksum")
        return value

    def owned(self, table: OwnedTable, digest: bytes, part: bytes = b"") -> bytes | None:
        if (row := self.raw(table, digest + part)) is None:
            return None
        if (opened := self._sealer.open(table, digest + part, row)) is None:
            what = (
                "fails its checksum" if slot_of(digest + part, row) is None else "has lost its key"
            )
            raise Damaged(f"a value in {table} {what}")
        return opened.value

    def parts(self, table: OwnedTable, digest: bytes) -> Iterator[bytes]:
        """The session's numbered rows, up to the first that is missing."""
        for number in itertools.count():
            if not (value := self.owned(table, digest, numbered_part(number))):
                return
            yield value

    def rows(self, table: PlainTable, first: bytes, count: int) -> list[tuple[bytes, bytes | None]]:
        return [(key, checked(key, row)) for key, row in self.raw_rows(table, first, count)]

    def owned_rows(
        self, table: OwnedTable, first: bytes, count: int
    ) -> list[tuple[bytes, Opened | None]]:
        rows = self.raw_rows(table, first, count)
        return [(key, self._sealer.open(table, key, row)) for key, row in rows]

    def raw(self, table: Table, key: bytes) -> bytes | None:
        try:
            row: bytes | None = self._transaction.get(key, db=self._tables[table])
        except lmdb.Error as error:
            raise Damaged(str(error)) from None
        return row

    def raw_rows(self, table: Table, first: bytes, count: int) -> list[tuple[bytes, bytes]]:
        cursor = self._transaction.cursor(self._tables[table])
        return list(islice(cursor, count)) if cursor.set_range(first) else []


def refusal(path: Path, error: Exception) -> StartupError:
    if isinstance(error, _LACKS) or getattr(error, "errno", None) in _LACK_NUMBERS:
        return StartupError(
            f"the session database in {path} can't be opened ({error}). It is left as it "
            "is: check the folder's free space and permissions, and the daemon's limits on "
            "open files and address space (ulimit -n and -v)"
        )
    return StartupError(
        f"the session database in {path} is damaged ({error}). It is left as it is: "
        "restore it from a backup, or move it away to start without its histories"
    )


def check_not_empty(path: Path) -> None:
    """LMDB would make a new database of an empty file."""
    if (path / DATA_FILE).stat().st_size == 0:
        raise Damaged("its file is empty")


def check_version(file: DataFile) -> int:
    if (version := file.version()) > FORMAT_VERSION:
        raise StartupError(
            f"the session database in {file.path.parent} has format {version}, and this kvtier "
            f"reads up to {FORMAT_VERSION}. It is left as it is: upgrade kvtier"
        )
    return version


class Database:
    def __init__(self, path: Path, quota_bytes: int | None = None, *, recover: bool = True) -> None:
        """Without `recover`, only plain tables may be read until the caller has called that."""
        self.path = path
        if not path.exists():
            create(path)
        self._commits = 0
        self._readers: dict[object, int] = {}
        """For each open snapshot, how many commits it is sure to see."""
        self._spent: deque[tuple[int, int]] = deque()
        """Slots whose keys are to be destroyed, each after the commit that gave it up."""
        self._first_records: deque[bytes | None] = deque()
        with contextlib.ExitStack() as cleanup:
            try:
                # The map takes addresses alone, and can't safely grow while threads read.
                largest_bytes = max(quota_bytes or 0, shutil.disk_usage(path).total)
                self.map_bytes = min(4 * largest_bytes, _MAX_MAP_BYTES) + 2**30
                self._file = self._open_file(cleanup)
                self._keys = KeyFile(path)
                cleanup.callback(self._keys.close)
                self._sealer = Sealer(self._keys)
                if recover:
                    self.recover()
            except BlockingIOError:
                raise StartupError(f"another process has {path} open; stop it") from None
            except (lmdb.Error, OSError, Damaged) as error:
                raise refusal(path, error) from None
            cleanup.pop_all()

    def _open_file(self, cleanup: contextlib.ExitStack) -> DataFile:
        check_not_empty(self.path)
        file = DataFile(self.path, self.map_bytes)
        cleanup.callback(file.close)
        if check_version(file) < FORMAT_VERSION:
            upgrade(file, self.map_bytes)
            file.close()
            return self._open_file(cleanup)
        remove_draft(self.path)
        file.open_tables(TABLES)
        return file

    def recover(self) -> None:
        """Decrypt each session's record, to index it by name. Raises `Damaged`."""
        entries: dict[bytes, bytes] = {}
        taken: set[int] = set()
        for digest, opened in self.scan_owned("sessions"):
            self._first_records.append(opened.value if opened else None)
            slot, opened = (opened.slot, opened) if opened else self._salvage(digest)
            if opened is None:
                entries[UNNAMED + digest] = entry(slot, b"")
            else:
                entries[opened.session_key] = entry(slot, opened.summary)
            if slot is not None:
                taken.add(slot)
        # Any other key may be that of a delete, or of a commit, that a crash cut short.
        self._spent.extend((0, slot) for slot in self._keys.others(taken))
        self._index = SessionIndex(entries)

    def take_first_records(self) -> Iterator[bytes | None]:
        """Each session's row as it was at the opening, or None where that is damaged. Once only.

        The opening had to decrypt them all, and a start would take as long again to do it twice.
        """
        while self._first_records:
            yield self._first_records.popleft()

    def _salvage(self, digest: bytes) -> tuple[int | None, Opened | None]:
        """A session whose record is damaged has its slot and its name in its attachments too."""
        with self.snapshot() as snapshot:
            row = snapshot.raw("sessions", digest) or b""
            attached = snapshot.raw("attachments", digest) or b""
        slot = slot_of(digest, row)
        opened = self._sealer.open("attachments", digest, attached)
        return slot_of(digest, attached) if slot is None else slot, opened

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Snapshot]:
        reader = object()
        self._readers[reader] = self._commits
        try:
            with self._file.env.begin() as transaction:
                yield Snapshot(transaction, self._file.tables, self._sealer)
        except lmdb.Error as error:
            raise Damaged(str(error)) from None
        finally:
            del self._readers[reader]

    def scan(
        self, table: PlainTable | SessionsTable, first: bytes = b""
    ) -> Iterator[tuple[bytes, bytes | None]]:
        """Keys in order from `first`, each with its value, or with None where that is damaged.

        For `sessions` these are session keys.
        """
        if table == "sessions":
            return self._pages(table, first, self._sessions_by_name)
        return self._pages(table, first, Snapshot.rows)

    def scan_owned(
        self, table: OwnedTable, first: bytes = b""
    ) -> Iterator[tuple[bytes, Opened | None]]:
        """In the order of the file, which is the fastest: by digest, and then by part."""
        return self._pages(table, first, Snapshot.owned_rows)

    def _pages(
        self,
        table: _Table,
        first: bytes,
        read: Callable[[Snapshot, _Table, bytes, int], list[tuple[bytes, _Value]]],
    ) -> Iterator[tuple[bytes, _Value]]:
        """It takes many short snapshots, since a long one would keep LMDB from reusing pages."""
        while True:
            with self.snapshot() as snapshot:
                rows = read(snapshot, table, first, _SCAN_ROWS)
            yield from rows
            if len(rows) < _SCAN_ROWS:
                return
            if rows[-1][0] < first:
                raise Damaged(f"the keys of {table} are out of order")
            first = rows[-1][0] + b"\0"

    def _sessions_by_name(
        self, snapshot: Snapshot, table: SessionsTable, first: bytes, count: int
    ) -> list[tuple[bytes, bytes | None]]:
        rows: list[tuple[bytes, bytes | None]] = []
        # The index may be a commit ahead of the snapshot, or behind it.
        while keys := self.names(first, count - len(rows)):
            for key in keys:
                digest = key[1:] if key.startswith(UNNAMED) else digest_of(key)
                try:
                    if (value := snapshot.owned(table, digest)) is not None:
                        rows.append((key, value or None))
                except Damaged:
                    rows.append((key, None))
            first = keys[-1] + b"\0"
        return rows

    def names(self, first: bytes, count: int) -> list[bytes]:
        """Session keys in order from `first`, from memory."""
        return self._index.names(first, count)

    def summary(self, session_key: bytes) -> bytes:
        """That of the session's last sound row since the database was opened, from memory."""
        return self._index.summary(session_key)

    def usage(self) -> Usage:
        try:
            return self._file.usage()
        except (lmdb.Error, OSError) as error:
            raise Unavailable(f"{self.path} can't be measured: {error}") from None

    def apply(self, changes: Sequence[Change]) -> None:
        """Make all the changes or none."""
        writer = Writer(self._file.tables, self._index, self._sealer, self._take_slot)
        rows, size_bytes, has_content = growth_of(changes)
        try:
            self._file.grow(rows, size_bytes, may_use_reserve=not has_content)
            with self._file.env.begin(write=True) as transaction:
                writer.write(transaction, changes)
        except (lmdb.Error, OSError) as error:
            # Some of its pages may have reached the file.
            self._spent.extend((self._commits, slot) for slot in writer.taken_slots)
            raise Unavailable(f"the history could not be written to {self.path}: {error}") from None
        self._index.update(writer.entries)
        self._commits += 1
        self._spent.extend((self._commits, slot) for slot in writer.freed_slots)

    def _take_slot(self) -> int:
        if not self._keys.has_ready:
            self._renew_spent()
        return self._keys.take()

    @property
    def has_spent_keys(self) -> bool:
        return bool(self._spent)

    def destroy_keys(self) -> None:
        """Overwrite the keys of erased sessions, except those that a snapshot may still need."""
        try:
            self._renew_spent()
        except OSError as error:
            raise Unavailable(
                f"the keys of deleted sessions could not be overwritten in {self.path}: {error}"
            ) from None

    def _renew_spent(self) -> None:
        seen_by_all = min(self._readers.copy().values(), default=self._commits)
        due = [slot for _, slot in takewhile(lambda one: one[0] <= seen_by_all, self._spent)]
        if due:
            self._keys.renew(due)
            for _ in due:
                self._spent.popleft()

    def mend_keys(self) -> bool:
        """Says whether the key file had been damaged since it was read."""
        try:
            return self._keys.mend()
        except OSError as error:
            raise Unavailable(f"the key file in {self.path} can't be checked: {error}") from None

    def close(self) -> None:
        # The next start overwrites whatever this can't.
        with contextlib.suppress(Unavailable):
            self.destroy_keys()
        self._keys.close()
        self._file.close()
