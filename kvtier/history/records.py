"""Sessions as rows of the database. An append rewrites one segment, and not the history."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from itertools import islice

from kvtier.core.errors import Damaged
from kvtier.core.prompt import TOKEN_BYTES, Prompt, common_tokens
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
    put_record,
    put_segments,
    segment_count,
    segment_part,
)
from kvtier.history.session import Chain, History, Session
from kvtier.wire.messages import decode_media, encode_media
from kvtier.wire.v1.backup_pb2 import StoredHistory
from kvtier.wire.v1.records_pb2 import AttachmentsRecord, ChainRecord, ReplicaRecord, SessionRecord

log = logging.getLogger(__name__)

_LAST_SEGMENT = 2**32 - 1
_EVICTED = b"evicted/"
_DAMAGED = "the record of a session is damaged; run `kvtier-admin verify`"


def encode_chains(chains: Mapping[bytes, Chain]) -> list[ChainRecord]:
    return [ChainRecord(namespace=key, **chain._asdict()) for key, chain in chains.items()]


def decode_chains(chains: Iterable[ChainRecord]) -> dict[bytes, Chain]:
    return {c.namespace: Chain(c.tokens, c.tail, c.proof, c.tail_tokens) for c in chains}


def to_record(session: Session, history: History, replica: ReplicaRecord) -> SessionRecord:
    return SessionRecord(
        tenant=session.tenant,
        id=session.id,
        version=history.version,
        tokenizer=history.tokenizer,
        tokens=len(history.prompt),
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
    session: Session, new: History, replica: ReplicaRecord, namespace: bytes | None = None
) -> list[Change]:
    """What turns the stored session into this one, with `new`, and with a chain in `namespace`."""
    key, old = session.key, session.history
    record = to_record(session, new, replica)
    if namespace is not None and namespace not in session.chains:
        record.chains.add(namespace=namespace)
    found = [] if old.version else deletion(key)
    found.append(put_record(key, record))
    if new is old:
        return found
    ids = new.prompt.ids
    found += put_segments(
        key, ids, common_tokens(old.prompt.ids, ids) * TOKEN_BYTES // SEGMENT_BYTES
    )
    if (count := segment_count(len(ids))) < segment_count(len(old.prompt.ids)):
        first, last = (digest_of(key) + segment_part(at) for at in (count, _LAST_SEGMENT))
        found.append(Delete("tokens", first, last))
    if not old.version or (new.prompt.media, new.metadata) != (old.prompt.media, old.metadata):
        attachments = AttachmentsRecord(media=encode_media(new.prompt.media), metadata=new.metadata)
        found.append(PutOwned("attachments", key, attachments.SerializeToString()))
    return found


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
        parts = map(segment_part, range(segment_count(record.tokens * TOKEN_BYTES)))
        ids = b"".join(snapshot.owned("tokens", digest, part) or b"" for part in parts)
        if len(ids) != record.tokens * TOKEN_BYTES:
            raise Damaged("some of its tokens are missing")
    except Damaged as error:
        raise Damaged(
            f"the history of session {session_id!r} is damaged ({error}); "
            "delete it, or save it again with replace=True"
        ) from None
    attachments = AttachmentsRecord.FromString(attached)
    prompt = Prompt(ids, decode_media(attachments.media))
    session.history = History(record.version, record.tokenizer, prompt, attachments.metadata)
    session.chains = decode_chains(record.chains)
    session.replica.CopyFrom(record.replica)
    session.priority, session.kv_ttl_seconds = record.priority, record.kv_ttl_seconds
    session.created_at, session.used_at = record.created_at, record.used_at
    return session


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
    """As much as reads of a damaged session: its leading tokens, and its media or none."""
    segments: list[bytes] = []
    digest, attached = digest_of(key), b""
    with contextlib.suppress(Damaged), database.snapshot() as snapshot:
        while segment := snapshot.owned("tokens", digest, segment_part(len(segments))):
            segments.append(segment)
    with contextlib.suppress(Damaged), database.snapshot() as snapshot:
        attached = snapshot.owned("attachments", digest) or b""
    return Prompt(b"".join(segments), decode_media(AttachmentsRecord.FromString(attached).media))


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
