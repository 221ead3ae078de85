from kvtier.wire.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ChainRecord(_message.Message):
    __slots__ = ("namespace", "tokens", "tail", "proof", "tail_tokens", "snapshots")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TAIL_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    TAIL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    namespace: bytes
    tokens: int
    tail: bytes
    proof: bytes
    tail_tokens: int
    snapshots: _containers.RepeatedCompositeFieldContainer[SnapshotRecord]
    def __init__(self, namespace: _Optional[bytes] = ..., tokens: _Optional[int] = ..., tail: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., tail_tokens: _Optional[int] = ..., snapshots: _Optional[_Iterable[_Union[SnapshotRecord, _Mapping]]] = ...) -> None: ...

class SnapshotRecord(_message.Message):
    __slots__ = ("position", "key")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    position: int
    key: bytes
    def __init__(self, position: _Optional[int] = ..., key: _Optional[bytes] = ...) -> None: ...

class SessionRecord(_message.Message):
    __slots__ = ("tenant", "id", "version", "tokenizer", "tokens", "chains", "created_at", "used_at", "size_bytes", "replica", "priority", "kv_ttl_seconds", "media")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    USED_AT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    KV_TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    id: str
    version: int
    tokenizer: str
    tokens: int
    chains: _containers.RepeatedCompositeFieldContainer[ChainRecord]
    created_at: float
    used_at: float
    size_bytes: int
    replica: ReplicaRecord
    priority: float
    kv_ttl_seconds: float
    media: int
    def __init__(self, tenant: _Optional[str] = ..., id: _Optional[str] = ..., version: _Optional[int] = ..., tokenizer: _Optional[str] = ..., tokens: _Optional[int] = ..., chains: _Optional[_Iterable[_Union[ChainRecord, _Mapping]]] = ..., created_at: _Optional[float] = ..., used_at: _Optional[float] = ..., size_bytes: _Optional[int] = ..., replica: _Optional[_Union[ReplicaRecord, _Mapping]] = ..., priority: _Optional[float] = ..., kv_ttl_seconds: _Optional[float] = ..., media: _Optional[int] = ...) -> None: ...

class StampsRecord(_message.Message):
    __slots__ = ("saved_at", "replaced_at", "metadata_at", "whole_at", "prefix_tokens")
    SAVED_AT_FIELD_NUMBER: _ClassVar[int]
    REPLACED_AT_FIELD_NUMBER: _ClassVar[int]
    METADATA_AT_FIELD_NUMBER: _ClassVar[int]
    WHOLE_AT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    saved_at: float
    replaced_at: float
    metadata_at: float
    whole_at: float
    prefix_tokens: int
    def __init__(self, saved_at: _Optional[float] = ..., replaced_at: _Optional[float] = ..., metadata_at: _Optional[float] = ..., whole_at: _Optional[float] = ..., prefix_tokens: _Optional[int] = ...) -> None: ...

class ReplicaRecord(_message.Message):
    __slots__ = ("bucket", "etag", "life", "version", "tokenizer", "tokens", "metadata_hash", "used_at", "parts", "stamps", "unsent", "runs")
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    ETAG_FIELD_NUMBER: _ClassVar[int]
    LIFE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    METADATA_HASH_FIELD_NUMBER: _ClassVar[int]
    USED_AT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    UNSENT_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    bucket: str
    etag: str
    life: int
    version: int
    tokenizer: str
    tokens: int
    metadata_hash: bytes
    used_at: float
    parts: _containers.RepeatedCompositeFieldContainer[PartRecord]
    stamps: StampsRecord
    unsent: StampsRecord
    runs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, bucket: _Optional[str] = ..., etag: _Optional[str] = ..., life: _Optional[int] = ..., version: _Optional[int] = ..., tokenizer: _Optional[str] = ..., tokens: _Optional[int] = ..., metadata_hash: _Optional[bytes] = ..., used_at: _Optional[float] = ..., parts: _Optional[_Iterable[_Union[PartRecord, _Mapping]]] = ..., stamps: _Optional[_Union[StampsRecord, _Mapping]] = ..., unsent: _Optional[_Union[StampsRecord, _Mapping]] = ..., runs: _Optional[_Iterable[int]] = ...) -> None: ...

class DeletionRecord(_message.Message):
    __slots__ = ("tenant", "id", "life", "deleted_at", "is_expiry", "digest")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LIFE_FIELD_NUMBER: _ClassVar[int]
    DELETED_AT_FIELD_NUMBER: _ClassVar[int]
    IS_EXPIRY_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    id: str
    life: int
    deleted_at: float
    is_expiry: bool
    digest: bytes
    def __init__(self, tenant: _Optional[str] = ..., id: _Optional[str] = ..., life: _Optional[int] = ..., deleted_at: _Optional[float] = ..., is_expiry: bool = ..., digest: _Optional[bytes] = ...) -> None: ...

