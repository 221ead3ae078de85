from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AdmitRequest(_message.Message):
    __slots__ = ("holder", "number", "session", "model", "tokens", "output_tokens", "priority_class", "has_images", "tenant", "patience_seconds", "token_bytes", "rejoin", "state_bytes", "is_returning")
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_CLASS_FIELD_NUMBER: _ClassVar[int]
    HAS_IMAGES_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    REJOIN_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_RETURNING_FIELD_NUMBER: _ClassVar[int]
    holder: int
    number: int
    session: str
    model: str
    tokens: int
    output_tokens: int
    priority_class: str
    has_images: bool
    tenant: str
    patience_seconds: float
    token_bytes: float
    rejoin: Ticket
    state_bytes: float
    is_returning: bool
    def __init__(self, holder: _Optional[int] = ..., number: _Optional[int] = ..., session: _Optional[str] = ..., model: _Optional[str] = ..., tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., priority_class: _Optional[str] = ..., has_images: bool = ..., tenant: _Optional[str] = ..., patience_seconds: _Optional[float] = ..., token_bytes: _Optional[float] = ..., rejoin: _Optional[_Union[Ticket, _Mapping]] = ..., state_bytes: _Optional[float] = ..., is_returning: bool = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("number", "version", "state", "tokens", "priority_class", "place", "wait_seconds", "should_yield", "refusal", "retry_after_seconds", "model", "step", "max_output_tokens", "max_context_tokens", "features_off", "plan_limit")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[Ticket.State]
        WAITING: _ClassVar[Ticket.State]
        HELD: _ClassVar[Ticket.State]
        GROWING: _ClassVar[Ticket.State]
        OVER: _ClassVar[Ticket.State]
    STATE_UNSPECIFIED: Ticket.State
    WAITING: Ticket.State
    HELD: Ticket.State
    GROWING: Ticket.State
    OVER: Ticket.State
    class PlanLimit(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PLAN_LIMIT_UNSPECIFIED: _ClassVar[Ticket.PlanLimit]
        RATE: _ClassVar[Ticket.PlanLimit]
        CONCURRENCY: _ClassVar[Ticket.PlanLimit]
    PLAN_LIMIT_UNSPECIFIED: Ticket.PlanLimit
    RATE: Ticket.PlanLimit
    CONCURRENCY: Ticket.PlanLimit
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_CLASS_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHOULD_YIELD_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_OFF_FIELD_NUMBER: _ClassVar[int]
    PLAN_LIMIT_FIELD_NUMBER: _ClassVar[int]
    number: int
    version: int
    state: Ticket.State
    tokens: int
    priority_class: str
    place: int
    wait_seconds: float
    should_yield: bool
    refusal: str
    retry_after_seconds: float
    model: str
    step: int
    max_output_tokens: int
    max_context_tokens: int
    features_off: _containers.RepeatedScalarFieldContainer[str]
    plan_limit: Ticket.PlanLimit
    def __init__(self, number: _Optional[int] = ..., version: _Optional[int] = ..., state: _Optional[_Union[Ticket.State, str]] = ..., tokens: _Optional[int] = ..., priority_class: _Optional[str] = ..., place: _Optional[int] = ..., wait_seconds: _Optional[float] = ..., should_yield: bool = ..., refusal: _Optional[str] = ..., retry_after_seconds: _Optional[float] = ..., model: _Optional[str] = ..., step: _Optional[int] = ..., max_output_tokens: _Optional[int] = ..., max_context_tokens: _Optional[int] = ..., features_off: _Optional[_Iterable[str]] = ..., plan_limit: _Optional[_Union[Ticket.PlanLimit, str]] = ...) -> None: ...

class ChangeTicketRequest(_message.Message):
    __slots__ = ("holder", "number", "release", "stop_waiting", "give_way", "grow_to")
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    STOP_WAITING_FIELD_NUMBER: _ClassVar[int]
    GIVE_WAY_FIELD_NUMBER: _ClassVar[int]
    GROW_TO_FIELD_NUMBER: _ClassVar[int]
    holder: int
    number: int
    release: bool
    stop_waiting: bool
    give_way: bool
    grow_to: int
    def __init__(self, holder: _Optional[int] = ..., number: _Optional[int] = ..., release: bool = ..., stop_waiting: bool = ..., give_way: bool = ..., grow_to: _Optional[int] = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("holder", "numbers", "versions", "next_number", "may_wait", "is_closing")
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_NUMBER_FIELD_NUMBER: _ClassVar[int]
    MAY_WAIT_FIELD_NUMBER: _ClassVar[int]
    IS_CLOSING_FIELD_NUMBER: _ClassVar[int]
    holder: int
    numbers: _containers.RepeatedScalarFieldContainer[int]
    versions: _containers.RepeatedScalarFieldContainer[int]
    next_number: int
    may_wait: bool
    is_closing: bool
    def __init__(self, holder: _Optional[int] = ..., numbers: _Optional[_Iterable[int]] = ..., versions: _Optional[_Iterable[int]] = ..., next_number: _Optional[int] = ..., may_wait: bool = ..., is_closing: bool = ...) -> None: ...

class FollowResponse(_message.Message):
    __slots__ = ("tickets", "lost", "offers", "rest_seconds")
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    REST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[Ticket]
    lost: _containers.RepeatedScalarFieldContainer[int]
    offers: _containers.RepeatedScalarFieldContainer[str]
    rest_seconds: float
    def __init__(self, tickets: _Optional[_Iterable[_Union[Ticket, _Mapping]]] = ..., lost: _Optional[_Iterable[int]] = ..., offers: _Optional[_Iterable[str]] = ..., rest_seconds: _Optional[float] = ...) -> None: ...

class OfferCapacityRequest(_message.Message):
    __slots__ = ("holder", "model", "slots", "tokens", "token_bytes", "block_tokens", "state_bytes")
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    holder: int
    model: str
    slots: int
    tokens: int
    token_bytes: float
    block_tokens: int
    state_bytes: float
    def __init__(self, holder: _Optional[int] = ..., model: _Optional[str] = ..., slots: _Optional[int] = ..., tokens: _Optional[int] = ..., token_bytes: _Optional[float] = ..., block_tokens: _Optional[int] = ..., state_bytes: _Optional[float] = ...) -> None: ...

class OfferCapacityResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetCapacityRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SetGateRequest(_message.Message):
    __slots__ = ("gate",)
    GATE_FIELD_NUMBER: _ClassVar[int]
    gate: str
    def __init__(self, gate: _Optional[str] = ...) -> None: ...

class CapacityStatus(_message.Message):
    __slots__ = ("gate", "is_open", "step", "models", "refused", "routed")
    class RefusedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class RoutedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    GATE_FIELD_NUMBER: _ClassVar[int]
    IS_OPEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    ROUTED_FIELD_NUMBER: _ClassVar[int]
    gate: str
    is_open: bool
    step: int
    models: _containers.RepeatedCompositeFieldContainer[ModelCapacity]
    refused: _containers.ScalarMap[str, int]
    routed: _containers.ScalarMap[str, int]
    def __init__(self, gate: _Optional[str] = ..., is_open: bool = ..., step: _Optional[int] = ..., models: _Optional[_Iterable[_Union[ModelCapacity, _Mapping]]] = ..., refused: _Optional[_Mapping[str, int]] = ..., routed: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ModelCapacity(_message.Message):
    __slots__ = ("model", "workers", "workers_needed", "held_slots", "capacity_slots", "held_bytes", "capacity_bytes", "waiting", "load", "step", "steps_on", "is_open", "steps_up", "steps_down", "requests_per_second", "service_seconds", "turns_per_session")
    class WaitingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_NEEDED_FIELD_NUMBER: _ClassVar[int]
    HELD_SLOTS_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_SLOTS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_ON_FIELD_NUMBER: _ClassVar[int]
    IS_OPEN_FIELD_NUMBER: _ClassVar[int]
    STEPS_UP_FIELD_NUMBER: _ClassVar[int]
    STEPS_DOWN_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TURNS_PER_SESSION_FIELD_NUMBER: _ClassVar[int]
    model: str
    workers: int
    workers_needed: int
    held_slots: int
    capacity_slots: int
    held_bytes: int
    capacity_bytes: int
    waiting: _containers.ScalarMap[str, int]
    load: float
    step: int
    steps_on: _containers.RepeatedScalarFieldContainer[str]
    is_open: bool
    steps_up: int
    steps_down: int
    requests_per_second: float
    service_seconds: float
    turns_per_session: float
    def __init__(self, model: _Optional[str] = ..., workers: _Optional[int] = ..., workers_needed: _Optional[int] = ..., held_slots: _Optional[int] = ..., capacity_slots: _Optional[int] = ..., held_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ..., waiting: _Optional[_Mapping[str, int]] = ..., load: _Optional[float] = ..., step: _Optional[int] = ..., steps_on: _Optional[_Iterable[str]] = ..., is_open: bool = ..., steps_up: _Optional[int] = ..., steps_down: _Optional[int] = ..., requests_per_second: _Optional[float] = ..., service_seconds: _Optional[float] = ..., turns_per_session: _Optional[float] = ...) -> None: ...

class ListTenantsRequest(_message.Message):
    __slots__ = ("tenant",)
    TENANT_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    def __init__(self, tenant: _Optional[str] = ...) -> None: ...

class ListTenantsResponse(_message.Message):
    __slots__ = ("tenants",)
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    tenants: _containers.RepeatedCompositeFieldContainer[TenantStatus]
    def __init__(self, tenants: _Optional[_Iterable[_Union[TenantStatus, _Mapping]]] = ...) -> None: ...

class TenantStatus(_message.Message):
    __slots__ = ("tenant", "plan", "priority_class", "expires_at", "has_expired", "tickets", "used_bytes", "quota_bytes")
    class UsedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class QuotaBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_CLASS_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    HAS_EXPIRED_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    plan: str
    priority_class: str
    expires_at: float
    has_expired: bool
    tickets: int
    used_bytes: _containers.ScalarMap[str, int]
    quota_bytes: _containers.ScalarMap[str, int]
    def __init__(self, tenant: _Optional[str] = ..., plan: _Optional[str] = ..., priority_class: _Optional[str] = ..., expires_at: _Optional[float] = ..., has_expired: bool = ..., tickets: _Optional[int] = ..., used_bytes: _Optional[_Mapping[str, int]] = ..., quota_bytes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReloadResponse(_message.Message):
    __slots__ = ("plans", "tenants", "needs_restart")
    PLANS_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_RESTART_FIELD_NUMBER: _ClassVar[int]
    plans: int
    tenants: int
    needs_restart: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, plans: _Optional[int] = ..., tenants: _Optional[int] = ..., needs_restart: _Optional[_Iterable[str]] = ...) -> None: ...
