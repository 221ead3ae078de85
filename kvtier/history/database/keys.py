"""The key file: a slot for each session's encryption key, which a delete overwrites in place."""

import fcntl
import os
from collections.abc import Iterable
from pathlib import Path

from kvtier.core.errors import Damaged

KEY_FILE = "keys"
_KEY_BYTES = 32
_BLOCK_SLOTS = 128
_BLOCK_BYTES = _BLOCK_SLOTS * _KEY_BYTES
_NEW_BLOCKS = 8


def key_path(folder: Path) -> Path:
    if not (path := folder / KEY_FILE).exists():
        raise Damaged(f"its file {KEY_FILE!r} is missing")
    return path


class Keys:
    def __init__(self, content: bytes) -> None:
        self._keys = bytearray(content)

    def key(self, slot: int) -> bytes:
        """Zeros stand for what a truncated file lacks, and decrypt nothing."""
        at = slot * _KEY_BYTES
        return bytes(self._keys[at : at + _KEY_BYTES]).ljust(_KEY_BYTES, b"\0")


class KeyFile(Keys):
    """A key is durable before `take` gives it, so a commit need not sync this file.

    The file says nothing of which slots are taken: the rows do. Only `key` is for any thread.
    """

    def __init__(self, folder: Path) -> None:
        self._path = key_path(folder)
        self._file = self._path.open("r+b", buffering=0)
        try:
            # Another process would overwrite the keys that this one has ready.
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            super().__init__(self._file.readall())
        except OSError:
            self._file.close()
            raise
        self._ready: list[int] = []

    def others(self, taken: set[int]) -> list[int]:
        """The slots but these. Comes before the first `take`."""
        slots = max(-(-len(self._keys) // _KEY_BYTES), max(taken, default=-1) + 1)
        slots += -slots % _BLOCK_SLOTS
        self._keys += bytes(slots * _KEY_BYTES - len(self._keys))
        return [slot for slot in range(slots) if slot not in taken]

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def take(self) -> int:
        if not self._ready:
            self.extend()
        return self._ready.pop()

    def extend(self, at_least: int = 0) -> None:
        first = len(self._keys) // _KEY_BYTES
        count = (_NEW_BLOCKS + at_least // _BLOCK_SLOTS) * _BLOCK_SLOTS
        self._keys += bytes(count * _KEY_BYTES)
        try:
            self.renew(range(first, first + count))
        except OSError:
            del self._keys[first * _KEY_BYTES :]
            raise

    def renew(self, slots: Iterable[int]) -> None:
        """Overwrite these slots' keys, durably, with new ones that `take` may give."""
        falling = sorted(slots, reverse=True)
        fresh = os.urandom(len(falling) * _KEY_BYTES)
        for at, slot in zip(range(0, len(fresh), _KEY_BYTES), falling, strict=True):
            self._keys[slot * _KEY_BYTES : (slot + 1) * _KEY_BYTES] = fresh[at : at + _KEY_BYTES]
        self._write(sorted({slot // _BLOCK_SLOTS for slot in falling}))
        self._ready += falling

    def mend(self) -> bool:
        """Write the keys again if the file has lost any since it was read. Says whether it had."""
        if self._path.exists() and self._path.read_bytes() == self._keys:
            return False
        file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
        self._file.close()
        self._file = file
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(len(self._keys))
        self._write(range(len(self._keys) // _BLOCK_BYTES))
        return True

    def _write(self, blocks: Iterable[int]) -> None:
        # A block's other keys are written as they were, so a torn write can't change them.
        for block in blocks:
            at = block * _BLOCK_BYTES
            data = self._keys[at : at + _BLOCK_BYTES]
            if os.pwrite(self._file.fileno(), data, at) < _BLOCK_BYTES:
                raise OSError("the disk is full")
        os.fdatasync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
