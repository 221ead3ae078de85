"""What a start would find in a session database. It writes nothing, and takes no lock."""

import contextlib
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import lmdb

from kvtier.core.errors import Damaged
from kvtier.history.database.changes import TABLES, PlainTable
from kvtier.history.database.database import check_not_empty, check_version, refusal
from kvtier.history.database.file import DataFile
from kvtier.history.database.keys import Keys, key_path
from kvtier.history.database.sealing import Sealer, checked
from kvtier.history.database.versions import FORMAT_VERSION, open_for_upgrade

_VITAL: tuple[PlainTable, ...] = ("epochs", "namespaces", "deletions")
"""Without one of their rows, invalidated KV or a deleted session could come back."""


class Inspection(NamedTuple):
    sessions: int
    damaged: int
    """The sessions whose record fails its checksum."""
    keyless: int
    """Those whose record is sound, but which the key file does not decrypt."""
    upgrade_bytes: int
    """The room that the upgrade of an older format may take, or 0."""


def inspect(path: Path) -> Inspection:
    """Raises the `StartupError` of a start. Beside a daemon's commits, the answer means nothing."""
    try:
        for part in (path, *path.iterdir()):
            if not os.access(part, os.R_OK | os.W_OK):
                raise PermissionError(f"this user can't write {part}")
        check_not_empty(path)
        with contextlib.closing(DataFile(path, 0, is_read_only=True)) as file:
            if check_version(file) < FORMAT_VERSION:
                return _count(file, None, open_for_upgrade(file))
            file.open_tables(TABLES)
            return _count(file, Sealer(Keys(key_path(path).read_bytes())), 0)
    except (lmdb.Error, OSError, Damaged) as error:
        raise refusal(path, error) from None


def _count(file: DataFile, sealer: Sealer | None, upgrade_bytes: int) -> Inspection:
    found = Counter[str]()
    with file.env.begin() as transaction:
        for table in _VITAL:
            if any(checked(*row) is None for row in transaction.cursor(file.tables[table])):
                raise Damaged(f"a value in {table} fails its checksum")
        for key, row in transaction.cursor(file.tables["sessions"]):
            if checked(key, row) is None:
                found["damaged"] += 1
            else:
                found["keyless" if sealer and not sealer.open("sessions", key, row) else ""] += 1
    return Inspection(found.total(), found["damaged"], found["keyless"], upgrade_bytes)
