from kvtier.wire.v1 import cache_pb2 as _cache_pb2
from kvtier.wire.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class KeyPart(_message.Message):
    __slots__ = ("name", "value", "field")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: str
    field: str
    def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...

class TierTokens(_message.Message):
    __slots__ = ("tier", "tokens")
    TIER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tier: str
    tokens: int
    def __init__(self, tier: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("request_id", "session", "age_seconds", "prompt_tokens", "engine_tokens", "connector_tokens", "tiers", "contact", "note", "stored_tokens", "is_declined", "prompt", "mark", "key_parts", "missing_pages", "summed")
    class Contact(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CONTACT_UNSPECIFIED: _ClassVar[Outcome.Contact]
        CONTACT_ANSWERED: _ClassVar[Outcome.Contact]
        CONTACT_OUTAGE: _ClassVar[Outcome.Contact]
        CONTACT_UNCACHED: _ClassVar[Outcome.Contact]
    CONTACT_UNSPECIFIED: Outcome.Contact
    CONTACT_ANSWERED: Outcome.Contact
    CONTACT_OUTAGE: Outcome.Contact
    CONTACT_UNCACHED: Outcome.Contact
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONNECTOR_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    CONTACT_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    STORED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IS_DECLINED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    KEY_PARTS_FIELD_NUMBER: _ClassVar[int]
    MISSING_PAGES_FIELD_NUMBER: _ClassVar[int]
    SUMMED_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    session: str
    age_seconds: float
    prompt_tokens: int
    engine_tokens: int
    connector_tokens: int
    tiers: _containers.RepeatedCompositeFieldContainer[TierTokens]
    contact: Outcome.Contact
    note: str
    stored_tokens: int
    is_declined: bool
    prompt: _cache_pb2.Prompt
    mark: int
    key_parts: _containers.RepeatedCompositeFieldContainer[KeyPart]
    missing_pages: _containers.RepeatedScalarFieldContainer[bytes]
    summed: int
    def __init__(self, request_id: _Optional[str] = ..., session: _Optional[str] = ..., age_seconds: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., engine_tokens: _Optional[int] = ..., connector_tokens: _Optional[int] = ..., tiers: _Optional[_Iterable[_Union[TierTokens, _Mapping]]] = ..., contact: _Optional[_Union[Outcome.Contact, str]] = ..., note: _Optional[str] = ..., stored_tokens: _Optional[int] = ..., is_declined: bool = ..., prompt: _Optional[_Union[_cache_pb2.Prompt, _Mapping]] = ..., mark: _Optional[int] = ..., key_parts: _Optional[_Iterable[_Union[KeyPart, _Mapping]]] = ..., missing_pages: _Optional[_Iterable[bytes]] = ..., summed: _Optional[int] = ...) -> None: ...

class OutcomeGroup(_message.Message):
    __slots__ = ("binding", "key_parts", "outcomes")
    BINDING_FIELD_NUMBER: _ClassVar[int]
    KEY_PARTS_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    binding: _cache_pb2.Binding
    key_parts: _containers.RepeatedCompositeFieldContainer[KeyPart]
    outcomes: _containers.RepeatedCompositeFieldContainer[Outcome]
    def __init__(self, binding: _Optional[_Union[_cache_pb2.Binding, _Mapping]] = ..., key_parts: _Optional[_Iterable[_Union[KeyPart, _Mapping]]] = ..., outcomes: _Optional[_Iterable[_Union[Outcome, _Mapping]]] = ...) -> None: ...

class ReportOutcomesRequest(_message.Message):
    __slots__ = ("reporter", "number", "groups", "sent_at")
    REPORTER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    reporter: int
    number: int
    groups: _containers.RepeatedCompositeFieldContainer[OutcomeGroup]
    sent_at: float
    def __init__(self, reporter: _Optional[int] = ..., number: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[OutcomeGroup, _Mapping]]] = ..., sent_at: _Optional[float] = ...) -> None: ...

class ReportOutcomesResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RequestSummary(_message.Message):
    __slots__ = ("id", "tenant", "session", "model", "age_seconds", "prompt_tokens", "sources", "reasons", "prefill_saved_seconds")
    class SourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class ReasonsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SAVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    tenant: str
    session: str
    model: str
    age_seconds: float
    prompt_tokens: int
    sources: _containers.ScalarMap[str, int]
    reasons: _containers.ScalarMap[str, int]
    prefill_saved_seconds: float
    def __init__(self, id: _Optional[str] = ..., tenant: _Optional[str] = ..., session: _Optional[str] = ..., model: _Optional[str] = ..., age_seconds: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., sources: _Optional[_Mapping[str, int]] = ..., reasons: _Optional[_Mapping[str, int]] = ..., prefill_saved_seconds: _Optional[float] = ...) -> None: ...

class ListRequestsRequest(_message.Message):
    __slots__ = ("tenant", "session", "only_misses", "limit")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ONLY_MISSES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    only_misses: bool
    limit: int
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ..., only_misses: bool = ..., limit: _Optional[int] = ...) -> None: ...

class ListRequestsResponse(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestSummary]
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestSummary, _Mapping]]] = ...) -> None: ...

class ExplainRequestRequest(_message.Message):
    __slots__ = ("tenant", "id", "session")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    id: str
    session: str
    def __init__(self, tenant: _Optional[str] = ..., id: _Optional[str] = ..., session: _Optional[str] = ...) -> None: ...

class KeyDifference(_message.Message):
    __slots__ = ("name", "earlier", "now")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    NOW_FIELD_NUMBER: _ClassVar[int]
    name: str
    earlier: str
    now: str
    def __init__(self, name: _Optional[str] = ..., earlier: _Optional[str] = ..., now: _Optional[str] = ...) -> None: ...

class Divergence(_message.Message):
    __slots__ = ("position", "before", "earlier", "now")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    NOW_FIELD_NUMBER: _ClassVar[int]
    position: int
    before: _containers.RepeatedScalarFieldContainer[int]
    earlier: _containers.RepeatedScalarFieldContainer[int]
    now: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, position: _Optional[int] = ..., before: _Optional[_Iterable[int]] = ..., earlier: _Optional[_Iterable[int]] = ..., now: _Optional[_Iterable[int]] = ...) -> None: ...

class Cause(_message.Message):
    __slots__ = ("start", "end", "reason", "text", "differences", "divergence")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    DIVERGENCE_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    reason: str
    text: str
    differences: _containers.RepeatedCompositeFieldContainer[KeyDifference]
    divergence: Divergence
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., reason: _Optional[str] = ..., text: _Optional[str] = ..., differences: _Optional[_Iterable[_Union[KeyDifference, _Mapping]]] = ..., divergence: _Optional[_Union[Divergence, _Mapping]] = ...) -> None: ...

class ExplainRequestResponse(_message.Message):
    __slots__ = ("request", "causes", "tokenizer")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CAUSES_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    request: RequestSummary
    causes: _containers.RepeatedCompositeFieldContainer[Cause]
    tokenizer: str
    def __init__(self, request: _Optional[_Union[RequestSummary, _Mapping]] = ..., causes: _Optional[_Iterable[_Union[Cause, _Mapping]]] = ..., tokenizer: _Optional[str] = ...) -> None: ...

class ReadTranscriptRequest(_message.Message):
    __slots__ = ("tenant", "session")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    session: str
    def __init__(self, tenant: _Optional[str] = ..., session: _Optional[str] = ...) -> None: ...

class Transcript(_message.Message):
    __slots__ = ("version", "tokenizer", "ids", "media")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    version: int
    tokenizer: str
    ids: bytes
    media: _containers.RepeatedCompositeFieldContainer[_model_pb2.Media]
    def __init__(self, version: _Optional[int] = ..., tokenizer: _Optional[str] = ..., ids: _Optional[bytes] = ..., media: _Optional[_Iterable[_Union[_model_pb2.Media, _Mapping]]] = ...) -> None: ...
