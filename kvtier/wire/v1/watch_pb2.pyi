from kvtier.wire.v1 import admin_pb2 as _admin_pb2
from kvtier.wire.v1 import requests_pb2 as _requests_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetOverviewRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Latency(_message.Message):
    __slots__ = ("count", "p50_seconds", "p99_seconds")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    P50_SECONDS_FIELD_NUMBER: _ClassVar[int]
    P99_SECONDS_FIELD_NUMBER: _ClassVar[int]
    count: int
    p50_seconds: float
    p99_seconds: float
    def __init__(self, count: _Optional[int] = ..., p50_seconds: _Optional[float] = ..., p99_seconds: _Optional[float] = ...) -> None: ...

class RecentRestore(_message.Message):
    __slots__ = ("tenant", "session", "age_seconds", "requested_tokens", "tiers", "seconds", "is_snapshot")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    age_seconds: float
    requested_tokens: int
    tiers: _containers.ScalarMap[str, int]
    seconds: float
    is_snapshot: bool
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ..., age_seconds: _Optional[float] = ..., requested_tokens: _Optional[int] = ..., tiers: _Optional[_Mapping[str, int]] = ..., seconds: _Optional[float] = ..., is_snapshot: bool = ...) -> None: ...

class Overview(_message.Message):
    __slots__ = ("status", "degraded_tiers", "window_seconds", "rates", "latencies", "gauges", "restores", "requests")
    class RatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class LatenciesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Latency
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Latency, _Mapping]] = ...) -> None: ...
    class GaugesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STATUS_FIELD_NUMBER: _ClassVar[int]
    DEGRADED_TIERS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RATES_FIELD_NUMBER: _ClassVar[int]
    LATENCIES_FIELD_NUMBER: _ClassVar[int]
    GAUGES_FIELD_NUMBER: _ClassVar[int]
    RESTORES_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    status: _admin_pb2.Status
    degraded_tiers: _containers.RepeatedScalarFieldContainer[str]
    window_seconds: float
    rates: _containers.ScalarMap[str, float]
    latencies: _containers.MessageMap[str, Latency]
    gauges: _containers.ScalarMap[str, float]
    restores: _containers.RepeatedCompositeFieldContainer[RecentRestore]
    requests: _containers.RepeatedCompositeFieldContainer[_requests_pb2.RequestSummary]
    def __init__(self, status: _Optional[_Union[_admin_pb2.Status, _Mapping]] = ..., degraded_tiers: _Optional[_Iterable[str]] = ..., window_seconds: _Optional[float] = ..., rates: _Optional[_Mapping[str, float]] = ..., latencies: _Optional[_Mapping[str, Latency]] = ..., gauges: _Optional[_Mapping[str, float]] = ..., restores: _Optional[_Iterable[_Union[RecentRestore, _Mapping]]] = ..., requests: _Optional[_Iterable[_Union[_requests_pb2.RequestSummary, _Mapping]]] = ...) -> None: ...
