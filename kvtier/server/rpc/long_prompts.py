"""Takes a long prompt's ids out of a request before it is parsed.

Protobuf would copy them twice with the loop stopped, and a million tokens are 4 MB.
"""

from google.protobuf.descriptor import Descriptor

from kvtier.core.rope import BLOCK_BYTES, Buffer
from kvtier.wire.v1 import cache_pb2 as pb

# The tags of fields 1, 2 and 3, each with a length.
_FIRST, _SECOND, _THIRD = b"\x0a", b"\x12", b"\x1a"
_MAX_LENGTH_BYTES = 5


def has_prompt(kind: Descriptor) -> bool:
    """Whether `split_ids` is for such requests."""
    third = kind.fields_by_number.get(3)
    return third is not None and third.message_type is pb.Prompt.DESCRIPTOR


def split_ids(data: Buffer) -> tuple[Buffer, Buffer]:
    """The request without the ids, and those. A short or unusual request stays whole."""
    if len(data) <= BLOCK_BYTES:
        return data, b""
    view, at = memoryview(data), 0
    for tag in (_FIRST, _SECOND):
        if field := _field(view, at, tag):
            at = field.stop
    if not (prompt := _field(view, at, _THIRD)):
        return data, b""
    if not (ids := _field(view[: prompt.stop], prompt.start, _FIRST)):
        return data, b""
    rest = view[:at], _THIRD, _varint(prompt.stop - ids.stop), view[ids.stop :]
    return b"".join(rest), view[ids]


def _field(view: memoryview, at: int, tag: bytes) -> slice | None:
    """Where the value lies, if all of a field with this tag starts here."""
    if view[at : at + 1] != tag:
        return None
    size_bytes = 0
    for place, byte in enumerate(view[at + 1 : at + 1 + _MAX_LENGTH_BYTES]):
        size_bytes |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            start = at + place + 2
            return slice(start, start + size_bytes) if start + size_bytes <= len(view) else None
    return None


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
