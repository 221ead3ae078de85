"""Where sessions end. A chunk in which someone ends is shared, like one that has children.

A bare prefix that was saved for its own sake, such as a system prompt, counts too. A bare turn does
not: if a session's history has all of its tokens, it is a turn of that conversation.
"""

from collections import Counter
from collections.abc import Sequence

from kvtier.policy.index import Chunk

_BARE = b""


class SessionRefs:
    """Tails are evicted first. A reference to one that is gone moves up to what is left of it."""

    def __init__(self) -> None:
        self._counts: Counter[bytes] = Counter()
        self._lost_at: dict[bytes, set[bytes]] = {}
        self._ancestor_of: dict[bytes, bytes] = {}
        self._passed: set[bytes] = set()

    def __contains__(self, key: bytes) -> bool:
        return key in self._counts or key in self._lost_at or key in self._passed

    def holders(self, key: bytes) -> int:
        """How many sessions end in the chunk. All bare prefixes that do count as one more."""
        return self._counts[key] + (key in self._passed or _BARE in self._lost_at.get(key, ()))

    def ends_session(self, key: bytes) -> bool:
        return key in self._counts

    def are(self, tails: Counter[bytes]) -> bool:
        """Whether just so many sessions end in each of these chunks, and none elsewhere."""
        return self._counts.items() == tails.items()

    def nearest(self, tail: bytes) -> bytes:
        """The chunk that the reference is to now: the tail, or what is left above it."""
        return self._ancestor_of.get(tail, tail)

    def add(self, tail: bytes) -> None:
        self._counts[tail] += 1

    def add_bare(self, tail: bytes) -> None:
        """A prefix without a session ends here. It counts for as long as it is stored."""
        self._lost_at.setdefault(tail, set()).add(_BARE)

    def add_passed(self, snapshot: bytes) -> None:
        """A bare turn has gone through it. A snapshot has no children that would show that."""
        self._passed.add(snapshot)

    def remove_passed(self, snapshot: bytes) -> None:
        self._passed.discard(snapshot)

    def remove(self, tail: bytes) -> None:
        self._counts[tail] -= 1
        if self._counts[tail] <= 0:
            del self._counts[tail]
            self._detach(tail)

    def lost(self, run: Sequence[Chunk]) -> None:
        """No tier holds these chunks any more."""
        self._passed.discard(run[-1].info.key)
        for chunk in reversed(run):
            if (key := chunk.info.key) in self._counts or key in self._lost_at:
                self._move_up(chunk)

    def _move_up(self, chunk: Chunk) -> None:
        key = chunk.info.key
        tails = self._lost_at.pop(key, set())
        for tail in tails:
            self._ancestor_of.pop(tail, None)
        if key in self._counts:
            self._detach(key)
            tails.add(key)
        ancestor = chunk.parent
        while tails and ancestor is not None and not ancestor.tiers:
            ancestor = ancestor.parent
        if tails and ancestor is not None:
            self._lost_at.setdefault(ancestor.info.key, set()).update(tails)
            self._ancestor_of.update(dict.fromkeys(tails - {_BARE}, ancestor.info.key))

    def _detach(self, tail: bytes) -> None:
        if (ancestor := self._ancestor_of.pop(tail, None)) is not None:
            self._lost_at[ancestor].remove(tail)
            if not self._lost_at[ancestor]:
                del self._lost_at[ancestor]
