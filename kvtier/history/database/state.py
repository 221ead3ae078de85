"""The table in which the daemon's other parts keep what must outlive a restart."""

import asyncio
from collections.abc import Iterator, Mapping
from itertools import takewhile

from kvtier.history.database import Delete, Put
from kvtier.history.database.journal import Journal


class StateTable:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def read(self, key: bytes) -> bytes | None:
        with self._journal.database.snapshot() as snapshot:
            return snapshot.get("state", key)

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes | None]]:
        rows = self._journal.database.scan("state", prefix)
        return takewhile(lambda row: row[0].startswith(prefix), rows)

    def write(self, rows: Mapping[bytes, bytes | None]) -> asyncio.Future[None]:
        return self._journal.commit(
            [
                Delete("state", key, key) if row is None else Put("state", key, row)
                for key, row in rows.items()
            ]
        )
