"""Memory that all processes of a gateway map. Any of them may be killed at any time."""

import contextlib
import fcntl
import itertools
import mmap
import os
from collections.abc import Iterator

from kvtier import memfd

FIELD_BYTES = 16
_ENTRY_BYTES = 2 * FIELD_BYTES
_BUCKET_BYTES = 8 * _ENTRY_BYTES
# Two million entries: over half an hour of 400 turns a second.
_BUCKETS = 2**18
_TABLE_BYTES = _BUCKETS * _BUCKET_BYTES
# Only the pages that are touched take memory.
_NUMBERS_BYTES = 64 * 2**20


class SharedNumber:
    """Each process writes its own part, and reads all."""

    def __init__(self, parts: "memoryview[float]", process: int) -> None:
        self.parts = parts
        self._process = process

    @property
    def own(self) -> float:
        return self.parts[self._process]

    @own.setter
    def own(self, value: float) -> None:
        self.parts[self._process] = value

    @property
    def total(self) -> float:
        return sum(self.parts)


class SharedTable:
    """Maps digests to values, both of `FIELD_BYTES`. A full bucket forgets its oldest."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    def get(self, key: bytes) -> bytes | None:
        start, end = _bucket(key)
        at = self._memory.find(key, start, end)
        while at >= 0 and at % _ENTRY_BYTES:
            at = self._memory.find(key, at + 1, end)
        return None if at < 0 else self._memory[at + FIELD_BYTES : at + _ENTRY_BYTES]

    def put(self, key: bytes, value: bytes) -> None:
        start, end = _bucket(key)
        old = (self._memory[at : at + _ENTRY_BYTES] for at in range(start, end, _ENTRY_BYTES))
        others = b"".join(entry for entry in old if not entry.startswith(key))
        self._memory[start:end] = (key + value + others)[:_BUCKET_BYTES]


def _bucket(key: bytes) -> tuple[int, int]:
    start = int.from_bytes(key) % _BUCKETS * _BUCKET_BYTES
    return start, start + _BUCKET_BYTES


class SharedMemory:
    def __init__(self, processes: int, process: int = 0, descriptor: int | None = None) -> None:
        """The main process, which is number 0, makes it. The others are given its `descriptor`."""
        if descriptor is None:
            descriptor = memfd.create_sealed("kvtier-gateway", _TABLE_BYTES + _NUMBERS_BYTES)
        self.processes, self.process, self.descriptor = processes, process, descriptor
        memory = mmap.mmap(descriptor, 0)
        self._table = SharedTable(memory)
        self._numbers = memoryview(memory)[_TABLE_BYTES:].cast("d")
        self._starts = itertools.count(0, processes)

    def number(self, *, outlives_process: bool = False) -> SharedNumber:
        """All processes must ask for their numbers in one order."""
        start = next(self._starts)
        number = SharedNumber(self._numbers[start : start + self.processes], self.process)
        if not outlives_process:
            number.own = 0
        return number

    @contextlib.contextmanager
    def table(self) -> Iterator[SharedTable]:
        """Under a lock, which the kernel takes from a process that dies. Await nothing in it."""
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            yield self._table
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self.descriptor)
