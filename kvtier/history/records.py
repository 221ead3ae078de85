"""Sessions as rows of the database. An append rewrites only the last row of each kind."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from kvtier.core.errors import Damaged
from kvtier.core.media import NO_MEDIA, PackedMedia
from kvtier.core.owners import user_in
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.core.rope import Rope, common_blocks
from kvtier.history.database import (
    Change,
    Database,
    Delete,
    Erase,
    Put,
    PutOwned,
    Snapshot,
    digest_of,
)
from kvtier.history.database.index import UNNAMED
from kvtier.history.database.rows import (
    SEGMENT_BYTES,
    delete_parts,
    put_media,
    put_record,
    put_segments,
    segment_count,
)
from kvtier.history.session import Chain, History, Session, SnapshotRef
from kvtier.wire.messages import decode_media, encode_media
from kvtier.wire.v1.backup_pb2 import StoredHistory
from kvtier.wire.v1.records_pb2 import (
    AttachmentsRecord,
    ChainRecord,
    ReplicaRecord,
    SessionRecord,
    SnapshotRecord,
)

log = logging.getLogger(__name__)

_EVICTED = b"evicted/"
_DAMAGED = "the record of a session is damaged; run `kvtier-admin verify`"


def encode_chains(chains: Mapping[bytes, Chain]) -> list[ChainRecord]:
    return [
        ChainRecord(
            namespace=key,
            tokens=tokens,
            tail=tail,
            proof=proof,
            tail_tokens=tail_tokens,
            snapshots=[SnapshotRecord(**one._asdict()) for one in snapshots] or None,
        )
        for key, (tokens, tail, proof, tail_tokens, snapshots) in chains.items()
    ]


def decode_chains(chains: Iterable[ChainRecord]) -> dict[bytes, Chain]:
    return {chain.namespace: _decode_chain(chain) for chain in chains}


def _decode_chain(chain: ChainRecord) -> Chain:
    snapshots = tuple(SnapshotRef(one.position, one.key) for one in chain.snapshots)
    return Chain(chain.tokens, chain.tail, chain.proof, chain.tail_tokens, snapshots)


def referenced_keys(record: SessionRecord) -> list[bytes]:
    """The chunks that the session holds a reference to: its chains' tails, and its snapshots."""
    keys = [chain.tail for chain in record.chains if chain.tail]
    return keys + [one.key for chain in record.chains for one in chain.snapshots]


def to_record(session: Session, history: History, replica: ReplicaRecord) -> SessionRecord:
    return SessionRecord(
        tenant=session.tenant,
        id=session.id,
        version=history.version,
        tokenizer=history.tokenizer,
        tokens=len(history.prompt),
        media=len(history.prompt.media),
        chains=encode_chains(session.chains),
        created_at=session.created_at,
        used_at=session.used_at,
        size_bytes=session.size_bytes(history),
        replica=replica,
        priority=session.priority,
        kv_ttl_seconds=session.kv_ttl_seconds,
    )


def to_backup(session: Session, *, is_branch: bool = False) -> StoredHistory:
    version, tokenizer, prompt, metadata = session.history
    return StoredHistory(
        tenant=session.tenant,
        id=session.id,
        version=version,
        tokenizer=tokenizer,
        ids=prompt.ids,
        media=encode_media(prompt.media),
        metadata=metadata,
        created_at=session.created_at,
        used_at=session.used_at,
        is_branch=is_branch,
    )


def damaged_record(key: bytes) -> Damaged:
    if key.startswith(UNNAMED):
        return Damaged(f"the session with the digest {key[1:].hex()} is damaged, its id included")
    session_id = key.partition(b"\0")[2].decode(errors="replace")
    return Damaged(f"the record of session {session_id!r} is damaged")


def deletion(key: bytes) -> list[Change]:
    return [Erase(key)]


