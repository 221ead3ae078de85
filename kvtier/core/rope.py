"""Long bytes in blocks, so that two values share what they have in common.

A million tokens are 4 MB. To copy or compare those at each turn would stop the daemon's loop.
"""

from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne

BLOCK_BYTES = 64 * 1024

Buffer = bytes | memoryview


def common_blocks(ours: Sequence[bytes], theirs: Sequence[bytes]) -> int:
    """How many leading blocks are equal. Those that are one object are not read."""
    return next(compress(count(), map(ne, ours, theirs)), min(len(ours), len(theirs)))


def common_bytes(ours: bytes, theirs: bytes) -> int:
    """How many leading bytes are equal."""
    if len(ours) > len(theirs):
        ours, theirs = theirs, ours
    if theirs.startswith(ours):
        return len(ours)
    view = memoryview(ours)
    same, differs = 0, len(ours)
    while differs - same > 1:
        middle = (same + differs) // 2
        if theirs.startswith(view[same:middle], same):
            same = middle
        else:
            differs = middle
    return same


class Rope:
    """Immutable. Each block but the last has `BLOCK_BYTES`, and none is empty."""

    __slots__ = ("blocks", "size_bytes")

    def __init__(self, blocks: tuple[bytes, ...] = ()) -> None:
        self.blocks = blocks
        self.size_bytes = (len(blocks) - 1) * BLOCK_BYTES + len(blocks[-1]) if blocks else 0

    @classmethod
    def of(cls, data: bytes) -> "Rope":
        return cls(tuple(data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rope):
            return NotImplemented
        return self.size_bytes == other.size_bytes and self.blocks == other.blocks

    def cut(self, start: int, end: int) -> bytes:
        """As a slice of the whole."""
        if start >= (end := min(end, self.size_bytes)):
            return b""
        first, skipped = divmod(start, BLOCK_BYTES)
        if skipped + end - start <= BLOCK_BYTES:
            return self.blocks[first][skipped : skipped + end - start]
        last, taken = divmod(end - 1, BLOCK_BYTES)
        head, *middle, tail = self.blocks[first : last + 1]
        return b"".join((head[skipped:], *middle, tail[: taken + 1]))

    def common(self, other: "Rope") -> int:
        """How many leading bytes are equal."""
        ours, theirs = self.blocks, other.blocks
        if not (shared := min(len(ours), len(theirs))):
            return 0
        at = min(common_blocks(ours, theirs), shared - 1) if shared > 1 else 0
        return at * BLOCK_BYTES + common_bytes(ours[at], theirs[at])

    def starts_with(self, other: "Rope") -> bool:
        ours, theirs = self.blocks, other.blocks
        if (last := len(theirs) - 1) < 0 or last >= len(ours):
            return last < 0
        return ours[last].startswith(theirs[last]) and ours[:last] == theirs[:last]

    def head(self, size_bytes: int) -> "Rope":
        """It shares its whole blocks with this one."""
        if size_bytes >= self.size_bytes:
            return self
        whole, rest = divmod(size_bytes, BLOCK_BYTES)
        return Rope(self.blocks[:whole] + ((self.blocks[whole][:rest],) if rest else ()))

    def splice(self, kept_bytes: int, data: Buffer) -> Iterator[bytes]:
        """The blocks that follow the whole ones among the first `kept_bytes`, if `data` came next.

        One that equals this rope's block is that object, so that it is never compared again.
        """
        first, held = divmod(kept_bytes, BLOCK_BYTES)
        head, view = self.blocks[first][:held] if held else b"", memoryview(data)
        for number, at in enumerate(range(-held, len(view), BLOCK_BYTES), first):
            block = head + view[max(at, 0) : at + BLOCK_BYTES]
            is_ours = number < len(self.blocks) and self.blocks[number] == block
            yield self.blocks[number] if is_ours else block
            head = b""