class BucketStateRecord(_message.Message):
    __slots__ = ("bucket", "writer", "next_notice", "next_number", "must_recheck", "deletes_read_at", "epochs_read_at", "clock_ahead_seconds")
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    NEXT_NOTICE_FIELD_NUMBER: _ClassVar[int]
    NEXT_NUMBER_FIELD_NUMBER: _ClassVar[int]
    MUST_RECHECK_FIELD_NUMBER: _ClassVar[int]
    DELETES_READ_AT_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_READ_AT_FIELD_NUMBER: _ClassVar[int]
    CLOCK_AHEAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    bucket: str
    writer: int
    next_notice: int
    next_number: int
    must_recheck: bool
    deletes_read_at: float
    epochs_read_at: float
    clock_ahead_seconds: float
    def __init__(self, bucket: _Optional[str] = ..., writer: _Optional[int] = ..., next_notice: _Optional[int] = ..., next_number: _Optional[int] = ..., must_recheck: bool = ..., deletes_read_at: _Optional[float] = ..., epochs_read_at: _Optional[float] = ..., clock_ahead_seconds: _Optional[float] = ...) -> None: ...

class AttachmentsRecord(_message.Message):
    __slots__ = ("media", "metadata")
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    media: _containers.RepeatedCompositeFieldContainer[_model_pb2.Media]
    metadata: bytes
    def __init__(self, media: _Optional[_Iterable[_Union[_model_pb2.Media, _Mapping]]] = ..., metadata: _Optional[bytes] = ...) -> None: ...

class NamespaceRecord(_message.Message):
    __slots__ = ("tenant", "spec", "epoch")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    spec: _model_pb2.ModelSpec
    epoch: int
    def __init__(self, tenant: _Optional[str] = ..., spec: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class EpochRecord(_message.Message):
    __slots__ = ("model", "epoch", "is_shared", "replaces")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    IS_SHARED_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    model: str
    epoch: int
    is_shared: bool
    replaces: int
    def __init__(self, model: _Optional[str] = ..., epoch: _Optional[int] = ..., is_shared: bool = ..., replaces: _Optional[int] = ...) -> None: ...

class PartRecord(_message.Message):
    __slots__ = ("sha256", "name", "inline")
    SHA256_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INLINE_FIELD_NUMBER: _ClassVar[int]
    sha256: bytes
    name: str
    inline: bytes
    def __init__(self, sha256: _Optional[bytes] = ..., name: _Optional[str] = ..., inline: _Optional[bytes] = ...) -> None: ...

class HeadRecord(_message.Message):
    __slots__ = ("tenant", "id", "life", "writer", "deleted", "version", "tokenizer", "parts", "chains", "namespaces", "created_at", "changed_at", "is_expiry", "priority", "kv_ttl_seconds", "tokens", "stamps", "deleted_at", "history_ttl_seconds", "run", "is_awaited")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LIFE_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACES_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    CHANGED_AT_FIELD_NUMBER: _ClassVar[int]
    IS_EXPIRY_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    KV_TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    DELETED_AT_FIELD_NUMBER: _ClassVar[int]
    HISTORY_TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    IS_AWAITED_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    id: str
    life: int
    writer: int
    deleted: bool
    version: int
    tokenizer: str
    parts: _containers.RepeatedCompositeFieldContainer[PartRecord]
    chains: _containers.RepeatedCompositeFieldContainer[ChainRecord]
    namespaces: _containers.RepeatedCompositeFieldContainer[NamespaceRecord]
    created_at: float
    changed_at: float
    is_expiry: bool
    priority: float
    kv_ttl_seconds: float
    tokens: int
    stamps: StampsRecord
    deleted_at: float
    history_ttl_seconds: float
    run: int
    is_awaited: bool
    def __init__(self, tenant: _Optional[str] = ..., id: _Optional[str] = ..., life: _Optional[int] = ..., writer: _Optional[int] = ..., deleted: bool = ..., version: _Optional[int] = ..., tokenizer: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[PartRecord, _Mapping]]] = ..., chains: _Optional[_Iterable[_Union[ChainRecord, _Mapping]]] = ..., namespaces: _Optional[_Iterable[_Union[NamespaceRecord, _Mapping]]] = ..., created_at: _Optional[float] = ..., changed_at: _Optional[float] = ..., is_expiry: bool = ..., priority: _Optional[float] = ..., kv_ttl_seconds: _Optional[float] = ..., tokens: _Optional[int] = ..., stamps: _Optional[_Union[StampsRecord, _Mapping]] = ..., deleted_at: _Optional[float] = ..., history_ttl_seconds: _Optional[float] = ..., run: _Optional[int] = ..., is_awaited: bool = ...) -> None: ...

class NoticeRecord(_message.Message):
    __slots__ = ("deletions", "number", "digests")
    DELETIONS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    deletions: _containers.RepeatedCompositeFieldContainer[DeletionRecord]
    number: int
    digests: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, deletions: _Optional[_Iterable[_Union[DeletionRecord, _Mapping]]] = ..., number: _Optional[int] = ..., digests: _Optional[_Iterable[bytes]] = ...) -> None: ...

class EpochsRecord(_message.Message):
    __slots__ = ("epochs",)
    class EpochsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    epochs: _containers.ScalarMap[str, int]
    def __init__(self, epochs: _Optional[_Mapping[str, int]] = ...) -> None: ...
