"""The media of a prompt, packed in blocks that a history shares with the turn that extends it."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import MAX_MEDIA, MAX_MEDIA_HASH_BYTES, check_count, check_name
from kvtier.core.rope import common_blocks

BLOCK_ITEMS = 64
"""Stored histories have a row for each block, so this is a part of their format."""
_HEAD = struct.Struct("<III")


class Media(NamedTuple):
    """An input that the token ids at `start..end` do not identify, such as an image."""

    start: int
    end: int
    hash: bytes


def _pack(start: int, end: int, name: bytes) -> bytes:
    return _HEAD.pack(start, end, len(name)) + name


def _split(block: bytes) -> list[bytes]:
    items, at = [], 0
    while at < len(block):
        # A hash's length fits the first of its four bytes.
        end = at + _HEAD.size + block[at + 8]
        items.append(block[at:end])
        at = end
    return items


def _unpack(item: bytes) -> Media:
    start, end, _ = _HEAD.unpack_from(item)
    return Media(start, end, item[_HEAD.size :])


class PackedMedia:
    """Immutable. Each block but the last has `BLOCK_ITEMS` items, and none is empty.

    An item is its start, its end and its hash's length as uint32s, and then the hash. Those are
    the bytes that enter a chunk's key.
    """

    __slots__ = ("_count", "blocks", "size_bytes")

    def __init__(self, blocks: tuple[bytes, ...] = ()) -> None:
        self.blocks = blocks
        self.size_bytes = sum(map(len, blocks))
        self._count = (len(blocks) - 1) * BLOCK_ITEMS + len(_split(blocks[-1])) if blocks else 0

    @classmethod
    def of(cls, items: Iterable[tuple[int, int, bytes]]) -> "PackedMedia":
        """For items that have been checked."""
        return cls(_in_blocks(_pack(*item) for item in items))

    def __len__(self) -> int:
        return self._count

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedMedia):
            return NotImplemented
        return self.blocks == other.blocks

    def __iter__(self) -> Iterator[Media]:
        return self.items_from(0)

    def __getitem__(self, index: int) -> Media:
        number, at = divmod(index, BLOCK_ITEMS)
        return _unpack(_split(self.blocks[number])[at])

    def items_from(self, index: int) -> Iterator[Media]:
        return map(_unpack, self._packed_from(index))

    def common(self, other: "PackedMedia") -> int:
        """How many leading items are equal."""
        if self is other:
            return self._count
        ours, theirs = self.blocks, other.blocks
        at = common_blocks(ours, theirs)
        if at == len(ours) or at == len(theirs):
            return min(self._count, other._count)
        return at * BLOCK_ITEMS + common_blocks(_split(ours[at]), _split(theirs[at]))

    def spliced(self, kept: int, more: "PackedMedia") -> "PackedMedia":
        """The first `kept` items, and then `more`."""
        if kept == self._count and not more:
            return self
        whole, held = divmod(kept, BLOCK_ITEMS)
        rest = more.blocks
        if held:
            rest = _in_blocks([*_split(self.blocks[whole])[:held], *more._packed_from(0)])
        return PackedMedia(self.blocks[:whole] + rest)

    def by_chunk(self, start: int, chunk_tokens: int, chunks: int) -> list[bytes]:
        """For each of so many chunks from the token `start` on, the items that reach into it."""
        found = [b""] * chunks
        end = start + chunks * chunk_tokens
        after = bisect_right(self.blocks, start, key=lambda block: _HEAD.unpack_from(block)[0])
        for item in self._packed_from(max(after - 1, 0) * BLOCK_ITEMS):
            first, last, _ = _HEAD.unpack_from(item)
            if first >= end:
                break
            if last > start:
                reach = -((start - min(last, end)) // chunk_tokens)
                for at in range(max(first - start, 0) // chunk_tokens, reach):
                    found[at] += item
        return found

    def _packed_from(self, index: int) -> Iterator[bytes]:
        first, skipped = divmod(index, BLOCK_ITEMS)
        for number in range(first, len(self.blocks)):
            yield from _split(self.blocks[number])[skipped:]
            skipped = 0


NO_MEDIA = PackedMedia()


def _in_blocks(items: Iterable[bytes]) -> tuple[bytes, ...]:
    rest = iter(items)
    return tuple(iter(lambda: b"".join(islice(rest, BLOCK_ITEMS)), b""))


def check_media_count(count: int) -> None:
    if count > MAX_MEDIA:
        raise InvalidArgument(f"media has more than {MAX_MEDIA} items, which is the limit")


def check_apart(before: Media, after: Media) -> None:
    if after.start < before.end:
        raise InvalidArgument(f"media at {before.start} and at {after.start} overlap")


def check_media(media: Any, tokens: int) -> PackedMedia:
    """Return `media` in order, if its spans lie apart within `tokens` tokens."""
    if not isinstance(media, Iterable):
        raise InvalidArgument(f"media must be a list of (start, end, hash), not {media!r}")
    checked: list[Media] = []
    for item in media:
        check_media_count(len(checked) + 1)
        if not isinstance(item, tuple | list) or len(item) != 3:
            raise InvalidArgument(f"each item of media must be (start, end, hash), not {item!r}")
        start = check_count("media start", item[0], 0, tokens - 1)
        end = check_count("media end", item[1], start + 1, tokens)
        name = check_name("media hash", item[2]).encode() if isinstance(item[2], str) else item[2]
        if not isinstance(name, bytes) or not 0 < len(name) <= MAX_MEDIA_HASH_BYTES:
            raise InvalidArgument(
                f"media hash must be a str or bytes of 1 to {MAX_MEDIA_HASH_BYTES} bytes"
            )
        checked.append(Media(start, end, name))
    checked.sort()
    for before, after in pairwise(checked):
        check_apart(before, after)
    return PackedMedia.of(checked)
