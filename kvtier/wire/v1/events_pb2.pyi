from kvtier.wire.v1 import cache_pb2 as _cache_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListedChunk(_message.Message):
    __slots__ = ("key", "ids", "parent", "place")
    class Place(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PLACE_UNLISTED: _ClassVar[ListedChunk.Place]
        PLACE_NONE: _ClassVar[ListedChunk.Place]
        PLACE_MEMORY: _ClassVar[ListedChunk.Place]
        PLACE_STORAGE: _ClassVar[ListedChunk.Place]
    PLACE_UNLISTED: ListedChunk.Place
    PLACE_NONE: ListedChunk.Place
    PLACE_MEMORY: ListedChunk.Place
    PLACE_STORAGE: ListedChunk.Place
    KEY_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    ids: bytes
    parent: bytes
    place: ListedChunk.Place
    def __init__(self, key: _Optional[bytes] = ..., ids: _Optional[bytes] = ..., parent: _Optional[bytes] = ..., place: _Optional[_Union[ListedChunk.Place, str]] = ...) -> None: ...

class Descriptions(_message.Message):
    __slots__ = ("binding", "chunks")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    binding: _cache_pb2.Binding
    chunks: _containers.RepeatedCompositeFieldContainer[ListedChunk]
    def __init__(self, binding: _Optional[_Union[_cache_pb2.Binding, _Mapping]] = ..., chunks: _Optional[_Iterable[_Union[ListedChunk, _Mapping]]] = ...) -> None: ...

class FollowChunksRequest(_message.Message):
    __slots__ = ("binding", "follower", "described")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    FOLLOWER_FIELD_NUMBER: _ClassVar[int]
    DESCRIBED_FIELD_NUMBER: _ClassVar[int]
    binding: _cache_pb2.Binding
    follower: int
    described: _containers.RepeatedCompositeFieldContainer[Descriptions]
    def __init__(self, binding: _Optional[_Union[_cache_pb2.Binding, _Mapping]] = ..., follower: _Optional[int] = ..., described: _Optional[_Iterable[_Union[Descriptions, _Mapping]]] = ...) -> None: ...

class FollowChunksResponse(_message.Message):
    __slots__ = ("follower", "changes", "has_more", "epoch_retired", "namespace_keys")
    FOLLOWER_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_KEYS_FIELD_NUMBER: _ClassVar[int]
    follower: int
    changes: _containers.RepeatedCompositeFieldContainer[ListedChunk]
    has_more: bool
    epoch_retired: bool
    namespace_keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, follower: _Optional[int] = ..., changes: _Optional[_Iterable[_Union[ListedChunk, _Mapping]]] = ..., has_more: bool = ..., epoch_retired: bool = ..., namespace_keys: _Optional[_Iterable[bytes]] = ...) -> None: ...
