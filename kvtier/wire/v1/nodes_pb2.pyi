from kvtier.wire.v1 import cluster_pb2 as _cluster_pb2
from kvtier.wire.v1 import records_pb2 as _records_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FleetRecord(_message.Message):
    __slots__ = ("secret",)
    SECRET_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    def __init__(self, secret: _Optional[bytes] = ...) -> None: ...

class MemberRecord(_message.Message):
    __slots__ = ("node", "bulk_host", "bulk_port", "certificate")
    NODE_FIELD_NUMBER: _ClassVar[int]
    BULK_HOST_FIELD_NUMBER: _ClassVar[int]
    BULK_PORT_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    node: _cluster_pb2.Node
    bulk_host: str
    bulk_port: int
    certificate: bytes
    def __init__(self, node: _Optional[_Union[_cluster_pb2.Node, _Mapping]] = ..., bulk_host: _Optional[str] = ..., bulk_port: _Optional[int] = ..., certificate: _Optional[bytes] = ...) -> None: ...

class SessionName(_message.Message):
    __slots__ = ("tenant", "id")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    id: str
    def __init__(self, tenant: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("find", "read", "estimate", "take", "dropped", "deleted", "invalidated", "moved", "recall", "follow", "attach", "deleted_at")
    FIND_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    INVALIDATED_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    DELETED_AT_FIELD_NUMBER: _ClassVar[int]
    find: FindQuestion
    read: ReadQuestion
    estimate: SessionName
    take: TakeQuestion
    dropped: SessionName
    deleted: SessionName
    invalidated: bool
    moved: SessionName
    recall: FindQuestion
    follow: FollowQuestion
    attach: bytes
    deleted_at: float
    def __init__(self, find: _Optional[_Union[FindQuestion, _Mapping]] = ..., read: _Optional[_Union[ReadQuestion, _Mapping]] = ..., estimate: _Optional[_Union[SessionName, _Mapping]] = ..., take: _Optional[_Union[TakeQuestion, _Mapping]] = ..., dropped: _Optional[_Union[SessionName, _Mapping]] = ..., deleted: _Optional[_Union[SessionName, _Mapping]] = ..., invalidated: bool = ..., moved: _Optional[_Union[SessionName, _Mapping]] = ..., recall: _Optional[_Union[FindQuestion, _Mapping]] = ..., follow: _Optional[_Union[FollowQuestion, _Mapping]] = ..., attach: _Optional[bytes] = ..., deleted_at: _Optional[float] = ...) -> None: ...

class FollowQuestion(_message.Message):
    __slots__ = ("session", "parts")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    session: SessionName
    parts: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, session: _Optional[_Union[SessionName, _Mapping]] = ..., parts: _Optional[_Iterable[bytes]] = ...) -> None: ...

class FindQuestion(_message.Message):
    __slots__ = ("keys", "session", "namespace")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    session: SessionName
    namespace: bytes
    def __init__(self, keys: _Optional[bytes] = ..., session: _Optional[_Union[SessionName, _Mapping]] = ..., namespace: _Optional[bytes] = ...) -> None: ...

class ReadQuestion(_message.Message):
    __slots__ = ("key", "size_bytes", "by_nixl")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BY_NIXL_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    size_bytes: int
    by_nixl: bool
    def __init__(self, key: _Optional[bytes] = ..., size_bytes: _Optional[int] = ..., by_nixl: bool = ...) -> None: ...

class TakeQuestion(_message.Message):
    __slots__ = ("session", "giver", "idle_seconds")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    GIVER_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    session: SessionName
    giver: str
    idle_seconds: float
    def __init__(self, session: _Optional[_Union[SessionName, _Mapping]] = ..., giver: _Optional[str] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("refusal", "found", "chain", "size_bytes", "estimate", "parts", "by_nixl")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    CHAIN_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ESTIMATE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    BY_NIXL_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    found: bytes
    chain: _records_pb2.ChainRecord
    size_bytes: int
    estimate: Estimate
    parts: _containers.RepeatedScalarFieldContainer[bytes]
    by_nixl: bool
    def __init__(self, refusal: _Optional[str] = ..., found: _Optional[bytes] = ..., chain: _Optional[_Union[_records_pb2.ChainRecord, _Mapping]] = ..., size_bytes: _Optional[int] = ..., estimate: _Optional[_Union[Estimate, _Mapping]] = ..., parts: _Optional[_Iterable[bytes]] = ..., by_nixl: bool = ...) -> None: ...

class Estimate(_message.Message):
    __slots__ = ("version", "history_tokens", "saved_tokens", "held_tokens", "load_seconds", "token_bytes", "a", "b", "is_measured", "marks", "chunk_tokens", "state_bytes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HISTORY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAVED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HELD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    IS_MEASURED_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: int
    history_tokens: int
    saved_tokens: int
    held_tokens: int
    load_seconds: float
    token_bytes: float
    a: float
    b: float
    is_measured: bool
    marks: bytes
    chunk_tokens: int
    state_bytes: int
    def __init__(self, version: _Optional[int] = ..., history_tokens: _Optional[int] = ..., saved_tokens: _Optional[int] = ..., held_tokens: _Optional[int] = ..., load_seconds: _Optional[float] = ..., token_bytes: _Optional[float] = ..., a: _Optional[float] = ..., b: _Optional[float] = ..., is_measured: bool = ..., marks: _Optional[bytes] = ..., chunk_tokens: _Optional[int] = ..., state_bytes: _Optional[int] = ...) -> None: ...
