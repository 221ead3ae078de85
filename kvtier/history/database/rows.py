"""How a history is cut into rows."""

from collections.abc import Iterator

from kvtier.core.prompt import TOKEN_BYTES
from kvtier.history.database.changes import PutOwned
from kvtier.wire.v1.records_pb2 import SessionRecord

# Sealed, and with LMDB's header, a segment fills one page of 4 KiB.
SEGMENT_BYTES = 1008 * TOKEN_BYTES


def segment_part(number: int) -> bytes:
    return number.to_bytes(4, "big")


def segment_count(size_bytes: int) -> int:
    return -(-size_bytes // SEGMENT_BYTES)


def put_segments(session_key: bytes, ids: bytes, first: int = 0) -> Iterator[PutOwned]:
    for number in range(first, segment_count(len(ids))):
        segment = ids[number * SEGMENT_BYTES : (number + 1) * SEGMENT_BYTES]
        yield PutOwned("tokens", session_key, segment, segment_part(number))


def put_record(session_key: bytes, record: SessionRecord) -> PutOwned:
    """Its summary has what a delete must give back: the session's size, and its chains' ends."""
    summary = SessionRecord(size_bytes=record.size_bytes)
    for chain in record.chains:
        if chain.tail:
            summary.chains.add(namespace=chain.namespace, tail=chain.tail)
    return PutOwned(
        "sessions", session_key, record.SerializeToString(), summary=summary.SerializeToString()
    )
