from kvtier.wire.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StoredHistory(_message.Message):
    __slots__ = ("tenant", "id", "version", "tokenizer", "ids", "media", "metadata", "created_at", "used_at", "is_branch", "branch_of")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    USED_AT_FIELD_NUMBER: _ClassVar[int]
    IS_BRANCH_FIELD_NUMBER: _ClassVar[int]
    BRANCH_OF_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    id: str
    version: int
    tokenizer: str
    ids: bytes
    media: _containers.RepeatedCompositeFieldContainer[_model_pb2.Media]
    metadata: bytes
    created_at: float
    used_at: float
    is_branch: bool
    branch_of: str
    def __init__(self, tenant: _Optional[str] = ..., id: _Optional[str] = ..., version: _Optional[int] = ..., tokenizer: _Optional[str] = ..., ids: _Optional[bytes] = ..., media: _Optional[_Iterable[_Union[_model_pb2.Media, _Mapping]]] = ..., metadata: _Optional[bytes] = ..., created_at: _Optional[float] = ..., used_at: _Optional[float] = ..., is_branch: bool = ..., branch_of: _Optional[str] = ...) -> None: ...
