"""Sessions as rows of the database. An append rewrites one segment, and not the history."""

import contextlib
import hashlib
import logging
from collections.abc import Iterable, Iterator, Mapping

from kvtier.core.prompt import TOKEN_BYTES, Prompt, common_tokens
from kvtier.store.database import Change, Damaged, Database, Delete, Put
from kvtier.store.session import Chain, History, Session
from kvtier.wire.messages import decode_media, encode_media
from kvtier.wire.v1.backup_pb2 import StoredHistory
from kvtier.wire.v1.records_pb2 import AttachmentsRecord, ChainRecord, ReplicaRecord, SessionRecord

log = logging.getLogger(__name__)

# With its checksum and LMDB's header, a segment fills one page of 4 KiB.
_SEGMENT_BYTES = 1016 * TOKEN_BYTES
_LAST_SEGMENT = 2**32 - 1


def _segment_key(session_key: bytes, number: int) -> bytes:
    return hashlib.sha256(session_key).digest()[:20] + number.to_bytes(4, "big")


def _segment_count(size_bytes: int) -> int:
    return -(-size_bytes // _SEGMENT_BYTES)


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
    session_id = key.partition(b"\0")[2].decode(errors="replace")
    return Damaged(f"the record of session {session_id!r} is damaged")


def deletion(key: bytes) -> list[Change]:
    return [
        Delete("sessions", key, key),
        Delete("attachments", key, key),
        Delete("tokens", _segment_key(key, 0), _segment_key(key, _LAST_SEGMENT)),
    ]


def changes(
    session: Session, new: History, replica: ReplicaRecord, namespace: bytes | None = None
) -> list[Change]:
    """What turns the stored session into this one, with `new`, and with a chain in `namespace`."""
    key, old = session.key, session.history
    record = to_record(session, new, replica)
    if namespace is not None and namespace not in session.chains:
        record.chains.add(namespace=namespace)
    found = [] if old.version else deletion(key)
    found.append(Put("sessions", key, record.SerializeToString()))
    if new is old:
        return found
    ids = new.prompt.ids
    kept = common_tokens(old.prompt.ids, ids) * TOKEN_BYTES // _SEGMENT_BYTES
    count = _segment_count(len(ids))
    for number in range(kept, count):
        segment = ids[number * _SEGMENT_BYTES : (number + 1) * _SEGMENT_BYTES]
        found.append(Put("tokens", _segment_key(key, number), segment))
    if count < _segment_count(len(old.prompt.ids)):
        found.append(Delete("tokens", _segment_key(key, count), _segment_key(key, _LAST_SEGMENT)))
    if not old.version or (new.prompt.media, new.metadata) != (old.prompt.media, old.metadata):
        attachments = AttachmentsRecord(media=encode_media(new.prompt.media), metadata=new.metadata)
        found.append(Put("attachments", key, attachments.SerializeToString()))
    return found


def read_session(database: Database, tenant: str, session_id: str) -> Session:
    """The stored session, or an empty one. Raises `Damaged`."""
    session = Session(tenant, session_id)
    key = session.key
    try:
        with database.snapshot() as snapshot:
            row, attached = snapshot.get("sessions", key), snapshot.get("attachments", key)
            if row is None and attached is None:
                return session
            if row is None or attached is None:
                raise Damaged("a part of it is missing")
            record = SessionRecord.FromString(row)
            numbers = range(_segment_count(record.tokens * TOKEN_BYTES))
            ids = b"".join(snapshot.get("tokens", _segment_key(key, n)) or b"" for n in numbers)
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
    try:
        with database.snapshot() as snapshot:
            row = snapshot.get("sessions", key)
    except Damaged:
        return None
    return None if row is None else SessionRecord.FromString(row)


def record_of(database: Database, digest: bytes) -> SessionRecord | None:
    """The sound row of the session whose key has this SHA-256."""
    rows = scan_records(database)
    return next((record for key, record in rows if hashlib.sha256(key).digest() == digest), None)


def salvage_prompt(database: Database, key: bytes) -> Prompt:
    """As much as reads of a damaged session: its leading tokens, and its media or none."""
    segments: list[bytes] = []
    attached = b""
    with contextlib.suppress(Damaged), database.snapshot() as snapshot:
        while segment := snapshot.get("tokens", _segment_key(key, len(segments))):
            segments.append(segment)
    with contextlib.suppress(Damaged), database.snapshot() as snapshot:
        attached = snapshot.get("attachments", key) or b""
    return Prompt(b"".join(segments), decode_media(AttachmentsRecord.FromString(attached).media))


def scan_records(database: Database, first: bytes = b"") -> Iterator[tuple[bytes, SessionRecord]]:
    """The sound rows in order, from the key `first` on."""
    for key, row in database.scan("sessions", first):
        if row is None:
            log.error("%s; run `kvtier-admin verify`", damaged_record(key))
        else:
            yield key, SessionRecord.FromString(row)
