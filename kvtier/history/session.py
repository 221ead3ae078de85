"""A session in memory, and the rules by which a save changes its history."""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtier.core.errors import Conflict, InvalidArgument
from kvtier.core.limits import check_count, check_token_count
from kvtier.core.media import NO_MEDIA, Media, PackedMedia, check_apart, check_media_count
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.core.rope import BLOCK_BYTES, Buffer, Rope
from kvtier.eventloop.slices import Pacer
from kvtier.memory.media import pack_media
from kvtier.wire.status import Stale
from kvtier.wire.v1.records_pb2 import ReplicaRecord

# LMDB's keys hold 511 bytes. A longer name keeps its head, and so its place in a listing.
_KEY_HEAD_BYTES = 400
_OVERHEAD_BYTES = 256
_MEDIA_OVERHEAD_BYTES = 4
_BLOCKS_AT_ONCE = 3


def key_head(tenant: str, session_id: str) -> bytes:
    """What the keys start with, of all of a tenant's sessions whose ids start like this."""
    return (tenant.encode() + b"\0" + session_id.encode())[:_KEY_HEAD_BYTES]


def session_key(tenant: str, session_id: str) -> bytes:
    head = key_head(tenant, session_id)
    if len(head) < _KEY_HEAD_BYTES:
        return head
    return head + hashlib.sha256(f"{tenant}\0{session_id}".encode()).digest()


def session_digest(tenant: str, session_id: str) -> bytes:
    """Names a session where its id must not stay, as after its delete."""
    return hashlib.sha256(session_key(tenant, session_id)).digest()


def new_lineage() -> int:
    return secrets.randbits(63) + 1


class SnapshotRef(NamedTuple):
    position: int
    key: bytes


class Chain(NamedTuple):
    """How far a session's KV reaches in one namespace."""

    tokens: int = 0
    tail: bytes = b""
    """The key of the chunk that holds the last of those tokens. It may hold others after them."""
    proof: bytes = b""
    """The key of a chunk that would end exactly there. The tail is trusted only while the history
    still gives this key, so a chain that is out of date is never a wrong one."""
    tail_tokens: int = 0
    """How many tokens the tail holds."""
    snapshots: tuple[SnapshotRef, ...] = ()
    """In order. With recurrent state they take the tail's place, and the last is at `tokens`."""


class History(NamedTuple):
    """The durable part of a session."""

    version: int = 0
    tokenizer: str = ""
    prompt: Prompt = Prompt()
    metadata: bytes = b""


_NO_HISTORY = History()


def is_unsent(version: int, replica: ReplicaRecord) -> bool:
    return version != replica.version or replica.unsent.saved_at > 0


@dataclass(eq=False)
class Session:
    """A session whose history has version 0 does not exist: not yet, or no longer."""

    tenant: str
    id: str
    history: History = field(default_factory=History)
    chains: dict[bytes, Chain] = field(default_factory=dict)
    created_at: float = 0.0
    used_at: float = 0.0
    deleted_at: float = 0.0
    """When a session of this name was last deleted."""
    priority: float = 0.0
    kv_ttl_seconds: float = 0.0
    """These two are 0 until a save's hints set them."""
    lineage: int = field(default_factory=new_lineage)
    """Stays the same while the history is only appended to."""
    chunk_keys: dict[bytes, list[bytes]] = field(default_factory=dict)
    """Per namespace, the keys of the history's first whole chunks, as far as computed."""
    replica: ReplicaRecord = field(default_factory=ReplicaRecord)
    checked_at: float = float("-inf")
    """When the bucket was last asked for a newer history, on the monotonic clock."""
    lost_versions: tuple[range, ...] = ()
    """Those that lately lost to another daemon's writes."""
    is_evicted: bool = False
    """Whether it is absent here only because this daemon has left it to the bucket."""
    has_attached_media: bool = False
    """Whether its stored media lie in its attachments, as they did before they had rows."""
    loads: int = 0
    """How often it has been asked for. One that is asked for during its eviction stays."""

    def __post_init__(self) -> None:
        self.key = session_key(self.tenant, self.id)
        self.digest = hashlib.sha256(self.key).digest()

    @property
    def is_unsent(self) -> bool:
        """Whether it has a history, or a save that changed none, that the bucket lacks."""
        return self.history.version > 0 and is_unsent(self.history.version, self.replica)

    def size_bytes(self, history: History) -> int:
        """What the session would count against the history quota with this history."""
        if not history.version:
            return 0
        tokens, media = history.prompt.tokens, history.prompt.media
        media_bytes = media.size_bytes + _MEDIA_OVERHEAD_BYTES * len(media)
        content_bytes = tokens.size_bytes + len(history.metadata) + media_bytes
        return _OVERHEAD_BYTES + 2 * len(self.key) + content_bytes


