"""Reads what LMDB will still give of a damaged index, by finding the edges of each flaw."""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

from kvtier.tiers.disk.index.client import Index, IndexDamaged

_READ_ROWS = 4096
_END_KEY = 2**40
_MAX_PROCESSES = 200
"""Some flaws kill LMDB each time that it meets them, and a start must end."""

Row = tuple[bytes, bytes]


class Salvage:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._index: Index | None = None
        self._processes_left = _MAX_PROCESSES

    def rows(self, table: str) -> Iterator[Row]:
        """Each key once. Any row may be wrong."""
        first, limit, leap, seen = 0, _READ_ROWS, 1, set[bytes]()
        while first < _END_KEY and (rows := self._read(table, first, limit)) != []:
            if rows is not None:
                new = {key: value for key, value in rows if key not in seen}
                seen.update(new)
                yield from new.items()
                # One key may itself be the flaw, and far too high. Another flaw gives the same
                # rows wherever one asks.
                last = min(int.from_bytes(key) for key, _ in rows[-2:])
                leap = 1 if new else 2 * leap
                first = max(first + (leap + 1) // 2, last + 1)
                limit = min(2 * limit, _READ_ROWS)
            elif limit > 1:
                limit //= 2
            else:
                first, limit = self._end_of_flaw(table, first), 2

    def _end_of_flaw(self, table: str, first: int) -> int:
        def is_readable(at: int) -> bool:
            return self._read(table, at, 1) is not None

        leap = 1
        while first + leap < _END_KEY and not is_readable(first + leap):
            leap *= 4
        return bisect_left(range(first + leap), True, first + 1, key=is_readable)

    def _read(self, table: str, first: int, limit: int) -> list[Row] | None:
        """None at a flaw. No rows at the end, and once nothing more can be had."""
        if self._index is None or not self._index.is_alive:
            self.close()
            if not self._processes_left:
                return []
            self._processes_left -= 1
            self._index = Index(self._path, 0)
            try:
                self._index.open(to_salvage=True)
            except IndexDamaged:
                self.close()
                self._processes_left = 0
                return []
        try:
            return self._index.rows(table, first, limit)
        except IndexDamaged:
            return None

    def close(self) -> None:
        if self._index:
            self._index.close()
