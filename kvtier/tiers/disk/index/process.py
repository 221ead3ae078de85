"""The process that has one drive's LMDB file open. It runs as a script, and imports no kvtier.

LMDB reads through a map, so a failing drive or a damaged page can kill whoever calls it. Here that
costs a process which the daemon can replace. LMDB's calls also stay off the daemon's GIL.

Standard input is a socket. A request is a method's name and its arguments. The answer is a result
and a failure: None, an errno, or a description of damage.
"""

import errno
import fcntl
import marshal
import os
import resource
import signal
import struct
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import groupby, islice
from typing import Any

import lmdb

TABLES = ("records", "extents", "small")
RECORD_BYTES = 176
"""A record begins with its serial, and ends with the time of its last use. Each has 8 bytes."""
_ROW_SERIALS = 11
"""So many share a row of `records`, which fills half a page. A start costs by the row."""
_SYSTEM_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOMEM}
_TIME = struct.Struct("<d")
_CPU_SECONDS = 60
"""For one request. Damage can send LMDB round in circles."""
_COPIED_PAGES = 2
"""To change one row, LMDB copies its leaf, and perhaps a neighbour."""

Change = tuple[str, bytes, bytes | None]
"""A table, a key, and the new value. None deletes."""


def _row_key(serial: bytes) -> bytes:
    return (int.from_bytes(serial[:8]) // _ROW_SERIALS).to_bytes(8)


def split_records(packed: bytes) -> list[bytes]:
    starts = range(0, len(packed) - RECORD_BYTES + 1, RECORD_BYTES)
    return [packed[at : at + RECORD_BYTES] for at in starts]


class Server:
    def open(self, path: str, mode: str) -> None:
        """To "create", "use" or "salvage" the file."""
        self._fd = os.open(path, os.O_RDONLY)
        # The process of a daemon that was killed may still be finishing a commit.
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        self._env = lmdb.Environment(
            path,
            map_size=max(os.fstat(self._fd).st_size, 2**17),
            subdir=False,
            readonly=mode == "salvage",
            metasync=False,
            max_dbs=len(TABLES),
            lock=False,
            lib_version=0,
        )
        self._tables = {}
        for name in TABLES:
            with suppress(lmdb.Error) if mode == "salvage" else nullcontext():
                self._tables[name] = self._env.open_db(name.encode(), create=mode == "create")

    def usage(self) -> dict[str, tuple[int, int]]:
        """The rows and the bytes of each table."""
        with self._env.begin() as txn:
            stats = {name: txn.stat(table) for name, table in self._tables.items()}
        usage = {}
        for name, stat in stats.items():
            pages = stat["branch_pages"] + stat["leaf_pages"] + stat["overflow_pages"]
            usage[name] = stat["entries"], pages * stat["psize"]
        if sum(used for _, used in usage.values()) > os.fstat(self._fd).st_size:
            raise lmdb.CorruptedError("it counts more pages than the file has")
        return usage

    def rows(self, table: str, first_key: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        if table not in self._tables:
            return []
        with self._env.begin(self._tables[table]) as txn:
            cursor = txn.cursor()
            return list(islice(cursor.iternext(), limit)) if cursor.set_range(first_key) else []

    def records(self, first_key: bytes, limit: int) -> tuple[bytes, int, bytes]:
        """The records of so many rows end to end, the number of rows, and the last one's key."""
        rows = self.rows("records", first_key, limit)
        if any(len(row) % RECORD_BYTES or key != _row_key(row) for key, row in rows):
            raise lmdb.CorruptedError("a row does not fit its key")
        return b"".join([row for _, row in rows]), len(rows), rows[-1][0] if rows else first_key

    def get(self, table: str, keys: list[bytes]) -> list[bytes | None]:
        with self._env.begin(self._tables[table]) as txn:
            return list(map(txn.get, keys))

    def append(self, records: bytes, others: list[Change]) -> None:
        """Records go in after the rows that they need. A loss of power may undo the last commit."""

        def append(held: list[bytes], new: list[bytes]) -> list[bytes]:
            return sorted({one[:8]: one for one in held + new}.values()) if held else new

        self._change(others + self._edit(split_records(records), append), None)

    def touch(self, serials: list[bytes], used_at: float) -> None:
        def touch(held: list[bytes], used: list[bytes]) -> list[bytes]:
            return [
                one[:-8] + _TIME.pack(used_at)
                if one[:8] in used and _TIME.unpack(one[-8:])[0] < used_at
                else one
                for one in held
            ]

        self._change(self._edit(serials, touch), self._safe_step())

    def delete(self, serials: list[bytes], others: list[Change]) -> None:
        def delete(held: list[bytes], gone: list[bytes]) -> list[bytes]:
            return [one for one in held if one[:8] not in gone]

        self._change(self._edit(serials, delete) + others, self._safe_step())
        self.sync()

    def _edit(
        self, items: list[bytes], edit: Callable[[list[bytes], list[bytes]], list[bytes]]
    ) -> list[Change]:
        """Each item begins with a serial. `edit` takes a row's records and its items."""
        changes: list[Change] = []
        with self._env.begin(self._tables["records"]) as txn:
            for key, alike in groupby(sorted(items), _row_key):
                before = txn.get(key) or b""
                if (after := b"".join(edit(split_records(before), list(alike)))) != before:
                    changes.append(("records", key, after or None))
        return changes

    def sync(self) -> None:
        self._env.sync(True)

    def _change(self, changes: list[Change], step: int | None) -> None:
        """In order, with at most `step` of them to a commit."""
        size_bytes = os.fstat(self._fd).st_size
        if not size_bytes:
            raise lmdb.CorruptedError("the file was emptied")
        if size_bytes != self._env.info()["map_size"]:
            self._env.set_mapsize(size_bytes)
        if size_bytes < self._env.info()["map_size"]:
            raise lmdb.CorruptedError("the file was truncated")
        at, step = 0, step or len(changes)
        while at < len(changes):
            try:
                self._commit(changes[at : at + step])
                at += step
            except lmdb.MapFullError:
                if step == 1:
                    raise
                step = max(1, step // 4)
                # The pages that one commit frees can't be used by the very next.
                self._commit([("small", b"-", b""), ("small", b"-", None)])

    def _safe_step(self) -> int | None:
        """A commit that copied into all of the spare pages would leave none for the next."""
        usage, size_bytes = self.usage(), os.fstat(self._fd).st_size
        spare_bytes = (size_bytes - sum(used for _, used in usage.values())) // 3
        if usage["records"][1] <= spare_bytes:
            return None
        return max(1, spare_bytes // self._env.stat()["psize"] // _COPIED_PAGES)

    def _commit(self, changes: list[Change]) -> None:
        with self._env.begin(write=True) as txn:
            for name, key, value in changes:
                table = self._tables[name]
                if value is None:
                    txn.delete(key, db=table)
                # An append fills its pages, where a split would leave them half empty.
                elif not txn.put(key, value, append=True, db=table):
                    # Only a delete merges pages that have become sparse.
                    if len(value) < len(txn.get(key, db=table) or b""):
                        txn.delete(key, db=table)
                    txn.put(key, value, db=table)


def _answer(server: Server, method: str, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    try:
        return getattr(server, method)(*arguments), None
    except OSError as error:
        return None, error.errno
    except lmdb.MapFullError:
        return None, errno.ENOSPC
    except (lmdb.Error, ValueError, TypeError, MemoryError) as error:
        code = getattr(error, "code", None)
        return None, code if code in _SYSTEM_ERRNOS else str(error) or repr(error)


def _serve() -> None:
    # A terminal or a service manager signals the whole group, and the daemon then has to flush.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    server = Server()
    with open(0, "rb") as requests, open(0, "wb", closefd=False) as answers:
        while size_bytes := int.from_bytes(requests.read(8)):
            request = marshal.loads(requests.read(size_bytes))
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
            answer = marshal.dumps(_answer(server, *request))
            answers.writelines([len(answer).to_bytes(8), answer])
            answers.flush()


if __name__ == "__main__":
    try:
        _serve()
    except (EOFError, ConnectionError):
        raise SystemExit(1) from None  # The daemon was killed in mid-request.
