from kvtier.wire.v1 import cache_pb2 as _cache_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JoinJob(_message.Message):
    __slots__ = ("lease", "name", "stripe", "readers", "save", "restore")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STRIPE_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    lease: int
    name: str
    stripe: int
    readers: int
    save: _cache_pb2.SaveRequest
    restore: _cache_pb2.RestoreRequest
    def __init__(self, lease: _Optional[int] = ..., name: _Optional[str] = ..., stripe: _Optional[int] = ..., readers: _Optional[int] = ..., save: _Optional[_Union[_cache_pb2.SaveRequest, _Mapping]] = ..., restore: _Optional[_Union[_cache_pb2.RestoreRequest, _Mapping]] = ...) -> None: ...

class AwaitWindow(_message.Message):
    __slots__ = ("lease", "window")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    lease: int
    window: int
    def __init__(self, lease: _Optional[int] = ..., window: _Optional[int] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("lease", "engine", "joins", "awaits")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    JOINS_FIELD_NUMBER: _ClassVar[int]
    AWAITS_FIELD_NUMBER: _ClassVar[int]
    lease: _cache_pb2.LeaseId
    engine: int
    joins: _containers.RepeatedCompositeFieldContainer[JoinJob]
    awaits: _containers.RepeatedCompositeFieldContainer[AwaitWindow]
    def __init__(self, lease: _Optional[_Union[_cache_pb2.LeaseId, _Mapping]] = ..., engine: _Optional[int] = ..., joins: _Optional[_Iterable[_Union[JoinJob, _Mapping]]] = ..., awaits: _Optional[_Iterable[_Union[AwaitWindow, _Mapping]]] = ...) -> None: ...

class JobAnswer(_message.Message):
    __slots__ = ("window", "lineage", "epoch_retired", "code", "error")
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    window: _cache_pb2.Window
    lineage: int
    epoch_retired: bool
    code: int
    error: str
    def __init__(self, window: _Optional[_Union[_cache_pb2.Window, _Mapping]] = ..., lineage: _Optional[int] = ..., epoch_retired: bool = ..., code: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ("leases", "answers", "finals")
    LEASES_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    FINALS_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedScalarFieldContainer[int]
    answers: _containers.RepeatedScalarFieldContainer[bytes]
    finals: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, leases: _Optional[_Iterable[int]] = ..., answers: _Optional[_Iterable[bytes]] = ..., finals: _Optional[_Iterable[int]] = ...) -> None: ...

class PlanRanksRequest(_message.Message):
    __slots__ = ("request", "bindings", "awaited", "wait_seconds")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    BINDINGS_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    request: _cache_pb2.PlanRestoreRequest
    bindings: _containers.RepeatedCompositeFieldContainer[_cache_pb2.Binding]
    awaited: int
    wait_seconds: float
    def __init__(self, request: _Optional[_Union[_cache_pb2.PlanRestoreRequest, _Mapping]] = ..., bindings: _Optional[_Iterable[_Union[_cache_pb2.Binding, _Mapping]]] = ..., awaited: _Optional[int] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class PlanRanksResponse(_message.Message):
    __slots__ = ("stored", "prefix", "epoch_retired", "snapshot_at")
    STORED_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_AT_FIELD_NUMBER: _ClassVar[int]
    stored: int
    prefix: int
    epoch_retired: bool
    snapshot_at: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, stored: _Optional[int] = ..., prefix: _Optional[int] = ..., epoch_retired: bool = ..., snapshot_at: _Optional[_Iterable[int]] = ...) -> None: ...
