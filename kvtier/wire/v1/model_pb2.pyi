from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LayerGroup(_message.Message):
    __slots__ = ("layers", "kv_heads", "head_dim", "value_dim", "block_bytes")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    VALUE_DIM_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    layers: int
    kv_heads: int
    head_dim: int
    value_dim: int
    block_bytes: int
    def __init__(self, layers: _Optional[int] = ..., kv_heads: _Optional[int] = ..., head_dim: _Optional[int] = ..., value_dim: _Optional[int] = ..., block_bytes: _Optional[int] = ...) -> None: ...

class StateTensor(_message.Message):
    __slots__ = ("shape", "dtype")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...

class ModelSpec(_message.Message):
    __slots__ = ("name", "layers", "kv_heads", "head_dim", "dtype", "revision", "tokenizer", "adapter", "salt", "rank", "ranks", "groups", "layout", "block_tokens", "chunk_tokens", "lossy", "stripes", "state")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOSSY_FIELD_NUMBER: _ClassVar[int]
    STRIPES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    revision: str
    tokenizer: str
    adapter: str
    salt: str
    rank: int
    ranks: int
    groups: _containers.RepeatedCompositeFieldContainer[LayerGroup]
    layout: str
    block_tokens: int
    chunk_tokens: int
    lossy: str
    stripes: _containers.RepeatedScalarFieldContainer[int]
    state: _containers.RepeatedCompositeFieldContainer[StateTensor]
    def __init__(self, name: _Optional[str] = ..., layers: _Optional[int] = ..., kv_heads: _Optional[int] = ..., head_dim: _Optional[int] = ..., dtype: _Optional[str] = ..., revision: _Optional[str] = ..., tokenizer: _Optional[str] = ..., adapter: _Optional[str] = ..., salt: _Optional[str] = ..., rank: _Optional[int] = ..., ranks: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[LayerGroup, _Mapping]]] = ..., layout: _Optional[str] = ..., block_tokens: _Optional[int] = ..., chunk_tokens: _Optional[int] = ..., lossy: _Optional[str] = ..., stripes: _Optional[_Iterable[int]] = ..., state: _Optional[_Iterable[_Union[StateTensor, _Mapping]]] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("start", "end", "hash")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    HASH_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    hash: bytes
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., hash: _Optional[bytes] = ...) -> None: ...
