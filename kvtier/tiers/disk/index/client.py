"""The daemon's end of an index: it starts the process, and keeps the file long enough.

Rows are keyed by serial, so that what is written together lies together, and a commit appends.
"""

import errno
import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from kvtier.tiers.disk.folder import preallocate
from kvtier.tiers.disk.index import process
from kvtier.tiers.disk.index.process import Change
from kvtier.tiers.disk.record import BLOCK_BYTES, RECORD, Fragments, Rows

MIN_INDEX_BYTES = 512 * 2**10
_SERIAL_BYTES = 8
_SCANNED_ROWS = 2048
_MIN_SPARE_BYTES, _AMPLE_SPARE_BYTES = 128 * 2**10, 64 * 2**20


class IndexDamaged(Exception):
    """LMDB refused the file, or died of it."""


def _keys(rows: Rows) -> list[bytes]:
    return rows["serial"].view(f"V{_SERIAL_BYTES}").tolist()  # type: ignore[no-any-return]


class Index:
    """For one thread at a time. Any call may raise `IndexDamaged` or `OSError`."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.path = path
        self._limit_bytes = limit_bytes
        self._fd: int | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", process.__file__],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": str(Path(lmdb.__file__).parents[1])},
            )

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def create(self) -> None:
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        self._fd = os.open(self.path, os.O_RDWR)
        self._call("open", str(self.path), "create")
        self._reserve(0, spare_room=False)

    def open(self, *, to_salvage: bool = False) -> None:
        # LMDB would take an empty file for a new one.
        if not self.path.exists() or not self.path.stat().st_size:
            raise IndexDamaged("the file is missing or empty")
        self._fd = os.open(self.path, os.O_RDWR)
        self._call("open", str(self.path), "salvage" if to_salvage else "use")
        if not to_salvage:
            self._call("append", b"", [])  # It checks the file's length.

    def _call(self, method: str, *arguments: Any) -> Any:
        request = marshal.dumps((method, arguments))
        try:
            self._socket.sendall(len(request).to_bytes(8) + request)
            result, failure = marshal.loads(self._receive(int.from_bytes(self._receive(8))))
        except (ConnectionError, EOFError):
            raise IndexDamaged(f"LMDB's process ended with status {self._process.wait()}") from None
        if isinstance(failure, int):
            raise OSError(failure, os.strerror(failure), str(self.path))
        if failure:
            raise IndexDamaged(failure)
        return result

    def _receive(self, size_bytes: int) -> bytes:
        data = b""
        while len(data) < size_bytes:
            if not (more := self._socket.recv(size_bytes - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data

    def records(self) -> Rows:
        """All of them, in the order of their serials, and not yet checked against their seals."""
        rows_left, size_bytes = self._call("usage")["records"]
        memory, end, row = np.empty(size_bytes, np.uint8), 0, 0
        while True:
            packed, rows, last_key = self._call("records", row.to_bytes(8), _SCANNED_ROWS)
            rows_left, row = rows_left - rows, int.from_bytes(last_key) + 1
            if rows_left < 0 or end + len(packed) > size_bytes or (rows_left and not rows):
                raise IndexDamaged("its records do not add up")
            if not rows:
                return memory[:end].view(RECORD)
            memory[end : end + len(packed)] = np.frombuffer(packed, np.uint8)
            end += len(packed)

    def fragments(self, records: Rows) -> Fragments:
        rows = records[records["extents"] > 1]
        found = zip(rows["serial"].tolist(), self._call("get", "extents", _keys(rows)), strict=True)
        return {serial: packed for serial, packed in found if packed}

    def rows(self, table: str, first_key: int, limit: int) -> list[tuple[bytes, bytes]]:
        """Keys and values as they lie in the file, for recovery."""
        return self._call("rows", table, first_key.to_bytes(8), limit)  # type: ignore[no-any-return]

    def read_small(self, locations: Rows) -> list[bytes | None]:
        return self._call("get", "small", _keys(locations))  # type: ignore[no-any-return]

    def small_room(self) -> int:
        """How many more small chunks it takes. Once a third full, it takes only records."""
        return max(0, self._limit_bytes // 3 - self._used_bytes()) // BLOCK_BYTES

    def _used_bytes(self) -> int:
        return sum(used for _, used in self._call("usage").values())

    def put(
        self, records: Rows, fragments: Fragments, small: Mapping[int, bytes], *, spare_room: bool
    ) -> None:
        """The records are sealed. After a failure, some of them may be there."""
        serials = records["serial"][records["extents"] > 1].tolist()
        others: list[Change] = [("extents", one.to_bytes(8), fragments[one]) for one in serials]
        size_bytes = records.nbytes * 9 // 8 + 2 * sum(len(fragments[one]) for one in serials)
        others += [("small", serial.to_bytes(8), value) for serial, value in small.items()]
        self._reserve(size_bytes + len(small) * BLOCK_BYTES, spare_room=spare_room)
        self._call("append", records.tobytes(), others)

    def _reserve(self, size_bytes: int, *, spare_room: bool) -> None:
        """Allocate ahead of LMDB, so that a full file system refuses writes but never deletes."""
        assert self._fd is not None
        used_bytes = size_bytes + self._used_bytes()
        least_bytes = used_bytes + max(_MIN_SPARE_BYTES, used_bytes // 16)
        ample_bytes = least_bytes + min(4 * least_bytes, _AMPLE_SPARE_BYTES)
        length_bytes = os.fstat(self._fd).st_size
        if length_bytes >= (least_bytes + ample_bytes) // 2:
            return
        for wanted_bytes in (ample_bytes, least_bytes) if spare_room else (least_bytes,):
            wanted_bytes = min(wanted_bytes, self._limit_bytes) // 2**16 * 2**16 + 2**16
            if preallocate(self._fd, wanted_bytes, spare_room=spare_room):
                break
        if os.fstat(self._fd).st_size < least_bytes:
            raise OSError(errno.ENOSPC, "the index has no room", str(self.path))

    def touch(self, locations: Rows, used_at: float) -> None:
        self._call("touch", _keys(locations), float(used_at))

    def delete(self, locations: Rows) -> None:
        """Durable when it returns."""
        others: list[Change] = [
            (table, key, None)
            for table, are_there in (
                ("extents", locations["extents"] > 1),
                ("small", locations["extents"] == 0),
            )
            for key in sorted(_keys(locations[are_there]))
        ]
        try:
            self._call("delete", _keys(locations), others)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise IndexDamaged("it has no room left for a delete") from None

    def sync(self) -> None:
        self._call("sync")

    def close(self) -> None:
        """Harmless if repeated."""
        self._socket.close()
        self._process.kill()  # It is idle, and LMDB has nothing to write when it closes.
        self._process.wait()
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)
