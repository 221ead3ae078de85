"""Where another daemon's delete lies among this daemon's saves and turns.

Its stamp is from another clock, which the bucket's answers set only to a few seconds. But this
daemon has seen two things for itself. The delete was made before it heard of it. And if the
deleter's caller waited until the tombstone was in the bucket, then that call had not returned when
this daemon last found no tombstone there, so it may be taken to come after all that had begun here.
The stamp decides only between those two moments.

All of this is in memory. After a restart, and for sessions long unused, the stamps decide alone.
"""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

_Value = TypeVar("_Value")

# How far the daemons' clocks may differ. A delete is never moved further ahead than this, since a
# write that hangs can reach the bucket after its caller has given up.
_SKEW_SECONDS = 5.0
_REMEMBERED = 2**14


class PlacedDelete(NamedTuple):
    stamp: float
    at: float
    """On this daemon's clock. A turn that began earlier is discarded."""
    doubtful_from: float
    """A save since then may have come after it, and is kept at least as a branch."""


def _remember(table: OrderedDict[bytes, _Value], digest: bytes, value: _Value) -> None:
    table[digest] = value
    table.move_to_end(digest)
    if len(table) > _REMEMBERED:
        table.popitem(last=False)


class DeleteOrder:
    """Sessions go by their digests, and times are those of `Sessions.now`."""

    def __init__(self) -> None:
        self._absent_at: OrderedDict[bytes, float] = OrderedDict()
        self._placed: OrderedDict[bytes, PlacedDelete] = OrderedDict()
        self._awaited: Counter[bytes] = Counter()

    @contextlib.contextmanager
    def awaiting(self, digest: bytes) -> Iterator[None]:
        """Around a call that deletes the session here."""
        self._awaited[digest] += 1
        try:
            yield
        finally:
            self._awaited[digest] -= 1
            if not self._awaited[digest]:
                del self._awaited[digest]

    def is_awaited(self, digest: bytes) -> bool:
        """Safe on any thread."""
        return digest in self._awaited

    def note_read(self, digest: bytes, began_at: float) -> None:
        """A read of the session's head has ended, and any delete that it found is placed."""
        _remember(self._absent_at, digest, began_at)

    def place_found(self, digest: bytes, stamp: float, now: float, is_awaited: bool) -> None:
        """The bucket has shown a delete that is new here."""
        earliest = min(self._absent_at.get(digest, 0.0), stamp + _SKEW_SECONDS) * is_awaited
        at = min(max(stamp, earliest), now)
        # A stamp from the future shows that the clocks can't order what came just before.
        doubt_seconds = max(_SKEW_SECONDS, stamp - now) if stamp > now else 0.0
        self._place(digest, PlacedDelete(stamp, at, max(earliest, at - doubt_seconds)))

    def place_now(self, digest: bytes, stamp: float, now: float) -> None:
        """The call that deletes the session has yet to return, here or on a node that tells so."""
        at = min(now, stamp + _SKEW_SECONDS)
        self._place(digest, PlacedDelete(stamp, at, at))

    def _place(self, digest: bytes, placed: PlacedDelete) -> None:
        if digest not in self._placed or self._placed[digest].stamp < placed.stamp:
            _remember(self._placed, digest, placed)

    def placed(self, digest: bytes, stamp: float) -> PlacedDelete:
        found = self._placed.get(digest)
        return found if found and found.stamp == stamp else PlacedDelete(stamp, stamp, stamp)
