from kvtier.wire.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PieceRecord(_message.Message):
    __slots__ = ("start", "tokens", "ids")
    START_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    start: int
    tokens: int
    ids: bytes
    def __init__(self, start: _Optional[int] = ..., tokens: _Optional[int] = ..., ids: _Optional[bytes] = ...) -> None: ...

class ReplacedRecord(_message.Message):
    __slots__ = ("version", "replaced_at", "tokenizer", "tokens", "kept_tokens", "pieces", "kept_media", "media", "metadata", "checksum", "is_insisted", "sums_packed_media")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REPLACED_AT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    KEPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    KEPT_MEDIA_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    IS_INSISTED_FIELD_NUMBER: _ClassVar[int]
    SUMS_PACKED_MEDIA_FIELD_NUMBER: _ClassVar[int]
    version: int
    replaced_at: float
    tokenizer: str
    tokens: int
    kept_tokens: int
    pieces: _containers.RepeatedCompositeFieldContainer[PieceRecord]
    kept_media: int
    media: _containers.RepeatedCompositeFieldContainer[_model_pb2.Media]
    metadata: bytes
    checksum: int
    is_insisted: bool
    sums_packed_media: bool
    def __init__(self, version: _Optional[int] = ..., replaced_at: _Optional[float] = ..., tokenizer: _Optional[str] = ..., tokens: _Optional[int] = ..., kept_tokens: _Optional[int] = ..., pieces: _Optional[_Iterable[_Union[PieceRecord, _Mapping]]] = ..., kept_media: _Optional[int] = ..., media: _Optional[_Iterable[_Union[_model_pb2.Media, _Mapping]]] = ..., metadata: _Optional[bytes] = ..., checksum: _Optional[int] = ..., is_insisted: bool = ..., sums_packed_media: bool = ...) -> None: ...
