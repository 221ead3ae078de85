from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LedgerRecord(_message.Message):
    __slots__ = ("ranges", "grants")
    class GrantsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: GrantRecord
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[GrantRecord, _Mapping]] = ...) -> None: ...
    RANGES_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    ranges: _containers.RepeatedCompositeFieldContainer[RangeRecord]
    grants: _containers.MessageMap[int, GrantRecord]
    def __init__(self, ranges: _Optional[_Iterable[_Union[RangeRecord, _Mapping]]] = ..., grants: _Optional[_Mapping[int, GrantRecord]] = ...) -> None: ...

class RangeRecord(_message.Message):
    __slots__ = ("first", "serial", "listed_at", "listed_chunks", "spans", "claimed_by", "claimed_at", "claim_seconds")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    LISTED_AT_FIELD_NUMBER: _ClassVar[int]
    LISTED_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_BY_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_AT_FIELD_NUMBER: _ClassVar[int]
    CLAIM_SECONDS_FIELD_NUMBER: _ClassVar[int]
    first: bytes
    serial: int
    listed_at: float
    listed_chunks: int
    spans: _containers.RepeatedCompositeFieldContainer[SpanRecord]
    claimed_by: int
    claimed_at: float
    claim_seconds: float
    def __init__(self, first: _Optional[bytes] = ..., serial: _Optional[int] = ..., listed_at: _Optional[float] = ..., listed_chunks: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[SpanRecord, _Mapping]]] = ..., claimed_by: _Optional[int] = ..., claimed_at: _Optional[float] = ..., claim_seconds: _Optional[float] = ...) -> None: ...

class SpanRecord(_message.Message):
    __slots__ = ("namespace", "listed_bytes", "used_at", "added_bytes")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    LISTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_AT_FIELD_NUMBER: _ClassVar[int]
    ADDED_BYTES_FIELD_NUMBER: _ClassVar[int]
    namespace: bytes
    listed_bytes: int
    used_at: _containers.RepeatedScalarFieldContainer[int]
    added_bytes: int
    def __init__(self, namespace: _Optional[bytes] = ..., listed_bytes: _Optional[int] = ..., used_at: _Optional[_Iterable[int]] = ..., added_bytes: _Optional[int] = ...) -> None: ...

class GrantRecord(_message.Message):
    __slots__ = ("size_bytes", "expires_at")
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    size_bytes: int
    expires_at: float
    def __init__(self, size_bytes: _Optional[int] = ..., expires_at: _Optional[float] = ...) -> None: ...

class SweepRecord(_message.Message):
    __slots__ = ("began_at", "position", "taken_by")
    BEGAN_AT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TAKEN_BY_FIELD_NUMBER: _ClassVar[int]
    began_at: float
    position: int
    taken_by: int
    def __init__(self, began_at: _Optional[float] = ..., position: _Optional[int] = ..., taken_by: _Optional[int] = ...) -> None: ...
