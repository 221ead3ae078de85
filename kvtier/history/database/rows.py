"""How a history is cut into rows."""

from kvtier.core.media import PackedMedia
from kvtier.core.prompt import TOKEN_BYTES
from kvtier.core.rope import Rope
from kvtier.history.database.changes import Delete, OwnedTable, PutOwned, PutParts, numbered_part
from kvtier.wire.v1.records_pb2 import SessionRecord

# Sealed, and with LMDB's header, a segment fills one page of 4 KiB.
SEGMENT_BYTES = 1008 * TOKEN_BYTES
_LAST_NUMBER = 2**32 - 1


def segment_count(size_bytes: int) -> int:
    return -(-size_bytes // SEGMENT_BYTES)


def put_segments(session_key: bytes, tokens: Rope, first: int = 0) -> PutParts:
    return PutParts(
        "tokens",
        session_key,
        range(first, segment_count(tokens.size_bytes)),
        lambda number: tokens.cut(number * SEGMENT_BYTES, (number + 1) * SEGMENT_BYTES),
        tokens.size_bytes - first * SEGMENT_BYTES,
    )


def put_media(session_key: bytes, media: PackedMedia, first: int = 0) -> PutParts:
    blocks, numbers = media.blocks, range(first, len(media.blocks))
    size_bytes = sum(map(len, blocks[first:]))
    return PutParts("attachments", session_key, numbers, blocks.__getitem__, size_bytes)


def delete_parts(table: OwnedTable, digest: bytes, first: int) -> Delete:
    """The session's numbered rows from `first` on."""
    return Delete(table, digest + numbered_part(first), digest + numbered_part(_LAST_NUMBER))


def put_record(session_key: bytes, record: SessionRecord) -> PutOwned:
    """Its summary has what a delete must give back: the session's size, and its chains' ends."""
    summary = SessionRecord(size_bytes=record.size_bytes)
    for chain in record.chains:
        if chain.tail or chain.snapshots:
            summary.chains.add(
                namespace=chain.namespace, tail=chain.tail, snapshots=chain.snapshots
            )
    return PutOwned(
        "sessions", session_key, record.SerializeToString(), summary=summary.SerializeToString()
    )
