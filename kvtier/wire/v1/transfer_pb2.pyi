from kvtier.wire.v1 import cache_pb2 as _cache_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ConnectRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ConnectResponse(_message.Message):
    __slots__ = ("connection", "bulk_port", "bulk_key", "offers_nixl")
    CONNECTION_FIELD_NUMBER: _ClassVar[int]
    BULK_PORT_FIELD_NUMBER: _ClassVar[int]
    BULK_KEY_FIELD_NUMBER: _ClassVar[int]
    OFFERS_NIXL_FIELD_NUMBER: _ClassVar[int]
    connection: int
    bulk_port: int
    bulk_key: bytes
    offers_nixl: bool
    def __init__(self, connection: _Optional[int] = ..., bulk_port: _Optional[int] = ..., bulk_key: _Optional[bytes] = ..., offers_nixl: bool = ...) -> None: ...

class DisconnectRequest(_message.Message):
    __slots__ = ("connection",)
    CONNECTION_FIELD_NUMBER: _ClassVar[int]
    connection: int
    def __init__(self, connection: _Optional[int] = ...) -> None: ...

class DisconnectResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("lease", "starts")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    lease: _cache_pb2.LeaseId
    starts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, lease: _Optional[_Union[_cache_pb2.LeaseId, _Mapping]] = ..., starts: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("lease", "starts", "data")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    lease: _cache_pb2.LeaseId
    starts: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, lease: _Optional[_Union[_cache_pb2.LeaseId, _Mapping]] = ..., starts: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class WriteResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetCallPortRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetCallPortResponse(_message.Message):
    __slots__ = ("port", "key")
    PORT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    port: int
    key: bytes
    def __init__(self, port: _Optional[int] = ..., key: _Optional[bytes] = ...) -> None: ...
