"""A prompt is token ids plus the media among them. Chunk keys are a function of it."""

from collections.abc import Iterable
from hashlib import sha256
from itertools import islice, repeat
from zlib import crc32

from kvtier.core.media import NO_MEDIA, Media, PackedMedia
from kvtier.core.rope import Rope, common_bytes

TOKEN_BYTES = 4
_MARK_TOKENS = 1024


def common_tokens(ours: bytes, theirs: bytes) -> int:
    """How many leading ids two packed lists of token ids share."""
    return common_bytes(ours, theirs) // TOKEN_BYTES


class Prompt:
    """Immutable."""

    __slots__ = ("_length", "media", "tokens")

    def __init__(self, ids: bytes | Rope = b"", media: Iterable[Media] = NO_MEDIA) -> None:
        self.tokens = ids if isinstance(ids, Rope) else Rope.of(ids)
        """Token ids, each a little-endian uint32."""
        self.media = media if isinstance(media, PackedMedia) else PackedMedia.of(media)
        self._length = self.tokens.size_bytes // TOKEN_BYTES

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Prompt):
            return NotImplemented
        return self.tokens == other.tokens and self.media == other.media

    def __hash__(self) -> int:
        return hash((self.tokens.blocks, self.media.blocks))

    @property
    def ids(self) -> bytes:
        """A copy of all the token ids."""
        return b"".join(self.tokens.blocks)

    def cut(self, start: int, end: int) -> bytes:
        """The ids of the tokens `start..end`."""
        return self.tokens.cut(start * TOKEN_BYTES, end * TOKEN_BYTES)

    def head(self, tokens: int, items: int) -> "Prompt":
        """At most so many tokens, and so many items of media. It cuts no item in two."""
        if len(self) <= tokens and len(self.media) <= items:
            return self
        kept: list[Media] = []
        for item in islice(self.media, items + 1):
            if item.end > tokens or len(kept) == items:
                tokens = min(tokens, item.start)
                break
            kept.append(item)
        return Prompt(self.tokens.head(tokens * TOKEN_BYTES), kept)

    def mark(self) -> int:
        """Tells most prompts of one length apart: the CRC-32 of the first and the last ids."""
        end = len(self)
        first = crc32(self.cut(0, _MARK_TOKENS))
        return crc32(self.cut(max(end - _MARK_TOKENS, _MARK_TOKENS), end), first)

    def common(self, other: "Prompt") -> int:
        """How many leading tokens have the same KV in both prompts."""
        if self is other:
            return len(self)
        count = self.tokens.common(other.tokens) // TOKEN_BYTES
        if self.media is not other.media:
            same = self.media.common(other.media)
            for media in (self.media, other.media):
                if same < len(media):
                    count = min(count, media[same].start)
        return count

    def key(self, parent: bytes, start: int, end: int) -> bytes:
        """The key of the chunk that holds the tokens `start..end`."""
        media = self.media.by_chunk(start, end - start, 1)[0] if self.media.blocks else b""
        head = parent + (end - start).to_bytes(4, "little")
        return sha256(head + self.cut(start, end) + media).digest()

    def keys_ending(self, parent: bytes, start: int, ends: range) -> list[bytes]:
        """`key` for each of the chunks that begin at `start` and have these ends, which rise."""
        if self.media.blocks or not ends:
            return [self.key(parent, start, end) for end in ends]
        ids, counts = self.cut(start, ends[-1]), (end - start for end in ends)
        return [
            sha256(parent + count.to_bytes(4, "little") + ids[: count * TOKEN_BYTES]).digest()
            for count in counts
        ]

    def extend_keys(self, keys: list[bytes], root: bytes, chunk_tokens: int, end: int) -> None:
        """Add to `keys`, those of the first chunks, the other whole chunks before `end`."""
        if (chunks := end // chunk_tokens - len(keys)) > 0:
            parent = keys[-1] if keys else root
            keys += self.chain_keys(parent, len(keys) * chunk_tokens, chunk_tokens, chunks)

    def chain_keys(self, parent: bytes, start: int, chunk_tokens: int, chunks: int) -> list[bytes]:
        """`key` for so many chunks from `start` on, without the work that they can share."""
        keys, size_bytes = [], chunk_tokens * TOKEN_BYTES
        ids = self.cut(start, start + chunks * chunk_tokens)
        by_chunk = self.media.by_chunk(start, chunk_tokens, chunks) if self.media else repeat(b"")
        length = chunk_tokens.to_bytes(4, "little")
        for at, media in zip(range(0, chunks * size_bytes, size_bytes), by_chunk, strict=False):
            parent = sha256(parent + length + ids[at : at + size_bytes] + media).digest()
            keys.append(parent)
        return keys
