"""A chunk as an object: its name, and the header before its bytes."""

import re
import struct

from kvtier.core.chunks import ChunkInfo
from kvtier.core.page_keys import is_page_key
from kvtier.core.snapshots import is_snapshot_key
from kvtier.tiers.base import Buffers, ChunkLost
from kvtier.tiers.buffers import checksum, total_bytes, window

FORMAT = 1
ROOT = f"kv/v{FORMAT}/"
"""Each format has a root of its own, so a daemon never reads or removes a newer one's objects."""
CHUNKS = ROOT + "chunks/"

_MAGIC = b"kvtierKV"
_FIELDS = struct.Struct("<8sH32s32s32sQIQBQ")
HEADER_BYTES = _FIELDS.size + 8

_PLACE = struct.Struct(">32sI32s8s")
PLACE_BYTES = _PLACE.size
NAMESPACE_BYTES = 32
"""A place starts with its namespace, and places sort as their names do."""
_NAME = re.compile(CHUNKS + r"([0-9a-f]{64})/([0-9a-f]{8})-([0-9a-f]{64})-([0-9a-f]{16})")


def _agreed(chunk: ChunkInfo) -> ChunkInfo:
    """The chunk as every daemon would describe it. All that they share of a page is its key.

    A snapshot is named by its key and position alone, which is all that a session's list has.
    """
    if is_snapshot_key(chunk.key):
        return chunk._replace(parent=chunk.namespace)
    return chunk._replace(parent=chunk.namespace, start=0) if is_page_key(chunk.key) else chunk


def place(chunk: ChunkInfo) -> bytes:
    """An object's name, packed. It holds all that a collection needs to order chunks."""
    chunk = _agreed(chunk)
    return _PLACE.pack(chunk.namespace, chunk.start, chunk.key, chunk.parent)


def id_of(place: bytes) -> int:
    return int.from_bytes(_PLACE.unpack(place)[2][:8], "little")


def name(place: bytes) -> str:
    namespace, start, key, parent = _PLACE.unpack(place)
    return f"{CHUNKS}{namespace.hex()}/{start:08x}-{key.hex()}-{parent.hex()}"


def parse_name(name: str) -> bytes | None:
    match = _NAME.fullmatch(name)
    return bytes.fromhex("".join(match.groups())) if match else None


def header(chunk: ChunkInfo, coding: int, stored: Buffers) -> bytes:
    fields = _FIELDS.pack(_MAGIC, FORMAT, *_agreed(chunk), coding, total_bytes(stored))
    return fields + checksum(fields, stored).to_bytes(8, "little")


def check(chunk: ChunkInfo, found: bytes, body: Buffers, body_bytes: int) -> int:
    """The coding, if this header and the start of `body` are those of this very chunk."""
    coding: int = _FIELDS.unpack_from(found)[-2]
    if body_bytes < 0 or found != header(chunk, coding, window(body, 0, body_bytes)):
        raise ChunkLost(f"the object of chunk {chunk.key.hex()} is damaged, or is not kvtier's")
    return coding