def changes(
    session: Session, new: History, replica: ReplicaRecord, namespaces: Sequence[bytes] = ()
) -> list[Change]:
    """What turns the stored session into this one, with `new`, and with chains in `namespaces`."""
    key, old = session.key, session.history
    record = to_record(session, new, replica)
    for namespace in namespaces:
        if namespace not in session.chains:
            record.chains.add(namespace=namespace)
    found = [] if old.version else deletion(key)
    found.append(put_record(key, record))
    if new is old:
        return found
    ours, theirs = new.prompt.tokens, old.prompt.tokens
    if (same_bytes := ours.common(theirs)) < max(ours.size_bytes, theirs.size_bytes):
        found.append(put_segments(key, ours, same_bytes // SEGMENT_BYTES))
    if (count := segment_count(ours.size_bytes)) < segment_count(theirs.size_bytes):
        found.append(delete_parts("tokens", session.digest, count))
    if not has_same_attachments(old, new):
        found += _attachments(session, new)
    return found


def has_same_attachments(old: History, new: History) -> bool:
    """Whether a commit of `new` leaves the rows of the media and the metadata as they are."""
    return old.version > 0 and old.metadata == new.metadata and old.prompt.media == new.prompt.media


def _attachments(session: Session, new: History) -> Iterator[Change]:
    old, media = session.history, new.prompt.media
    if not old.version or old.metadata != new.metadata or session.has_attached_media:
        row = AttachmentsRecord(metadata=new.metadata).SerializeToString()
        yield PutOwned("attachments", session.key, row)
    stored = () if session.has_attached_media else old.prompt.media.blocks
    if (first := common_blocks(stored, media.blocks)) < len(media.blocks):
        yield put_media(session.key, media, first)
    if len(media.blocks) < len(stored):
        yield delete_parts("attachments", session.digest, len(media.blocks))


def read_user(database: Database, key: bytes) -> str:
    """Whom the session's metadata names. Raises `Damaged`."""
    with database.snapshot() as snapshot:
        attached = snapshot.owned("attachments", digest_of(key))
    return user_in(AttachmentsRecord.FromString(attached or b"").metadata)


def read_session(database: Database, tenant: str, session_id: str) -> Session:
    """The stored session, or an empty one. Raises `Damaged`."""
    with database.snapshot() as snapshot:
        return session_in(snapshot, tenant, session_id)


def session_in(snapshot: Snapshot, tenant: str, session_id: str) -> Session:
    session = Session(tenant, session_id)
    digest = digest_of(session.key)
    try:
        row, attached = snapshot.owned("sessions", digest), snapshot.owned("attachments", digest)
        if row is None and attached is None:
            return session
        if not row or attached is None:
            raise Damaged("a part of it is missing")
        record = SessionRecord.FromString(row)
        tokens = Rope.of(b"".join(snapshot.parts("tokens", digest)))
        if tokens.size_bytes != record.tokens * TOKEN_BYTES:
            raise Damaged("some of its tokens are missing")
        attachments = AttachmentsRecord.FromString(attached)
        media = _attached_media(attachments)
        if not media and record.media:
            media = PackedMedia(tuple(snapshot.parts("attachments", digest)))
            if len(media) != record.media:
                raise Damaged("some of its media are missing")
    except Damaged as error:
        raise Damaged(
            f"the history of session {session_id!r} is damaged ({error}); "
            "delete it, or save it again with replace=True"
        ) from None
    prompt, session.has_attached_media = Prompt(tokens, media), bool(attachments.media)
    session.history = History(record.version, record.tokenizer, prompt, attachments.metadata)
    session.chains = decode_chains(record.chains)
    session.replica.CopyFrom(record.replica)
    session.priority, session.kv_ttl_seconds = record.priority, record.kv_ttl_seconds
    session.created_at, session.used_at = record.created_at, record.used_at
    return session


def _attached_media(attachments: AttachmentsRecord) -> PackedMedia:
    return PackedMedia.of(decode_media(attachments.media)) if attachments.media else NO_MEDIA


def read_record(database: Database, key: bytes) -> SessionRecord | None:
    """The session's row, if it is there and sound."""
    return record_of(database, digest_of(key))


def record_of(database: Database, digest: bytes) -> SessionRecord | None:
    """`read_record`, by the SHA-256 of the session's key."""
    try:
        with database.snapshot() as snapshot:
            row = snapshot.owned("sessions", digest)
    except Damaged:
        return None
    return SessionRecord.FromString(row) if row else None


def salvage_record(database: Database, key: bytes) -> SessionRecord | None:
    """The row, or if it broke while the daemon ran, the size and chains' ends that it had."""
    summary = database.summary(key)
    return read_record(database, key) or (SessionRecord.FromString(summary) if summary else None)


def salvage_prompt(database: Database, key: bytes) -> Prompt:
    """As much as reads of a damaged session: its leading tokens, and its leading media."""
    segments, blocks = list[bytes](), list[bytes]()
    digest, attached = digest_of(key), b""
    # What a list has been given before an error stays in it.
    with contextlib.suppress(Damaged), database.snapshot() as snapshot:
        segments.extend(snapshot.parts("tokens", digest))
    with contextlib.suppress(Damaged), database.snapshot() as snapshot:
        blocks.extend(snapshot.parts("attachments", digest))
    with contextlib.suppress(Damaged), database.snapshot() as snapshot:
        attached = snapshot.owned("attachments", digest) or b""
    media = _attached_media(AttachmentsRecord.FromString(attached)) or PackedMedia(tuple(blocks))
    return Prompt(b"".join(segments), media)


def scan_records(
    database: Database, first: bytes | None = None
) -> Iterator[tuple[bytes, SessionRecord]]:
    """The sound rows by session key: in order from `first` on, or all, faster, in no order."""
    for key, row in database.scan("sessions", first) if first is not None else _unordered(database):
        if row:
            yield key, SessionRecord.FromString(row)
        else:
            log.error(_DAMAGED)


def mark_evicted(digest: bytes, is_evicted: bool) -> Change:
    key = _EVICTED + digest
    return Put("state", key, b"") if is_evicted else Delete("state", key, key)


def is_evicted(database: Database, digest: bytes) -> bool:
    with database.snapshot() as snapshot:
        return snapshot.raw("state", _EVICTED + digest) is not None


def first_records(database: Database) -> Iterator[SessionRecord]:
    """The rows that were sound when the database was opened. Once only."""
    for row in database.take_first_records():
        if row:
            yield SessionRecord.FromString(row)
        else:
            log.error(_DAMAGED)


def _unordered(database: Database) -> Iterator[tuple[bytes, bytes | None]]:
    for _, row in database.scan_owned("sessions"):
        yield (row.session_key, row.value) if row else (b"", None)


async def record_pages(database: Database, size: int) -> AsyncIterator[list[SessionRecord]]:
    """All sessions' records, read on a thread."""
    rows = (row for _, row in scan_records(database))
    while page := await asyncio.to_thread(lambda: list(islice(rows, size))):
        yield page
