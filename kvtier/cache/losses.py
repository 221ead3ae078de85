"""Remembers which chunks have left their last tier, when and why, to tell a miss from new tokens.

It is a table of fixed size in which a later loss overwrites an earlier one. A slot holds a few bits
of the key, so it forgets often, and errs about once in ten million questions.
"""

import mmap
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvtier.policy.index import Chunk, TierState, keys_of

_SLOTS = 2**20
_CAUSES = ("evicted", "expired", "damaged")
_TIERS = ("gpu", "host", "disk", "peer", "s3")
# From the lowest: 3 bits of tier, 2 of cause, 36 of milliseconds, and 23 of the key.
_TIME_SHIFT, _KEY_SHIFT = 5, 41
_MILLISECONDS = 2**36


class Loss(NamedTuple):
    at: float
    """In Unix time."""
    cause: str
    tier: str


class Losses:
    def __init__(self) -> None:
        # It takes memory only as it fills.
        self._slots = memoryview(mmap.mmap(-1, 8 * _SLOTS, mmap.MAP_PRIVATE)).cast("Q")
        self._is_empty = True

    def record(self, run: Sequence[Chunk], tier: TierState, cause: str) -> None:
        """What is erased on purpose leaves no trace."""
        if cause not in _CAUSES:
            self.forget(keys_of(run))
            return
        self._is_empty, slots = False, self._slots
        milliseconds = int(time.time() * 1000) % _MILLISECONDS
        stamp = milliseconds << _TIME_SHIFT | _CAUSES.index(cause) << 3 | _TIERS.index(tier.name)
        for key in keys_of(run):
            number = int.from_bytes(key[:8])
            slots[number % _SLOTS] = number >> _KEY_SHIFT << _KEY_SHIFT | stamp

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in () if self._is_empty else keys:
            if self._slot(key):
                self._slots[int.from_bytes(key[:8]) % _SLOTS] = 0

    def find(self, key: bytes) -> Loss | None:
        if self._is_empty or not (slot := self._slot(key)):
            return None
        now = int(time.time() * 1000)
        age = (now - (slot >> _TIME_SHIFT)) % _MILLISECONDS
        return Loss((now - age) / 1000, _CAUSES[slot >> 3 & 3], _TIERS[slot & 7])

    def __bool__(self) -> bool:
        return not self._is_empty

    def _slot(self, key: bytes) -> int:
        number = int.from_bytes(key[:8])
        slot = self._slots[number % _SLOTS]
        return slot if slot >> _KEY_SHIFT == number >> _KEY_SHIFT else 0
