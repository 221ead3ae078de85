"""Makes changes within one write transaction."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kvtier.history.database.changes import (
    ERASED_TABLES,
    Change,
    Delete,
    Put,
    PutOwned,
    PutParts,
    Table,
    digest_of,
    numbered_part,
)
from kvtier.history.database.index import SessionIndex, entry, slot_in
from kvtier.history.database.sealing import Owner, Sealer, with_checksum

_CONTENT_TABLES = ("tokens", "attachments", "replaced")
_LAST_PART = b"\xff" * 16
# py-lmdb gives up the GIL for each put. Rows that go in together cost one hand-over of it, and not
# one each. To seal this many holds it for about 0.1 ms.
_ROWS_AT_ONCE = 16


class Growth(NamedTuple):
    rows: int
    size_bytes: int
    has_content: bool


def growth_of(changes: Sequence[Change]) -> Growth:
    rows, size_bytes, has_content = len(changes), 0, False
    for change in changes:
        if isinstance(change, PutParts):
            rows += len(change.numbers)
            size_bytes += change.size_bytes
        elif isinstance(change, Put | PutOwned):
            size_bytes += len(change.value)
        else:
            continue
        has_content = has_content or change.table in _CONTENT_TABLES
    return Growth(rows, size_bytes, has_content)


class Writer:
    """For one transaction. What it notes of sessions and slots holds once that has committed."""

    def __init__(
        self,
        tables: Mapping[Table, Any],
        index: SessionIndex,
        sealer: Sealer,
        take_slot: Callable[[], int],
    ) -> None:
        self.entries: dict[bytes, bytes | None] = {}
        self.taken_slots: list[int] = []
        self.freed_slots: list[int] = []
        self._tables = tables
        self._index = index
        self._sealer = sealer
        self._take_slot = take_slot
        self._owners: dict[bytes, Owner] = {}
        self._rows: defaultdict[Table, list[tuple[bytes, bytes]]] = defaultdict(list)

    def write(self, transaction: Any, changes: Sequence[Change]) -> None:
        for change in changes:
            if isinstance(change, PutOwned):
                table, name, value, part, summary = change
                owner = self._owner(name)
                if table == "sessions":
                    self.entries[name] = entry(owner.slot, summary)
                self._put(transaction, table, owner.seal(table, part, value, summary))
            elif isinstance(change, PutParts):
                owner = self._owner(change.session_key)
                for number in change.numbers:
                    row = owner.seal(change.table, numbered_part(number), change.value_of(number))
                    self._put(transaction, change.table, row)
            elif isinstance(change, Put):
                row = change.key, with_checksum(change.key, change.value)
                self._put(transaction, change.table, row)
            elif isinstance(change, Delete):
                self._delete(transaction, *change)
            else:
                self._erase(transaction, change.session_key)
        for pending in list(self._rows):
            self._flush(transaction, pending)

    def _slot(self, name: bytes) -> int | None:
        return slot_in(self.entries[name] if name in self.entries else self._index.get(name))

    def _owner(self, name: bytes) -> Owner:
        if (owner := self._owners.get(name)) is None:
            if (slot := self._slot(name)) is None:
                self.taken_slots.append(slot := self._take_slot())
                self.entries[name] = entry(slot, b"")
            owner = self._owners[name] = self._sealer.owner(slot, name)
        return owner

    def _put(self, transaction: Any, table: Table, row: tuple[bytes, bytes]) -> None:
        self._rows[table].append(row)
        if len(self._rows[table]) == _ROWS_AT_ONCE:
            self._flush(transaction, table)

    def _flush(self, transaction: Any, table: Table) -> None:
        if rows := self._rows.pop(table, None):
            transaction.cursor(self._tables[table]).putmulti(rows)

    def _delete(self, transaction: Any, table: Table, first: bytes, last: bytes) -> None:
        self._flush(transaction, table)
        if first == last:
            transaction.delete(first, db=self._tables[table])
            return
        cursor = transaction.cursor(self._tables[table])
        while cursor.set_range(first) and cursor.key() <= last:
            cursor.delete()

    def _erase(self, transaction: Any, name: bytes) -> None:
        digest = digest_of(name)
        for table in ERASED_TABLES:
            self._delete(transaction, table, digest, digest + _LAST_PART)
        if (slot := self._slot(name)) is not None:
            self.freed_slots.append(slot)
        self.entries[name] = None
        self._owners.pop(name, None)
