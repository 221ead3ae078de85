"""The session database: LMDB, with each session's rows encrypted under a key of its own.

LMDB leaves old bytes in free pages, so a delete overwrites the session's key instead. Every call
blocks. Any thread may read; one thread, the `Journal`'s, calls `apply` and `destroy_keys`.
"""

from kvtier.history.database.changes import (
    Change,
    Delete,
    Erase,
    PlainTable,
    Put,
    PutOwned,
    Table,
    digest_of,
)
from kvtier.history.database.database import Database, Snapshot

__all__ = [
    "Change",
    "Database",
    "Delete",
    "Erase",
    "PlainTable",
    "Put",
    "PutOwned",
    "Snapshot",
    "Table",
    "digest_of",
]
