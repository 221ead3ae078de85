from kvtier.wire.v1 import backup_pb2 as _backup_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TierStatus(_message.Message):
    __slots__ = ("used_bytes", "capacity_bytes", "chunks", "pending_writes", "note", "write_budget", "drives", "memory", "snapshot_bytes")
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    PENDING_WRITES_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    WRITE_BUDGET_FIELD_NUMBER: _ClassVar[int]
    DRIVES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_BYTES_FIELD_NUMBER: _ClassVar[int]
    used_bytes: int
    capacity_bytes: int
    chunks: int
    pending_writes: int
    note: str
    write_budget: WriteBudgetStatus
    drives: _containers.RepeatedCompositeFieldContainer[DriveStatus]
    memory: HostMemoryStatus
    snapshot_bytes: int
    def __init__(self, used_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ..., chunks: _Optional[int] = ..., pending_writes: _Optional[int] = ..., note: _Optional[str] = ..., write_budget: _Optional[_Union[WriteBudgetStatus, _Mapping]] = ..., drives: _Optional[_Iterable[_Union[DriveStatus, _Mapping]]] = ..., memory: _Optional[_Union[HostMemoryStatus, _Mapping]] = ..., snapshot_bytes: _Optional[int] = ...) -> None: ...

class HostMemoryStatus(_message.Message):
    __slots__ = ("unready_bytes", "huge_page_bytes", "is_hugetlb", "numa_nodes", "unbound_bytes", "is_policy_forbidden")
    UNREADY_BYTES_FIELD_NUMBER: _ClassVar[int]
    HUGE_PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_HUGETLB_FIELD_NUMBER: _ClassVar[int]
    NUMA_NODES_FIELD_NUMBER: _ClassVar[int]
    UNBOUND_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_POLICY_FORBIDDEN_FIELD_NUMBER: _ClassVar[int]
    unready_bytes: int
    huge_page_bytes: int
    is_hugetlb: bool
    numa_nodes: _containers.RepeatedCompositeFieldContainer[NumaNodeStatus]
    unbound_bytes: int
    is_policy_forbidden: bool
    def __init__(self, unready_bytes: _Optional[int] = ..., huge_page_bytes: _Optional[int] = ..., is_hugetlb: bool = ..., numa_nodes: _Optional[_Iterable[_Union[NumaNodeStatus, _Mapping]]] = ..., unbound_bytes: _Optional[int] = ..., is_policy_forbidden: bool = ...) -> None: ...

class NumaNodeStatus(_message.Message):
    __slots__ = ("node", "used_bytes", "capacity_bytes", "misplaced_bytes", "saved_bytes", "restored_bytes", "crossed_saved_bytes", "crossed_restored_bytes")
    NODE_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MISPLACED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SAVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESTORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CROSSED_SAVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CROSSED_RESTORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    node: int
    used_bytes: int
    capacity_bytes: int
    misplaced_bytes: int
    saved_bytes: int
    restored_bytes: int
    crossed_saved_bytes: int
    crossed_restored_bytes: int
    def __init__(self, node: _Optional[int] = ..., used_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ..., misplaced_bytes: _Optional[int] = ..., saved_bytes: _Optional[int] = ..., restored_bytes: _Optional[int] = ..., crossed_saved_bytes: _Optional[int] = ..., crossed_restored_bytes: _Optional[int] = ...) -> None: ...

class DriveStatus(_message.Message):
    __slots__ = ("path", "state", "note", "chunks", "used_bytes", "capacity_bytes")
    PATH_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    path: str
    state: str
    note: str
    chunks: int
    used_bytes: int
    capacity_bytes: int
    def __init__(self, path: _Optional[str] = ..., state: _Optional[str] = ..., note: _Optional[str] = ..., chunks: _Optional[int] = ..., used_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ...) -> None: ...

