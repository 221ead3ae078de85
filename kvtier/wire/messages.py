"""The vocabulary as protobuf messages, and back; and any message as JSON values."""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from kvtier.core.chunks import Run, Slot
from kvtier.core.errors import InvalidArgument
from kvtier.core.media import Media
from kvtier.core.spec import LayerGroup, ModelSpec
from kvtier.wire.v1 import cache_pb2, model_pb2

# Several times faster than the classes' own constructors, and a window has thousands.
_run, _slot = partial(tuple.__new__, Run), partial(tuple.__new__, Slot)


def encode_spec(spec: ModelSpec) -> model_pb2.ModelSpec:
    return model_pb2.ModelSpec(**dataclasses.asdict(spec))


def decode_spec(message: model_pb2.ModelSpec) -> ModelSpec:
    # A later release's field would tell KV apart that this one would then store under one key.
    if any(len(UnknownFieldSet(part)) for part in (message, *message.groups, *message.state)):
        raise InvalidArgument("the spec has a field that this daemon does not know; upgrade it")
    fields = {"name": "", "layers": 0, "kv_heads": 0, "head_dim": 0, "dtype": ""}
    fields |= {field.name: value for field, value in message.ListFields()}
    fields["stripes"] = message.stripes[:]
    fields["state"] = [(tensor.shape[:], tensor.dtype) for tensor in message.state]
    fields["groups"] = [
        LayerGroup(
            group.layers,
            group.kv_heads,
            group.head_dim,
            value_dim=group.value_dim if group.HasField("value_dim") else None,
            block_bytes=group.block_bytes if group.HasField("block_bytes") else None,
        )
        for group in message.groups
    ]
    return ModelSpec(**fields)  # type: ignore[arg-type]


def encode_media(media: Iterable[Media]) -> list[model_pb2.Media]:
    return [model_pb2.Media(start=start, end=end, hash=name) for start, end, name in media]


def decode_media(messages: Iterable[model_pb2.Media]) -> tuple[Media, ...]:
    return tuple(Media(item.start, item.end, item.hash) for item in messages)


def decode_slot(message: cache_pb2.Slot) -> Slot:
    numbers = iter(message.runs[:])
    runs = tuple(map(_run, zip(numbers, numbers, strict=False)))
    return _slot((message.start, message.tokens, message.first, message.end, runs))


def to_json(value: Any) -> Any:
    """Every field is present, as None if optional and unset, and every number is a number."""
    if isinstance(value, Message):
        return {
            field.name: to_json(getattr(value, field.name))
            if field.containing_oneof is None or value.HasField(field.name)
            else None
            for field in value.DESCRIPTOR.fields
        }
    if isinstance(value, Mapping):
        return {key: to_json(value[key]) for key in sorted(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    return [to_json(item) for item in value]
