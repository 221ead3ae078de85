"""Which backup a history came from, for as long as no save has changed it.

An import makes a session now, so the session's own times would put it after every backup.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from kvtier.core.errors import Damaged
from kvtier.history.database import Database, Put, digest_of
from kvtier.history.session import Session, session_key
from kvtier.wire.v1.backup_pb2 import StoredHistory

# The session's version and creation time, which a save or a delete outdates, and then the origin.
_ROW = struct.Struct("<QdQdd")


class Origin(NamedTuple):
    """As the backup gave them."""

    version: int
    created_at: float
    used_at: float


def row(session: Session, stored: StoredHistory) -> Put:
    origin = Origin(stored.version, stored.created_at, stored.used_at)
    value = _ROW.pack(session.history.version, session.created_at, *origin)
    return Put("imports", digest_of(session.key), value)


def read(database: Database, key: bytes, version: int, created_at: float) -> Origin | None:
    try:
        with database.snapshot() as snapshot:
            value = snapshot.get("imports", digest_of(key))
    except Damaged:
        return None
    fields = _ROW.unpack(value) if value else ()
    return Origin(*fields[2:]) if fields[:2] == (version, created_at) else None


def backdate(database: Database, histories: Iterable[StoredHistory]) -> None:
    """For an export. A copy must not pass for newer than the backup that it was made from."""
    for stored in histories:
        key = session_key(stored.tenant, stored.id)
        if origin := read(database, key, stored.version, stored.created_at):
            stored.created_at, stored.used_at = origin.created_at, origin.used_at
