"""What the disk tier writes down about each chunk. A start reads millions, so they stay in arrays.

native/disk/record.h has the same layouts.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from kvtier import _disk
from kvtier.core.chunks import ChunkInfo
from kvtier.tiers.base import Buffers
from kvtier.tiers.buffers import total_bytes

BLOCK_BYTES = 4096
KEY_BYTES = 32
_MIN_HEADER_BYTES = 256
SMALL_BYTES = BLOCK_BYTES - _MIN_HEADER_BYTES
"""A chunk of at most this size is small: it would have no block beyond its header."""

_LOCATION_FIELDS = [
    ("serial", ">u8"),  # Counts the tier's writes from 1. The index is in this order.
    ("key", "V32"),
    ("checksum", "<u8"),  # Of the key and the stored bytes.
    ("stored_bytes", "<u8"),
    ("first_block", "<u8"),
    ("extents", "<u4"),  # None for a chunk that lies in the index.
    ("coding", "<u4"),
]
LOCATION = np.dtype(_LOCATION_FIELDS)
"""The start of a record, which is all that a read needs, and all that stays in memory."""
RECORD = np.dtype(
    [
        *_LOCATION_FIELDS,
        ("parent", "V32"),
        ("namespace", "V32"),
        ("start", "<u8"),
        ("size_bytes", "<u8"),
        ("tokens", "<u4"),
        ("extents_hash", "<u4"),  # Of the list of extents, if there are several.
        ("seal", "<u8"),  # Of all the fields above.
        ("used_at", "<f8"),
    ]
)
_NEW = struct.Struct("<8x32s8xQ12xI32s32sQQI12xd")

Rows = NDArray[Any]
"""An array of `RECORD` or, where that is enough, of `LOCATION`."""
Fragments = dict[int, bytes]
"""By serial, the packed extents of the chunks that have several."""


class Entry(NamedTuple):
    """A chunk as it is to be stored."""

    chunk: ChunkInfo
    used_at: float
    coding: int
    stored: Buffers


class Extent(NamedTuple):
    first_block: int
    blocks: int


def blocks_for(stored_bytes: Any) -> Any:
    """What a chunk takes with its header. For a number, or an array of them."""
    return (stored_bytes + _MIN_HEADER_BYTES + BLOCK_BYTES - 1) // BLOCK_BYTES


def new_records(entries: Sequence[Entry]) -> Rows:
    """With no serial, place or checksum yet."""
    packed = bytearray()
    for (key, parent, namespace, start, tokens, size_bytes), used_at, coding, stored in entries:
        if not len(key) == len(parent) == len(namespace) == KEY_BYTES:
            raise ValueError(f"a chunk's key, parent and namespace have {KEY_BYTES} bytes each")
        packed += _NEW.pack(
            key, total_bytes(stored), coding, parent, namespace, start, size_bytes, tokens, used_at
        )
    return np.frombuffer(packed, RECORD)


def locations_of(records: Rows) -> Rows:
    return records[[name for name, _ in _LOCATION_FIELDS]].astype(LOCATION)


def seals(records: Rows, seed: int = 0) -> NDArray[np.uint64]:
    return np.frombuffer(_disk.seals(records, seed), np.uint64)


def checksum(key: bytes, stored: bytes) -> int:
    return xxh64_intdigest(key + stored)


def pack_extents(extents: Iterable[Extent]) -> bytes:
    return np.array(extents, "<u8").tobytes()


def hash_extents(packed: bytes) -> int:
    return xxh64_intdigest(packed) % 2**32


def extents_of(rows: Rows, fragments: Fragments) -> NDArray[np.int64]:
    """All the extents of these chunks, as pairs of a first block and a length, in block order."""
    is_whole = rows["extents"] == 1
    whole = [rows["first_block"][is_whole], blocks_for(rows["stored_bytes"][is_whole])]
    listed = b"".join(map(fragments.__getitem__, rows["serial"][rows["extents"] > 1].tolist()))
    extents = np.vstack([np.column_stack(whole), np.frombuffer(listed, "<u8").reshape(-1, 2)])
    return extents.take(np.argsort(extents[:, 0], kind="stable"), axis=0).astype(np.int64)