class WriteBudgetStatus(_message.Message):
    __slots__ = ("bytes_per_day", "burst_bytes", "left_bytes")
    BYTES_PER_DAY_FIELD_NUMBER: _ClassVar[int]
    BURST_BYTES_FIELD_NUMBER: _ClassVar[int]
    LEFT_BYTES_FIELD_NUMBER: _ClassVar[int]
    bytes_per_day: int
    burst_bytes: int
    left_bytes: int
    def __init__(self, bytes_per_day: _Optional[int] = ..., burst_bytes: _Optional[int] = ..., left_bytes: _Optional[int] = ...) -> None: ...

class HistoryStatus(_message.Message):
    __slots__ = ("sessions", "used_bytes", "capacity_bytes", "s3_pending", "s3_lag_seconds", "note", "replaced_bytes")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    S3_PENDING_FIELD_NUMBER: _ClassVar[int]
    S3_LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    REPLACED_BYTES_FIELD_NUMBER: _ClassVar[int]
    sessions: int
    used_bytes: int
    capacity_bytes: int
    s3_pending: int
    s3_lag_seconds: float
    note: str
    replaced_bytes: int
    def __init__(self, sessions: _Optional[int] = ..., used_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ..., s3_pending: _Optional[int] = ..., s3_lag_seconds: _Optional[float] = ..., note: _Optional[str] = ..., replaced_bytes: _Optional[int] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("version", "pid", "uptime_seconds", "tiers", "history", "leases", "leased_bytes", "connections", "chunks", "counters", "policy", "fallbacks", "ring_bytes")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierStatus
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierStatus, _Mapping]] = ...) -> None: ...
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    LEASED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONNECTIONS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    RING_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: str
    pid: int
    uptime_seconds: float
    tiers: _containers.MessageMap[str, TierStatus]
    history: HistoryStatus
    leases: int
    leased_bytes: int
    connections: int
    chunks: int
    counters: _containers.ScalarMap[str, int]
    policy: str
    fallbacks: _containers.RepeatedScalarFieldContainer[str]
    ring_bytes: int
    def __init__(self, version: _Optional[str] = ..., pid: _Optional[int] = ..., uptime_seconds: _Optional[float] = ..., tiers: _Optional[_Mapping[str, TierStatus]] = ..., history: _Optional[_Union[HistoryStatus, _Mapping]] = ..., leases: _Optional[int] = ..., leased_bytes: _Optional[int] = ..., connections: _Optional[int] = ..., chunks: _Optional[int] = ..., counters: _Optional[_Mapping[str, int]] = ..., policy: _Optional[str] = ..., fallbacks: _Optional[_Iterable[str]] = ..., ring_bytes: _Optional[int] = ...) -> None: ...

