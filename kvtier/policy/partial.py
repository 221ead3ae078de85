"""What the index knows of positions within a chunk, where a bare prefix's hit may end."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Sequence

from kvtier._index import Chunk
from kvtier.core.presence import Presence
from kvtier.core.rope import common_bytes
from kvtier.core.snapshots import is_bare_snapshot_key

_MARK_BYTES = 16
# About 75 MiB of marks, for chunks that hold some terabytes of a small model's KV.
_MAX_MARKED = 2**17


class BlockMarks:
    """Lets a prompt match the leading blocks of a whole chunk, though it goes on differently.

    A chunk's marks are the keys that its tokens would have as tail blocks, cut short. They are
    kept in memory alone, and the least recently saved give way. The daemon has no tokens of a bare
    prefix to make them from after a restart, and on a drive they would let a reader guess a prompt
    a block at a time. Without them, the first prompt that parts there computes less than a chunk
    more, and its own chunk is marked for the next.
    """

    def __init__(self, presence: Presence | None) -> None:
        """`presence` gets the first key of each chunk that is marked."""
        self._presence = presence
        self._rows: dict[bytes, list[bytes]] = {}
        """By first key, sorted: a chunk's marks, and then its own key."""
        self._marked: OrderedDict[Chunk, tuple[bytes, bytes]] = OrderedDict()

    def __contains__(self, first_key: bytes) -> bool:
        return first_key in self._rows

    def renew(self, chunk: Chunk) -> bool:
        """False if it has no marks."""
        if is_marked := chunk in self._marked:
            self._marked.move_to_end(chunk)
        return is_marked

    def add(self, chunk: Chunk, keys: Sequence[bytes]) -> None:
        """For a chunk that is stored, and has no marks yet."""
        first, row = keys[0], _marks(keys) + chunk.info.key
        if self._presence is not None:
            self._presence.add([first])
        insort(self._rows.setdefault(first, []), row)
        self._marked[chunk] = first, row
        if len(self._marked) > _MAX_MARKED:
            self.lost([next(iter(self._marked))])

    def lost(self, run: Sequence[Chunk]) -> None:
        for chunk in filter(self._marked.__contains__, run) if self._marked else ():
            first, row = self._marked.pop(chunk)
            rows = self._rows[first]
            del rows[bisect_left(rows, row)]
            if not rows:
                del self._rows[first]
            if self._presence is not None:
                self._presence.remove([first])

    def longest(self, keys: Sequence[bytes]) -> tuple[int, bytes]:
        """The most of these blocks that a chunk starts with, and its key. One has the first."""
        rows, marks = self._rows[keys[0]], _marks(keys)
        at = bisect_left(rows, marks)
        size_bytes, row = max(
            (common_bytes(row, marks), row) for row in rows[max(at - 1, 0) : at + 1]
        )
        return size_bytes // _MARK_BYTES, row[-len(keys[0]) :]


def _marks(keys: Sequence[bytes]) -> bytes:
    return b"".join([key[:_MARK_BYTES] for key in keys])


class SnapshotEnds:
    """Where bare prefixes have snapshots in mid-chunk, which no list of a session tells."""

    def __init__(self) -> None:
        self._ends: dict[bytes, dict[int, set[bytes]]] = {}
        """Their keys, by that of the whole chunk before them and then by their position."""

    def __bool__(self) -> bool:
        return bool(self._ends)

    def after(self, parent: bytes) -> Collection[int]:
        """Fewer than a chunk has tokens, however many conversations share that parent."""
        return self._ends.get(parent, ())

    def added(self, snapshots: Sequence[Chunk]) -> None:
        for snapshot in snapshots:
            key, parent, _, start, tokens, _ = snapshot.info
            if is_bare_snapshot_key(key):
                self._ends.setdefault(parent, {}).setdefault(start + tokens, set()).add(key)

    def lost(self, chunk: Chunk) -> None:
        key, parent, _, start, tokens, _ = chunk.info
        if is_bare_snapshot_key(key):
            ends, end = self._ends[parent], start + tokens
            ends[end].remove(key)
            if not ends[end]:
                del ends[end]
            if not ends:
                del self._ends[parent]