@dataclass(slots=True)
class SentPrompt:
    """A prompt as a worker sends it: perhaps only what follows a part of the session's history."""

    ids: Buffer
    media: tuple[Media, ...] = ()
    base_lineage: int = 0
    base_tokens: int = 0
    base_media: int = 0

    def __len__(self) -> int:
        return self.base_tokens + len(self.ids) // TOKEN_BYTES

    async def resolve(self, session: Session | None) -> Prompt:
        """The whole prompt. It shares its blocks with the history as far as the two agree."""
        base, media = self.check(session)
        kept_bytes, pacer = self.base_tokens * TOKEN_BYTES, Pacer(_BLOCKS_AT_ONCE)
        blocks = list(base.blocks[: kept_bytes // BLOCK_BYTES])
        for block in base.splice(kept_bytes, self.ids):
            blocks.append(block)
            await pacer.did(1)
        return Prompt(Rope(tuple(blocks)), media)

    def check(self, session: Session | None) -> tuple[Rope, PackedMedia]:
        """Gives the tokens that it builds on, and all of its media."""
        if len(self.ids) % TOKEN_BYTES:
            raise InvalidArgument(f"the token ids have {len(self.ids)} bytes: no whole uint32s")
        check_token_count(len(self))
        base = (session.history if session else _NO_HISTORY).prompt
        if (self.base_tokens or self.base_media) and (
            session is None
            or session.lineage != self.base_lineage
            or len(base) < self.base_tokens
            or len(base.media) < self.base_media
        ):
            raise Stale("the prompt builds on a history that has changed; send all of it")
        return base.tokens, self._media_after(base.media)

    def _media_after(self, base: PackedMedia) -> PackedMedia:
        more = pack_media(self.media, len(self)) if self.media else NO_MEDIA
        if not self.base_media:
            return more
        check_media_count(self.base_media + len(more))
        last = base[self.base_media - 1]
        check_count("media end", last.end, 0, len(self))
        if more:
            check_apart(last, more[0])
        return base.spliced(self.base_media, more)


class Hints(NamedTuple):
    """What a save says of the conversation's future."""

    output_tokens: int | None = None
    stop: str | None = None
    expected_return_seconds: float | None = None
    priority: float | None = None
    kv_ttl_seconds: float | None = None


class Edit(NamedTuple):
    """What a save asks of the history."""

    prompt: SentPrompt
    tokenizer: str
    metadata: bytes | None = None
    if_version: int | None = None
    replace: bool = False
    hints: Hints = Hints()
    least_version: int = 0
    """For an import, which carries its version along."""
    began_at: float | None = None
    """When its turn began. A delete since then stands."""
    keeps_history: bool = False
    """It only adds KV, and so is no write that could undo another."""
    arrived_at: float | None = None
    """By `Sessions.now`, if the save has waited for the bucket since."""


def revise(session: Session, prompt: Prompt, edit: Edit) -> History:
    """The history after a save: the session's own object if nothing changes."""
    old = session.history
    if edit.keeps_history:
        if edit.tokenizer != old.tokenizer or prompt.common(old.prompt) < len(prompt):
            raise Conflict(f"the history of session {session.id!r} has changed during the save")
        return old
    metadata = old.metadata if edit.metadata is None else edit.metadata
    if (edit.tokenizer, prompt, metadata) == old[1:]:
        return old
    if edit.if_version is not None and edit.if_version != old.version:
        raise Conflict(
            f"session {session.id!r} is at version {old.version}, not {edit.if_version}; "
            "read it again"
        )
    if old.version and edit.if_version is None and not edit.replace:
        remedy = f"pass if_version={old.version} or replace=True to replace it"
        if edit.tokenizer != old.tokenizer:
            raise Conflict(
                f"session {session.id!r} has a history for the tokenizer {old.tokenizer!r}, "
                f"not {edit.tokenizer!r}; {remedy}"
            )
        common = prompt.common(old.prompt)
        if common < min(len(prompt), len(old.prompt)):
            raise Conflict(
                f"the tokens or media differ from the history of session {session.id!r} "
                f"at position {common}; {remedy}"
            )
        if len(prompt) < len(old.prompt):
            return old
    return History(max(old.version + 1, edit.least_version), edit.tokenizer, prompt, metadata)
