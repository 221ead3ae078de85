from kvtier.wire.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Binding(_message.Message):
    __slots__ = ("spec", "epoch", "tenant")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    spec: _model_pb2.ModelSpec
    epoch: int
    tenant: str
    def __init__(self, spec: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., epoch: _Optional[int] = ..., tenant: _Optional[str] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("ids", "media", "base_lineage", "base_tokens", "base_media")
    IDS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    BASE_LINEAGE_FIELD_NUMBER: _ClassVar[int]
    BASE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BASE_MEDIA_FIELD_NUMBER: _ClassVar[int]
    ids: bytes
    media: _containers.RepeatedCompositeFieldContainer[_model_pb2.Media]
    base_lineage: int
    base_tokens: int
    base_media: int
    def __init__(self, ids: _Optional[bytes] = ..., media: _Optional[_Iterable[_Union[_model_pb2.Media, _Mapping]]] = ..., base_lineage: _Optional[int] = ..., base_tokens: _Optional[int] = ..., base_media: _Optional[int] = ...) -> None: ...

class LeaseId(_message.Message):
    __slots__ = ("connection", "number")
    CONNECTION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    connection: int
    number: int
    def __init__(self, connection: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("start", "tokens", "first", "end", "runs", "tier", "on_gpu")
    START_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    ON_GPU_FIELD_NUMBER: _ClassVar[int]
    start: int
    tokens: int
    first: int
    end: int
    runs: _containers.RepeatedScalarFieldContainer[int]
    tier: str
    on_gpu: bool
    def __init__(self, start: _Optional[int] = ..., tokens: _Optional[int] = ..., first: _Optional[int] = ..., end: _Optional[int] = ..., runs: _Optional[_Iterable[int]] = ..., tier: _Optional[str] = ..., on_gpu: bool = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("slots", "last", "stored_tokens", "number")
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    STORED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    last: bool
    stored_tokens: int
    number: int
    def __init__(self, slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., last: bool = ..., stored_tokens: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class BindRequest(_message.Message):
    __slots__ = ("spec", "tenant")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    spec: _model_pb2.ModelSpec
    tenant: str
    def __init__(self, spec: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., tenant: _Optional[str] = ...) -> None: ...

class BindResponse(_message.Message):
    __slots__ = ("epoch", "namespace_key", "tenant", "may_name_tenants")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_KEY_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    MAY_NAME_TENANTS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    namespace_key: bytes
    tenant: str
    may_name_tenants: bool
    def __init__(self, epoch: _Optional[int] = ..., namespace_key: _Optional[bytes] = ..., tenant: _Optional[str] = ..., may_name_tenants: bool = ...) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ("binding", "session", "prompt", "kv_tokens", "lease", "if_version", "replace", "metadata", "needs_s3", "gpu", "hints", "is_layerwise", "kv_start", "is_interim", "turn_seconds", "sent_at", "numa_nodes", "keeps_history", "is_handoff", "bare_tokens", "state")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    IF_VERSION_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    NEEDS_S3_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    HINTS_FIELD_NUMBER: _ClassVar[int]
    IS_LAYERWISE_FIELD_NUMBER: _ClassVar[int]
    KV_START_FIELD_NUMBER: _ClassVar[int]
    IS_INTERIM_FIELD_NUMBER: _ClassVar[int]
    TURN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    NUMA_NODES_FIELD_NUMBER: _ClassVar[int]
    KEEPS_HISTORY_FIELD_NUMBER: _ClassVar[int]
    IS_HANDOFF_FIELD_NUMBER: _ClassVar[int]
    BARE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    binding: Binding
    session: str
    prompt: Prompt
    kv_tokens: int
    lease: LeaseId
    if_version: int
    replace: bool
    metadata: bytes
    needs_s3: bool
    gpu: Gpu
    hints: Hints
    is_layerwise: bool
    kv_start: int
    is_interim: bool
    turn_seconds: float
    sent_at: float
    numa_nodes: _containers.RepeatedScalarFieldContainer[int]
    keeps_history: bool
    is_handoff: bool
    bare_tokens: int
    state: Binding
    def __init__(self, binding: _Optional[_Union[Binding, _Mapping]] = ..., session: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., kv_tokens: _Optional[int] = ..., lease: _Optional[_Union[LeaseId, _Mapping]] = ..., if_version: _Optional[int] = ..., replace: bool = ..., metadata: _Optional[bytes] = ..., needs_s3: bool = ..., gpu: _Optional[_Union[Gpu, _Mapping]] = ..., hints: _Optional[_Union[Hints, _Mapping]] = ..., is_layerwise: bool = ..., kv_start: _Optional[int] = ..., is_interim: bool = ..., turn_seconds: _Optional[float] = ..., sent_at: _Optional[float] = ..., numa_nodes: _Optional[_Iterable[int]] = ..., keeps_history: bool = ..., is_handoff: bool = ..., bare_tokens: _Optional[int] = ..., state: _Optional[_Union[Binding, _Mapping]] = ...) -> None: ...

class Gpu(_message.Message):
    __slots__ = ("uuid", "has_pool")
    UUID_FIELD_NUMBER: _ClassVar[int]
    HAS_POOL_FIELD_NUMBER: _ClassVar[int]
    uuid: str
    has_pool: bool
    def __init__(self, uuid: _Optional[str] = ..., has_pool: bool = ...) -> None: ...

class Hints(_message.Message):
    __slots__ = ("output_tokens", "stop", "expected_return_seconds", "priority", "kv_ttl_seconds")
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_RETURN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    KV_TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    output_tokens: int
    stop: str
    expected_return_seconds: float
    priority: float
    kv_ttl_seconds: float
    def __init__(self, output_tokens: _Optional[int] = ..., stop: _Optional[str] = ..., expected_return_seconds: _Optional[float] = ..., priority: _Optional[float] = ..., kv_ttl_seconds: _Optional[float] = ...) -> None: ...

class SaveResponse(_message.Message):
    __slots__ = ("version", "lineage", "window", "epoch_retired", "advises_s3", "takes_base_media")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    ADVISES_S3_FIELD_NUMBER: _ClassVar[int]
    TAKES_BASE_MEDIA_FIELD_NUMBER: _ClassVar[int]
    version: int
    lineage: int
    window: Window
    epoch_retired: bool
    advises_s3: bool
    takes_base_media: bool
    def __init__(self, version: _Optional[int] = ..., lineage: _Optional[int] = ..., window: _Optional[_Union[Window, _Mapping]] = ..., epoch_retired: bool = ..., advises_s3: bool = ..., takes_base_media: bool = ...) -> None: ...

class AwaitS3Request(_message.Message):
    __slots__ = ("session", "version", "tenant")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    session: str
    version: int
    tenant: str
    def __init__(self, session: _Optional[str] = ..., version: _Optional[int] = ..., tenant: _Optional[str] = ...) -> None: ...

class AwaitS3Response(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RestoreRequest(_message.Message):
    __slots__ = ("binding", "session", "prompt", "start", "limit", "lease", "can_prefill", "gpu", "is_layerwise", "numa_nodes")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    CAN_PREFILL_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    IS_LAYERWISE_FIELD_NUMBER: _ClassVar[int]
    NUMA_NODES_FIELD_NUMBER: _ClassVar[int]
    binding: Binding
    session: str
    prompt: Prompt
    start: int
    limit: int
    lease: LeaseId
    can_prefill: bool
    gpu: Gpu
    is_layerwise: bool
    numa_nodes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, binding: _Optional[_Union[Binding, _Mapping]] = ..., session: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., start: _Optional[int] = ..., limit: _Optional[int] = ..., lease: _Optional[_Union[LeaseId, _Mapping]] = ..., can_prefill: bool = ..., gpu: _Optional[_Union[Gpu, _Mapping]] = ..., is_layerwise: bool = ..., numa_nodes: _Optional[_Iterable[int]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("first", "end", "tier", "is_slow", "seconds")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    IS_SLOW_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    first: int
    end: int
    tier: str
    is_slow: bool
    seconds: float
    def __init__(self, first: _Optional[int] = ..., end: _Optional[int] = ..., tier: _Optional[str] = ..., is_slow: bool = ..., seconds: _Optional[float] = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("spans", "patience_seconds", "a", "b")
    SPANS_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    A_FIELD_NUMBER: _ClassVar[int]
    B_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    patience_seconds: float
    a: float
    b: float
    def __init__(self, spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., patience_seconds: _Optional[float] = ..., a: _Optional[float] = ..., b: _Optional[float] = ...) -> None: ...

class RestoreResponse(_message.Message):
    __slots__ = ("version", "tokens", "window", "epoch_retired", "split")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    version: int
    tokens: int
    window: Window
    epoch_retired: bool
    split: Split
    def __init__(self, version: _Optional[int] = ..., tokens: _Optional[int] = ..., window: _Optional[_Union[Window, _Mapping]] = ..., epoch_retired: bool = ..., split: _Optional[_Union[Split, _Mapping]] = ...) -> None: ...

class AdvanceRequest(_message.Message):
    __slots__ = ("lease", "window", "computed")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    lease: LeaseId
    window: int
    computed: int
    def __init__(self, lease: _Optional[_Union[LeaseId, _Mapping]] = ..., window: _Optional[int] = ..., computed: _Optional[int] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: LeaseId
    def __init__(self, lease: _Optional[_Union[LeaseId, _Mapping]] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("binding", "session", "prompt")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    binding: Binding
    session: str
    prompt: Prompt
    def __init__(self, binding: _Optional[_Union[Binding, _Mapping]] = ..., session: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("tokens", "epoch_retired")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    epoch_retired: bool
    def __init__(self, tokens: _Optional[int] = ..., epoch_retired: bool = ...) -> None: ...

class GetHistoryRequest(_message.Message):
    __slots__ = ("session", "tokenizer", "tenant")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    session: str
    tokenizer: str
    tenant: str
    def __init__(self, session: _Optional[str] = ..., tokenizer: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class GetHistoryResponse(_message.Message):
    __slots__ = ("prompt", "version", "lineage", "tokenizer", "metadata", "takes_base_media")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    TAKES_BASE_MEDIA_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    version: int
    lineage: int
    tokenizer: str
    metadata: bytes
    takes_base_media: bool
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., version: _Optional[int] = ..., lineage: _Optional[int] = ..., tokenizer: _Optional[str] = ..., metadata: _Optional[bytes] = ..., takes_base_media: bool = ...) -> None: ...

class PrefetchRequest(_message.Message):
    __slots__ = ("binding", "session", "prompt", "gpu", "numa_nodes", "limit")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    NUMA_NODES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    binding: Binding
    session: str
    prompt: Prompt
    gpu: Gpu
    numa_nodes: _containers.RepeatedScalarFieldContainer[int]
    limit: int
    def __init__(self, binding: _Optional[_Union[Binding, _Mapping]] = ..., session: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., gpu: _Optional[_Union[Gpu, _Mapping]] = ..., numa_nodes: _Optional[_Iterable[int]] = ..., limit: _Optional[int] = ...) -> None: ...

class PrefetchResponse(_message.Message):
    __slots__ = ("tokens", "epoch_retired")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    epoch_retired: bool
    def __init__(self, tokens: _Optional[int] = ..., epoch_retired: bool = ...) -> None: ...

class ForgetRequest(_message.Message):
    __slots__ = ("session", "history", "tenant", "keeps_responses")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    KEEPS_RESPONSES_FIELD_NUMBER: _ClassVar[int]
    session: str
    history: bool
    tenant: str
    keeps_responses: bool
    def __init__(self, session: _Optional[str] = ..., history: bool = ..., tenant: _Optional[str] = ..., keeps_responses: bool = ...) -> None: ...

class ForgetResponse(_message.Message):
    __slots__ = ("existed",)
    EXISTED_FIELD_NUMBER: _ClassVar[int]
    existed: bool
    def __init__(self, existed: bool = ...) -> None: ...

class PlanRestoreRequest(_message.Message):
    __slots__ = ("binding", "session", "prompt", "start", "limit", "parts", "loads_next")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    LOADS_NEXT_FIELD_NUMBER: _ClassVar[int]
    binding: Binding
    session: str
    prompt: Prompt
    start: int
    limit: int
    parts: _containers.RepeatedCompositeFieldContainer[Binding]
    loads_next: bool
    def __init__(self, binding: _Optional[_Union[Binding, _Mapping]] = ..., session: _Optional[str] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., start: _Optional[int] = ..., limit: _Optional[int] = ..., parts: _Optional[_Iterable[_Union[Binding, _Mapping]]] = ..., loads_next: bool = ...) -> None: ...

class PlanRestoreResponse(_message.Message):
    __slots__ = ("stored", "prefix", "prefix_seconds", "load_seconds", "recompute_seconds", "split_seconds", "epoch_retired", "snapshot_at", "version")
    STORED_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PREFIX_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_RETIRED_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_AT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    stored: int
    prefix: int
    prefix_seconds: float
    load_seconds: float
    recompute_seconds: float
    split_seconds: float
    epoch_retired: bool
    snapshot_at: _containers.RepeatedScalarFieldContainer[int]
    version: int
    def __init__(self, stored: _Optional[int] = ..., prefix: _Optional[int] = ..., prefix_seconds: _Optional[float] = ..., load_seconds: _Optional[float] = ..., recompute_seconds: _Optional[float] = ..., split_seconds: _Optional[float] = ..., epoch_retired: bool = ..., snapshot_at: _Optional[_Iterable[int]] = ..., version: _Optional[int] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("start", "end", "seconds")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    seconds: float
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("binding", "worker", "prefills", "busy", "fallback")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    PREFILLS_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    binding: Binding
    worker: int
    prefills: _containers.RepeatedCompositeFieldContainer[Timing]
    busy: float
    fallback: str
    def __init__(self, binding: _Optional[_Union[Binding, _Mapping]] = ..., worker: _Optional[int] = ..., prefills: _Optional[_Iterable[_Union[Timing, _Mapping]]] = ..., busy: _Optional[float] = ..., fallback: _Optional[str] = ...) -> None: ...

class ReportResponse(_message.Message):
    __slots__ = ("daemon", "has_bucket")
    DAEMON_FIELD_NUMBER: _ClassVar[int]
    HAS_BUCKET_FIELD_NUMBER: _ClassVar[int]
    daemon: int
    has_bucket: bool
    def __init__(self, daemon: _Optional[int] = ..., has_bucket: bool = ...) -> None: ...

class GetGpuPoolsRequest(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: LeaseId
    def __init__(self, lease: _Optional[_Union[LeaseId, _Mapping]] = ...) -> None: ...

class GpuPool(_message.Message):
    __slots__ = ("uuid", "ipc_handle", "size_bytes")
    UUID_FIELD_NUMBER: _ClassVar[int]
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    uuid: str
    ipc_handle: bytes
    size_bytes: int
    def __init__(self, uuid: _Optional[str] = ..., ipc_handle: _Optional[bytes] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class GetGpuPoolsResponse(_message.Message):
    __slots__ = ("pools",)
    POOLS_FIELD_NUMBER: _ClassVar[int]
    pools: _containers.RepeatedCompositeFieldContainer[GpuPool]
    def __init__(self, pools: _Optional[_Iterable[_Union[GpuPool, _Mapping]]] = ...) -> None: ...
