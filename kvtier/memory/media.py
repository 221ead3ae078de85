"""A caller's list of media, checked and packed at the cost of the items that are new."""

from kvtier import _native
from kvtier.core.limits import MAX_MEDIA_HASH_BYTES
from kvtier.core.media import BLOCK_ITEMS, NO_MEDIA, PackedMedia, check_media, check_media_count


class GivenMedia(PackedMedia):
    """It holds the caller's items, which can't change, and so knows them by their addresses."""

    __slots__ = ("items",)

    def __init__(self, blocks: tuple[bytes, ...], items: tuple[tuple[object, ...], ...]) -> None:
        super().__init__(blocks)
        self.items = items
        """Those of each block."""


def pack_media(media: object, tokens: int) -> PackedMedia:
    """`check_media`, and far faster for a list of plain values that is in order."""
    blocks = _native.pack_media(media, tokens, MAX_MEDIA_HASH_BYTES, BLOCK_ITEMS)
    if blocks is None:
        return check_media(media, tokens)
    packed = PackedMedia(tuple(blocks)) if blocks else NO_MEDIA
    check_media_count(len(packed))
    return packed


def repack_media(media: object, tokens: int, earlier: PackedMedia) -> PackedMedia:
    """`pack_media`, for a list that may start with the items that `earlier` was made from."""
    if not isinstance(media, list) or len(media) <= BLOCK_ITEMS:
        return pack_media(media, tokens)
    known = earlier.items if isinstance(earlier, GivenMedia) else ()
    # The last is packed again, which checks it against the tokens and against what follows.
    kept = max(_native.count_same(media, known) - 1, 0)
    rest = tuple(media[kept * BLOCK_ITEMS :])
    blocks = _native.pack_media(rest, tokens, MAX_MEDIA_HASH_BYTES, BLOCK_ITEMS)
    if blocks is None or not all(issubclass(kind, tuple) for kind in set(map(type, rest))):
        return pack_media(media, tokens)
    check_media_count(kept * BLOCK_ITEMS + len(rest))
    items = (rest[at : at + BLOCK_ITEMS] for at in range(0, len(rest), BLOCK_ITEMS))
    return GivenMedia((*earlier.blocks[:kept], *blocks), (*known[:kept], *items))
