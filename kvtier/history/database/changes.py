"""The database's tables, and the changes that a commit can make to them."""

import hashlib
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

OwnedTable = Literal["sessions", "tokens", "attachments", "replaced", "replaced_totals"]
"""Each row belongs to a session, and is encrypted under its key."""
PlainTable = Literal[
    "namespaces", "epochs", "deletions", "state", "deleted", "deleted_order", "imports"
]
"""What is written here stays in the file's free pages, so it must not hold an id or content."""
Table = OwnedTable | PlainTable

OWNED_TABLES: tuple[OwnedTable, ...] = get_args(OwnedTable)
TABLES: tuple[Table, ...] = (*OWNED_TABLES, *get_args(PlainTable))
ERASED_TABLES: tuple[Table, ...] = (*OWNED_TABLES, "imports")


def digest_of(session_key: bytes) -> bytes:
    """What the keys of the session's rows start with."""
    return hashlib.sha256(session_key).digest()


def numbered_part(number: int) -> bytes:
    return number.to_bytes(4, "big")


class Put(NamedTuple):
    table: PlainTable
    key: bytes
    value: bytes


class PutOwned(NamedTuple):
    table: OwnedTable
    session_key: bytes
    value: bytes
    part: bytes = b""
    """Tells apart the rows that one session has in the table."""
    summary: bytes = b""
    """For a row of `sessions`: what `Database.summary` gives, even once the row is damaged."""


class PutParts(NamedTuple):
    """Numbered rows of a session. Their values are cut on the journal's thread, one by one."""

    table: OwnedTable
    session_key: bytes
    numbers: range
    value_of: Callable[[int], bytes]
    size_bytes: int
    """Of all the values."""


class Delete(NamedTuple):
    """Removes the keys from `first` to `last`, both included."""

    table: Table
    first: bytes
    last: bytes


class Erase(NamedTuple):
    """Removes all rows of a session, and has its encryption key destroyed."""

    session_key: bytes


Change = Put | PutOwned | PutParts | Delete | Erase
