"""Parses a request, within limits on its lists.

An empty list item takes 2 bytes on the wire, some 50 once protobuf has parsed it, and far more once
Python has read it. So the limit on a message's size alone would let one request take many
gigabytes, and the loop for minutes.
"""

from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import MAX_MESSAGE_ITEMS, MAX_MESSAGE_LIST_BYTES

_without_lists = DescriptorPool()


def decode_request(kind: Descriptor, data: Any) -> Message:
    """`data` is bytes or a view of them. Raises `InvalidArgument`."""
    try:
        if len(data) > MAX_MESSAGE_LIST_BYTES and _list_bytes(kind, data) > MAX_MESSAGE_LIST_BYTES:
            raise InvalidArgument(
                f"the request has more than {MAX_MESSAGE_LIST_BYTES} bytes of lists and unknown "
                "fields, which is the limit"
            )
        request = GetMessageClass(kind).FromString(data)
    except DecodeError:
        raise InvalidArgument(f"the request is no {kind.name}") from None
    if len(data) > MAX_MESSAGE_ITEMS and _items(request) > MAX_MESSAGE_ITEMS:
        raise InvalidArgument(
            f"the request has more than {MAX_MESSAGE_ITEMS} list items, which is the limit"
        )
    return request


def _list_bytes(kind: Descriptor, data: bytes) -> int:
    """Told that a list is a single field, protobuf keeps only its last item. This is the rest."""
    _declare_without_lists(kind.file)
    flat = GetMessageClass(_without_lists.FindMessageTypeByName(kind.full_name)).FromString(data)
    flat.DiscardUnknownFields()
    return len(data) - flat.ByteSize()


@cache
def _declare_without_lists(file: FileDescriptor) -> None:
    for imported in file.dependencies:
        _declare_without_lists(imported)
    schema = FileDescriptorProto.FromString(file.serialized_pb)
    kinds = list(schema.message_type)
    for kind in kinds:
        kinds += kind.nested_type
        kind.ClearField("options")  # A map is a list too.
        for field in kind.field:
            field.label = FieldDescriptorProto.LABEL_OPTIONAL
    _without_lists.Add(schema)


def _items(message: Message) -> int:
    """It stops counting once it is past the limit."""
    count = 0
    for field, value in message.ListFields():
        if isinstance(value, Message):
            count += _items(value)
        elif not isinstance(value, int | float | str | bytes):
            count += len(value)
            for item in value if field.message_type else ():
                if count > MAX_MESSAGE_ITEMS:
                    break
                count += _items(item)
    return count
