"""Counts the items in a request before protobuf parses it.

An empty item takes 2 bytes on the wire, and over 100 once it is parsed and read. So the limit on
a message's size alone would let one request take gigabytes, and the loop for minutes.
"""

from functools import cache

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import MAX_MESSAGE_ITEMS

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10
_WHOLE = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


def check_items(kind: Descriptor, data: bytes) -> None:
    """Raises `InvalidArgument` past the limit, and may raise `DecodeError`."""
    # No item is shorter than 2 bytes.
    if len(data) > 2 * MAX_MESSAGE_ITEMS and _left(kind, data, 0, len(data), MAX_MESSAGE_ITEMS) < 0:
        raise InvalidArgument(
            f"the request has more than {MAX_MESSAGE_ITEMS} fields and list items, "
            "which is the limit"
        )


def _left(kind: Descriptor, data: bytes, at: int, end: int, left: int) -> int:
    """What `left` comes down to. It stops as soon as that is negative."""
    nested, numeric = _fields(kind)
    while at < end and left >= 0:
        tag, at = _varint(data, at)
        number, wire_type = tag >> 3, tag & 7
        left -= 1
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _SIZED:
            size_bytes, start = _varint(data, at)
            at = start + size_bytes
            if number in nested:
                left = _left(nested[number], data, start, min(at, end), left)
            elif number in numeric:
                left -= size_bytes // _MAX_VARINT_BYTES
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
    return left


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError


@cache
def _fields(kind: Descriptor) -> tuple[dict[int, Descriptor], set[int]]:
    """By number: the messages with lists in them, and the fields that may be packed numbers."""
    nested = {f.number: f.message_type for f in kind.fields if f.message_type}
    return (
        {number: inner for number, inner in nested.items() if _has_lists(inner)},
        {f.number for f in kind.fields if f.number not in nested and f.type not in _WHOLE},
    )


def _has_lists(kind: Descriptor) -> bool:
    # What tells a repeated field differs between the versions of protobuf, but this does not.
    return any(f.message_type or f.default_value == [] for f in kind.fields)
