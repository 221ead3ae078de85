"""What is remembered of reads, saves and requests. Times are in Unix time."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtier.cache.losses import Loss
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.history.session import Chain


@dataclass(eq=False, slots=True)
class Text:
    """Entries of one conversation share it. It only grows, and each of them means a head of it."""

    prompt: Prompt
    anchor: Hashable = None
    """What the next turn finds it by."""
    users: int = 0

    @property
    def size_bytes(self) -> int:
        return self.prompt.tokens.size_bytes + self.prompt.media.size_bytes + 256


class Past(NamedTuple):
    """A session as a read found it."""

    text: Text
    tokens: int
    common: int
    """How much of the read's prompt was its history."""
    chains: dict[bytes, Chain]
    used_at: float
    version: tuple[int, int]


class KeyPart(NamedTuple):
    name: str
    value: str
    field: str


class Stretch(NamedTuple):
    reason: str
    start: int
    end: int


@dataclass(eq=False, slots=True)
class Entry:
    at: float
    namespace: Namespace
    session: str | None
    text: Text | None
    """None if the tokens were never seen, or have been forgotten."""
    tokens: int
    past: Past | None = None

    @property
    def texts(self) -> Iterator[Text]:
        if self.text is not None:
            yield self.text
        if self.past is not None:
            yield self.past.text


@dataclass(eq=False, slots=True, kw_only=True)
class Read(Entry):
    """The lookups and restores of one prompt, for as long as they all find the same."""

    name: Hashable
    """What an outcome finds it by."""
    is_live: bool
    last_at: float
    ends: dict[bytes, int] = field(default_factory=dict)
    """By namespace, where the stored prefix ends."""
    anchors: dict[bytes, tuple[int, bytes]] = field(default_factory=dict)
    """By namespace, the end and the key of that prefix's last whole chunk."""
    is_cut: bool = False
    """Whether it asked for less than may have been stored."""
    state_key: bytes = b""
    """A namespace of recurrent state, if the model has one."""
    declined: tuple[float, float] | None = None
    """The predicted seconds to load a hit that was turned down, and to compute it."""
    missed: Counter[str] | None = None
    tail_loss: Loss | None = None
    """That of the session's last chunk, which its next save will have the daemon forget."""


@dataclass(eq=False, slots=True, kw_only=True)
class Save(Entry):
    kv_tokens: int
    stored_tokens: int = 0
    stored_at: float = float("inf")
    tail: bytes = b""


@dataclass(eq=False, slots=True)
class Drop(Entry):
    """A session's KV was dropped, and its history kept."""


@dataclass(eq=False, slots=True, kw_only=True)
class Request(Entry):
    id: str
    asked_at: float
    sources: dict[str, int]
    stretches: list[Stretch]
    """They cover its computed tokens, in order."""
    saved_seconds: float
    key_parts: tuple[KeyPart, ...]
    note: str
    loss: Loss | None
    declined: tuple[float, float] | None
    has_state: bool
    is_live: bool
    part_keys: tuple[bytes, ...]
    """The namespaces of all ranks and layer groups that its read has asked about."""