class ListSessionsRequest(_message.Message):
    __slots__ = ("tenant", "prefix", "model", "idle_seconds", "page_size", "page_token", "user")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    prefix: str
    model: str
    idle_seconds: float
    page_size: int
    page_token: str
    user: str
    def __init__(self, tenant: _Optional[str] = ..., prefix: _Optional[str] = ..., model: _Optional[str] = ..., idle_seconds: _Optional[float] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class SessionSummary(_message.Message):
    __slots__ = ("id", "tenant", "version", "tokens", "tokenizer", "models", "created_at", "used_at", "snapshots")
    ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    USED_AT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    tenant: str
    version: int
    tokens: int
    tokenizer: str
    models: _containers.RepeatedScalarFieldContainer[str]
    created_at: float
    used_at: float
    snapshots: int
    def __init__(self, id: _Optional[str] = ..., tenant: _Optional[str] = ..., version: _Optional[int] = ..., tokens: _Optional[int] = ..., tokenizer: _Optional[str] = ..., models: _Optional[_Iterable[str]] = ..., created_at: _Optional[float] = ..., used_at: _Optional[float] = ..., snapshots: _Optional[int] = ...) -> None: ...

class ListSessionsResponse(_message.Message):
    __slots__ = ("sessions", "next_page_token")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    sessions: _containers.RepeatedCompositeFieldContainer[SessionSummary]
    next_page_token: str
    def __init__(self, sessions: _Optional[_Iterable[_Union[SessionSummary, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class ShowSessionRequest(_message.Message):
    __slots__ = ("tenant", "session")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("position", "size_bytes", "tiers", "lacks_attention", "reason", "spared_seconds")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    LACKS_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SPARED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    position: int
    size_bytes: int
    tiers: _containers.RepeatedScalarFieldContainer[str]
    lacks_attention: bool
    reason: str
    spared_seconds: float
    def __init__(self, position: _Optional[int] = ..., size_bytes: _Optional[int] = ..., tiers: _Optional[_Iterable[str]] = ..., lacks_attention: bool = ..., reason: _Optional[str] = ..., spared_seconds: _Optional[float] = ...) -> None: ...

class SessionKv(_message.Message):
    __slots__ = ("model", "rank", "namespace", "tokens", "size_bytes", "tiers", "stripes", "snapshots")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    STRIPES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    rank: int
    namespace: str
    tokens: int
    size_bytes: int
    tiers: _containers.ScalarMap[str, int]
    stripes: int
    snapshots: _containers.RepeatedCompositeFieldContainer[Snapshot]
    def __init__(self, model: _Optional[str] = ..., rank: _Optional[int] = ..., namespace: _Optional[str] = ..., tokens: _Optional[int] = ..., size_bytes: _Optional[int] = ..., tiers: _Optional[_Mapping[str, int]] = ..., stripes: _Optional[int] = ..., snapshots: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ...) -> None: ...

class SessionDetail(_message.Message):
    __slots__ = ("session", "kv", "media", "metadata_bytes", "branches", "replaced")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    METADATA_BYTES_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    session: SessionSummary
    kv: _containers.RepeatedCompositeFieldContainer[SessionKv]
    media: int
    metadata_bytes: int
    branches: int
    replaced: int
    def __init__(self, session: _Optional[_Union[SessionSummary, _Mapping]] = ..., kv: _Optional[_Iterable[_Union[SessionKv, _Mapping]]] = ..., media: _Optional[int] = ..., metadata_bytes: _Optional[int] = ..., branches: _Optional[int] = ..., replaced: _Optional[int] = ...) -> None: ...

class ExplainSessionRequest(_message.Message):
    __slots__ = ("tenant", "session")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("tier", "action", "in_seconds", "reason")
    TIER_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    IN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    tier: str
    action: str
    in_seconds: float
    reason: str
    def __init__(self, tier: _Optional[str] = ..., action: _Optional[str] = ..., in_seconds: _Optional[float] = ..., reason: _Optional[str] = ...) -> None: ...

class ReturnChance(_message.Message):
    __slots__ = ("within_seconds", "chance")
    WITHIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHANCE_FIELD_NUMBER: _ClassVar[int]
    within_seconds: float
    chance: float
    def __init__(self, within_seconds: _Optional[float] = ..., chance: _Optional[float] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("model", "rank", "tiers", "returns", "restore_seconds", "prefill_source", "steps", "measured_prefill_seconds", "snapshots", "tokens")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class RestoreSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SOURCE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MEASURED_PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    model: str
    rank: int
    tiers: _containers.ScalarMap[str, int]
    returns: _containers.RepeatedCompositeFieldContainer[ReturnChance]
    restore_seconds: _containers.ScalarMap[str, float]
    prefill_source: str
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    measured_prefill_seconds: float
    snapshots: _containers.RepeatedCompositeFieldContainer[Snapshot]
    tokens: int
    def __init__(self, model: _Optional[str] = ..., rank: _Optional[int] = ..., tiers: _Optional[_Mapping[str, int]] = ..., returns: _Optional[_Iterable[_Union[ReturnChance, _Mapping]]] = ..., restore_seconds: _Optional[_Mapping[str, float]] = ..., prefill_source: _Optional[str] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., measured_prefill_seconds: _Optional[float] = ..., snapshots: _Optional[_Iterable[_Union[Snapshot, _Mapping]]] = ..., tokens: _Optional[int] = ...) -> None: ...

class ExplainSessionResponse(_message.Message):
    __slots__ = ("session", "policy", "kv")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    session: SessionSummary
    policy: str
    kv: _containers.RepeatedCompositeFieldContainer[Explanation]
    def __init__(self, session: _Optional[_Union[SessionSummary, _Mapping]] = ..., policy: _Optional[str] = ..., kv: _Optional[_Iterable[_Union[Explanation, _Mapping]]] = ...) -> None: ...

class MoveSessionRequest(_message.Message):
    __slots__ = ("tenant", "session", "tier")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    tier: str
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ..., tier: _Optional[str] = ...) -> None: ...

class ForgetSessionRequest(_message.Message):
    __slots__ = ("tenant", "session", "history")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    history: bool
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ..., history: bool = ...) -> None: ...

class ForgetSessionResponse(_message.Message):
    __slots__ = ("existed",)
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    existed: bool
    def __init__(self, existed: bool = ...) -> None: ...

class ListReplacedRequest(_message.Message):
    __slots__ = ("tenant", "session")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ...) -> None: ...

class ReplacedHistory(_message.Message):
    __slots__ = ("version", "tokenizer", "tokens", "lost_tokens", "replaced_at", "expires_at")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPLACED_AT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    version: int
    tokenizer: str
    tokens: int
    lost_tokens: int
    replaced_at: float
    expires_at: float
    def __init__(self, version: _Optional[int] = ..., tokenizer: _Optional[str] = ..., tokens: _Optional[int] = ..., lost_tokens: _Optional[int] = ..., replaced_at: _Optional[float] = ..., expires_at: _Optional[float] = ...) -> None: ...

class ListReplacedResponse(_message.Message):
    __slots__ = ("session", "histories")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    HISTORIES_FIELD_NUMBER: _ClassVar[int]
    session: SessionSummary
    histories: _containers.RepeatedCompositeFieldContainer[ReplacedHistory]
    def __init__(self, session: _Optional[_Union[SessionSummary, _Mapping]] = ..., histories: _Optional[_Iterable[_Union[ReplacedHistory, _Mapping]]] = ...) -> None: ...

class ReadReplacedRequest(_message.Message):
    __slots__ = ("tenant", "session", "version")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    version: int
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class ReadReplacedResponse(_message.Message):
    __slots__ = ("history",)
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    history: _backup_pb2.StoredHistory
    def __init__(self, history: _Optional[_Union[_backup_pb2.StoredHistory, _Mapping]] = ...) -> None: ...

class RecoverReplacedRequest(_message.Message):
    __slots__ = ("tenant", "session", "version")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    version: int
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class RecoverReplacedResponse(_message.Message):
    __slots__ = ("session", "previous_version", "is_previous_kept")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_PREVIOUS_KEPT_FIELD_NUMBER: _ClassVar[int]
    session: SessionSummary
    previous_version: int
    is_previous_kept: bool
    def __init__(self, session: _Optional[_Union[SessionSummary, _Mapping]] = ..., previous_version: _Optional[int] = ..., is_previous_kept: bool = ...) -> None: ...

class DeleteSessionsRequest(_message.Message):
    __slots__ = ("tenant", "prefix", "all", "user", "dry_run", "page_token")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    prefix: str
    all: bool
    user: str
    dry_run: bool
    page_token: str
    def __init__(self, tenant: _Optional[str] = ..., prefix: _Optional[str] = ..., all: bool = ..., user: _Optional[str] = ..., dry_run: bool = ..., page_token: _Optional[str] = ...) -> None: ...

class DeleteSessionsResponse(_message.Message):
    __slots__ = ("ids", "next_page_token", "searched", "tenant", "problems")
    IDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SEARCHED_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    next_page_token: str
    searched: int
    tenant: str
    problems: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., next_page_token: _Optional[str] = ..., searched: _Optional[int] = ..., tenant: _Optional[str] = ..., problems: _Optional[_Iterable[str]] = ...) -> None: ...

class DropTenantRequest(_message.Message):
    __slots__ = ("tenant", "dry_run")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    dry_run: bool
    def __init__(self, tenant: _Optional[str] = ..., dry_run: bool = ...) -> None: ...

class DropTenantResponse(_message.Message):
    __slots__ = ("chunks",)
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    chunks: int
    def __init__(self, chunks: _Optional[int] = ...) -> None: ...

class InvalidateRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class InvalidateResponse(_message.Message):
    __slots__ = ("chunks", "known", "s3_pending")
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    S3_PENDING_FIELD_NUMBER: _ClassVar[int]
    chunks: int
    known: bool
    s3_pending: bool
    def __init__(self, chunks: _Optional[int] = ..., known: bool = ..., s3_pending: bool = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class VerifyRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ("sessions", "chunks", "problem_count", "problems", "skipped")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_COUNT_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    sessions: int
    chunks: int
    problem_count: int
    problems: _containers.RepeatedScalarFieldContainer[str]
    skipped: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sessions: _Optional[int] = ..., chunks: _Optional[int] = ..., problem_count: _Optional[int] = ..., problems: _Optional[_Iterable[str]] = ..., skipped: _Optional[_Iterable[str]] = ...) -> None: ...

class VerifyWithProgressRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class VerifyWithProgressResponse(_message.Message):
    __slots__ = ("sessions", "chunks", "read_bytes", "total_sessions", "total_chunks", "result")
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    sessions: int
    chunks: int
    read_bytes: int
    total_sessions: int
    total_chunks: int
    result: VerifyResponse
    def __init__(self, sessions: _Optional[int] = ..., chunks: _Optional[int] = ..., read_bytes: _Optional[int] = ..., total_sessions: _Optional[int] = ..., total_chunks: _Optional[int] = ..., result: _Optional[_Union[VerifyResponse, _Mapping]] = ...) -> None: ...

class ExportHistoriesRequest(_message.Message):
    __slots__ = ("page_token", "local_only")
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOCAL_ONLY_FIELD_NUMBER: _ClassVar[int]
    page_token: str
    local_only: bool
    def __init__(self, page_token: _Optional[str] = ..., local_only: bool = ...) -> None: ...

class ExportHistoriesResponse(_message.Message):
    __slots__ = ("histories", "problems", "next_page_token")
    HISTORIES_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    histories: _containers.RepeatedCompositeFieldContainer[_backup_pb2.StoredHistory]
    problems: _containers.RepeatedScalarFieldContainer[str]
    next_page_token: str
    def __init__(self, histories: _Optional[_Iterable[_Union[_backup_pb2.StoredHistory, _Mapping]]] = ..., problems: _Optional[_Iterable[str]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class ImportHistoriesRequest(_message.Message):
    __slots__ = ("histories", "replace")
    HISTORIES_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    histories: _containers.RepeatedCompositeFieldContainer[_backup_pb2.StoredHistory]
    replace: bool
    def __init__(self, histories: _Optional[_Iterable[_Union[_backup_pb2.StoredHistory, _Mapping]]] = ..., replace: bool = ...) -> None: ...

class LeftHistory(_message.Message):
    __slots__ = ("tenant", "id", "reason")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    id: str
    reason: str
    def __init__(self, tenant: _Optional[str] = ..., id: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class ImportHistoriesResponse(_message.Message):
    __slots__ = ("imported", "unchanged", "conflicts", "left")
    IMPORTED_FIELD_NUMBER: _ClassVar[int]
    UNCHANGED_FIELD_NUMBER: _ClassVar[int]
    CONFLICTS_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    imported: int
    unchanged: int
    conflicts: _containers.RepeatedScalarFieldContainer[str]
    left: _containers.RepeatedCompositeFieldContainer[LeftHistory]
    def __init__(self, imported: _Optional[int] = ..., unchanged: _Optional[int] = ..., conflicts: _Optional[_Iterable[str]] = ..., left: _Optional[_Iterable[_Union[LeftHistory, _Mapping]]] = ...) -> None: ...
