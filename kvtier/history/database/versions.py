"""Makes a database of the current format: an empty one, or one from format 1.

Both are built aside, so that a crash at any point leaves what was there, or all that is new.
"""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lmdb

from kvtier.core.errors import StartupError
from kvtier.core.rope import Rope
from kvtier.core.units import format_size
from kvtier.files import sync_folder
from kvtier.history.database.changes import PlainTable, PutOwned, digest_of, numbered_part
from kvtier.history.database.file import DATA_FILE, DataFile
from kvtier.history.database.keys import KEY_FILE, KeyFile
from kvtier.history.database.rows import put_record, put_segments
from kvtier.history.database.sealing import Sealer, checked, with_checksum
from kvtier.wire.v1.records_pb2 import DeletionRecord, SessionRecord

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_DRAFT = "upgrade"
_BATCH_BYTES = 32 * 2**20
_COPIED: tuple[PlainTable, ...] = ("namespaces", "epochs", "deletions", "state")


@contextlib.contextmanager
def _building(draft: Path, map_bytes: int) -> Iterator[tuple[DataFile, KeyFile]]:
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with contextlib.closing(DataFile(draft, map_bytes, syncs=False)) as file:
            file.create(FORMAT_VERSION)
            (draft / KEY_FILE).touch(0o600)
            with contextlib.closing(KeyFile(draft)) as keys:
                yield file, keys
                keys.extend()
            file.grow(0, 0)
            file.env.sync(True)
        sync_folder(draft)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def create(path: Path) -> None:
    draft = path.with_name(path.name + ".new")
    try:
        with _building(draft, 2**24):
            pass
    except (lmdb.Error, OSError) as error:
        raise StartupError(f"can't create {path}: {error}; change data_dir") from None
    draft.rename(path)
    sync_folder(path.parent)


def open_for_upgrade(old: DataFile) -> int:
    """Returns the most room that the upgrade takes."""
    old.open_tables(("sessions", "tokens", "attachments", *_COPIED))
    return int(old.usage().filled_bytes * 1.25) + 2**24


def upgrade(old: DataFile, map_bytes: int) -> None:
    """Copy the rows to a new file, so that the old one's free pages go with it."""
    folder = old.path.parent
    draft, needed = folder / _DRAFT, format_size(open_for_upgrade(old))
    log.info("upgrading the session database in %s, which takes up to %s more", folder, needed)
    try:
        with _building(draft, map_bytes) as (new, keys), old.env.begin() as reading:
            _copy(_OldRows(old, reading), new, keys)
    except (lmdb.CorruptedError, lmdb.PageNotFoundError):
        raise
    except (lmdb.Error, OSError) as error:
        raise StartupError(
            f"the session database in {folder} could not be upgraded ({error}). It is left as it "
            f"is: make sure that its disk has {needed} free, and start again"
        ) from None
    # Format 1 takes no notice of a key file, so the second rename is the one that counts.
    for name in (KEY_FILE, DATA_FILE):
        (draft / name).rename(folder / name)
        sync_folder(folder)


def remove_draft(folder: Path) -> None:
    shutil.rmtree(folder / _DRAFT, ignore_errors=True)


class _OldRows:
    """What is damaged in format 1 is damaged in the copy too, and never a shorter history."""

    def __init__(self, file: DataFile, transaction: Any) -> None:
        self._tables = file.tables
        self._transaction = transaction

    def cursor(self, table: Any) -> Any:
        return self._transaction.cursor(self._tables[table])

    def _get(self, table: Any, key: bytes) -> bytes | None:
        return checked(key, self._transaction.get(key, b"", db=self._tables[table]))

    def session_keys(self) -> list[bytes]:
        """In the order in which both files have their tokens."""
        cursors = (self.cursor(table) for table in ("sessions", "attachments"))
        keys = {key for cursor in cursors for key in cursor.iternext(values=False)}
        return sorted(keys, key=digest_of)

    def of_session(self, key: bytes) -> Iterator[PutOwned]:
        if row := self._get("sessions", key):
            yield put_record(key, SessionRecord.FromString(row))
        else:
            yield PutOwned("sessions", key, b"")
        if (attached := self._get("attachments", key)) is not None:
            yield PutOwned("attachments", key, attached)
        head, segments = digest_of(key)[:20], list[bytes]()
        while segment := self._get("tokens", head + len(segments).to_bytes(4, "big")):
            segments.append(segment)
        parts = put_segments(key, Rope.of(b"".join(segments)))
        for number in parts.numbers:
            yield PutOwned("tokens", key, parts.value_of(number), numbered_part(number))


def _copy(old: _OldRows, new: DataFile, keys: KeyFile) -> None:
    def new_rows() -> Iterator[tuple[Any, bytes, bytes]]:
        for table in _COPIED:
            for key, row in old.cursor(table):
                if table == "deletions" and (value := checked(key, row)) is not None:
                    deletion, key = DeletionRecord.FromString(value), digest_of(key)
                    deletion.digest, deletion.tenant, deletion.id = key, "", ""
                    row = with_checksum(key, deletion.SerializeToString())
                yield table, key, row
        names, sealer = old.session_keys(), Sealer(keys)
        keys.extend(len(names))
        for name in names:
            owner = sealer.owner(keys.take(), name)
            for put in old.of_session(name):
                yield put.table, *owner.seal(put.table, put.part, put.value, put.summary)

    rows, has_more = new_rows(), True
    while has_more:
        has_more, size_bytes = False, 0
        with new.env.begin(write=True) as transaction:
            for table, key, row in rows:
                transaction.put(key, row, db=new.tables[table])
                if (size_bytes := size_bytes + len(row)) > _BATCH_BYTES:
                    has_more = True
                    break
