"""Keys of pages that an engine names by hashes of its own."""

import hashlib
from collections.abc import Sequence

from kvtier.core.chunks import ChunkInfo
from kvtier.core.prompt import Prompt

MAX_PAGE_KEY_BYTES = 128
_MARK = b"kvt-page"


def page_key(namespace: bytes, name: bytes) -> bytes:
    """The key of the chunk that holds the page. Unlike a prompt's, it needs no parent."""
    return hashlib.sha256(_MARK + namespace + name).digest()[: -len(_MARK)] + _MARK


def is_page_key(key: bytes) -> bool:
    """Two daemons may hold such a chunk at different positions, after different parents."""
    return key.endswith(_MARK)


class PagePrompt(Prompt):
    """A prompt of which only the chunks' keys are known."""

    __slots__ = ("keys", "page_tokens")

    def __init__(self, keys: tuple[bytes, ...], page_tokens: int) -> None:
        super().__init__()
        self.keys = keys
        self.page_tokens = page_tokens

    def __len__(self) -> int:
        return len(self.keys) * self.page_tokens

    def key(self, parent: bytes, start: int, end: int) -> bytes:
        return self.keys[start // self.page_tokens]

    def extend_keys(self, keys: list[bytes], root: bytes, chunk_tokens: int, end: int) -> None:
        keys += self.keys[len(keys) : end // self.page_tokens]


class StatePages(Prompt):
    """A prompt of which only some places for a snapshot are known, in order."""

    __slots__ = ("infos",)

    def __init__(self, infos: Sequence[ChunkInfo]) -> None:
        super().__init__()
        self.infos = infos

    def __len__(self) -> int:
        return sum(info.start + info.tokens for info in self.infos[-1:])
