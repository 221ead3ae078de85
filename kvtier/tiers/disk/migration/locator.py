"""A script that asks LMDB what a format 1 file holds, and where its values lie.

It runs in a process of its own, because LMDB trusts its file and a damaged one can crash it. It
imports nothing of kvtier, so that it starts again quickly. Each request on its standard input gets
one reply: as much as LMDB gave, and then a byte that is 1 if it reported no error.
"""

import resource
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

LENGTH, RECORDS, SLICES = b"L", b"R", b"S"
"""The requests. The key's prefix follows the last two."""
ENTRY_BYTES = 181
"""A reply to RECORDS is a row of entries: a chunk's key, its record and its body."""
SLICE = struct.Struct("<QQQ")
"""A reply to SLICES is a row of these: its offset in the chunk and in the file, and its size."""

_REMAP_BYTES = 2**30
"""The kernel keeps page tables for all that a mapping has touched."""


class _Locator:
    def __init__(self, path: str) -> None:
        self.touched_bytes = 0
        self.env = lmdb.Environment(
            path, map_size=1, subdir=False, readonly=True, lock=False, max_dbs=2, lib_version=0
        )
        maps = Path("/proc/self/maps").read_bytes().splitlines()
        (mapping,) = (line for line in maps if line.split()[1] == b"r--s" and b"data.mdb" in line)
        self._map_address = int(mapping.partition(b"-")[0], 16)

    def answer(self, kind: bytes, prefix: bytes) -> Iterator[bytes]:
        if kind == LENGTH:
            yield b"%d" % ((self.env.info()["last_pgno"] + 1) * self.env.stat()["psize"])
        elif kind == RECORDS:
            entries = (key + value for key, value in self._items(b"chunks", prefix))
            yield from (entry for entry in entries if len(entry) == ENTRY_BYTES)
        else:
            for key, value in self._items(b"slices", prefix):
                self.touched_bytes += len(value)
                offset_bytes = np.frombuffer(value, np.uint8).ctypes.data - self._map_address
                start = int.from_bytes(key[-4:], "big") * 16
                yield SLICE.pack(start, offset_bytes % 2**64, len(value))

    def _items(self, name: bytes, prefix: bytes) -> Iterator[tuple[bytes, Any]]:
        with self.env.begin(buffers=True) as txn:
            cursor = txn.cursor(self.env.open_db(name, txn, create=False))
            is_valid, previous = cursor.set_range(prefix), b""
            # The keys of a damaged tree may go round in a circle.
            while is_valid and (key := bytes(cursor.key())).startswith(prefix) and key > previous:
                yield key, cursor.value()
                is_valid, previous = cursor.next(), key


def _serve(path: str, parent: Connection) -> None:
    locator = None
    while True:
        request, reply = parent.recv_bytes(), bytearray()
        try:
            locator = locator or _Locator(path)
            for part in locator.answer(request[:1], request[1:]):
                reply += part
            reply.append(1)
        except lmdb.Error:
            reply.append(0)
        parent.send_bytes(reply)
        if locator and locator.touched_bytes > _REMAP_BYTES:
            locator.env.close()
            locator = None


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core would hold users' KV.
    # These come to the whole group, and are for the daemon.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        _serve(sys.argv[1], Connection(0))
