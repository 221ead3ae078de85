from kvtier.wire.v1 import cache_pb2 as _cache_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PageKeys(_message.Message):
    __slots__ = ("binding", "keys", "after", "pages_before")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    PAGES_BEFORE_FIELD_NUMBER: _ClassVar[int]
    binding: _cache_pb2.Binding
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    after: bytes
    pages_before: int
    def __init__(self, binding: _Optional[_Union[_cache_pb2.Binding, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., after: _Optional[bytes] = ..., pages_before: _Optional[int] = ...) -> None: ...

class FindPagesRequest(_message.Message):
    __slots__ = ("pages", "search_from")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FROM_FIELD_NUMBER: _ClassVar[int]
    pages: PageKeys
    search_from: int
    def __init__(self, pages: _Optional[_Union[PageKeys, _Mapping]] = ..., search_from: _Optional[int] = ...) -> None: ...

class FindPagesResponse(_message.Message):
    __slots__ = ("stored", "epoch_retired")
    STORED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    stored: _containers.RepeatedScalarFieldContainer[bool]
    epoch_retired: bool
    def __init__(self, stored: _Optional[_Iterable[bool]] = ..., epoch_retired: bool = ...) -> None: ...

class SavePagesRequest(_message.Message):
    __slots__ = ("pages", "lease", "numa_nodes")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    NUMA_NODES_FIELD_NUMBER: _ClassVar[int]
    pages: PageKeys
    lease: _cache_pb2.LeaseId
    numa_nodes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, pages: _Optional[_Union[PageKeys, _Mapping]] = ..., lease: _Optional[_Union[_cache_pb2.LeaseId, _Mapping]] = ..., numa_nodes: _Optional[_Iterable[int]] = ...) -> None: ...

class RestorePagesRequest(_message.Message):
    __slots__ = ("pages", "lease", "numa_nodes")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    NUMA_NODES_FIELD_NUMBER: _ClassVar[int]
    pages: PageKeys
    lease: _cache_pb2.LeaseId
    numa_nodes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, pages: _Optional[_Union[PageKeys, _Mapping]] = ..., lease: _Optional[_Union[_cache_pb2.LeaseId, _Mapping]] = ..., numa_nodes: _Optional[_Iterable[int]] = ...) -> None: ...

class PageLease(_message.Message):
    __slots__ = ("pages", "start", "window", "epoch_retired")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    pages: int
    start: int
    window: _cache_pb2.Window
    epoch_retired: bool
    def __init__(self, pages: _Optional[int] = ..., start: _Optional[int] = ..., window: _Optional[_Union[_cache_pb2.Window, _Mapping]] = ..., epoch_retired: bool = ...) -> None: ...

class RetirePagesRequest(_message.Message):
    __slots__ = ("binding",)
    BINDING_FIELD_NUMBER: _ClassVar[int]
    binding: _cache_pb2.Binding
    def __init__(self, binding: _Optional[_Union[_cache_pb2.Binding, _Mapping]] = ...) -> None: ...

class RetirePagesResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...
