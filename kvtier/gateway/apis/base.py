"""What the requests of all routes have in common. The engine judges the rest of a body."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from kvtier.core.limits import MAX_TOKENS
from kvtier.gateway.errors import invalid

Json = dict[str, Any]
_T = TypeVar("_T")

# Or a list of a million mistakes would make a million errors.
FailFast = Annotated[_T, Field(fail_fast=True)]
MESSAGES = TypeAdapter(Annotated[FailFast[list[Json]], Field(min_length=1)])
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_LIMIT = TypeAdapter[int | None](Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None)
_MEDIA_KEYS = frozenset(
    {"image_url", "video_url", "audio_url", "input_audio", "image_embeds", "audio_embeds", "source"}
)
_UNSPOKEN_KEYS = frozenset({"role", "type", "id", "status", "cache_control", "signature"})
# A feature is a field of the request, with any others that need it.
_FEATURE_FIELDS = {
    "tools": ("tools", "tool_choice", "parallel_tool_calls"),
    "logprobs": ("logprobs", "top_logprobs"),
}


class Fields(BaseModel):
    model: str | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    n: int | None = Field(None, gt=0, le=128)
    best_of: int | None = Field(None, gt=0, le=128)
    priority: int | None = None
    cache_salt: str | None = Field(None, min_length=1)
    user: str | None = None
    safety_identifier: str | None = None
    session_id: str | None = None
    kv_transfer_params: Json | None = None
    vllm_xargs: Json | None = None


_FIELDS = TypeAdapter(Fields)


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Content(NamedTuple):
    """What a model reads of some part of a body."""

    text: str
    token_ids: int
    media: int


def checked(adapter: TypeAdapter[_T], value: object, name: str = "") -> _T:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, [name, *problem["loc"]])).lstrip(".") or "the body"
        raise invalid(f"{where}: {problem['msg']}") from None


def content_of(value: object) -> Content:
    texts, token_ids, media, left = [], 0, 0, [value]
    while left:
        one = left.pop()
        if isinstance(one, str):
            texts.append(one)
        elif isinstance(one, int):
            token_ids += 1
        elif isinstance(one, list) and {*map(type, one)} == {int}:
            token_ids += len(one)
        elif isinstance(one, list):
            left += reversed(one)
        elif isinstance(one, dict) and _MEDIA_KEYS.isdisjoint(one):
            left += (inner for key, inner in reversed(one.items()) if key not in _UNSPOKEN_KEYS)
        elif isinstance(one, dict):
            media += 1
    return Content("\n".join(texts), token_ids, media)


def encode(body: object) -> bytes:
    return _ENCODER.encode(body).encode()


class ApiRequest:
    """A request's body, which the gateway changes in place. Raises `Refusal` for a bad one."""

    path: ClassVar[str]
    prompt_fields: ClassVar[tuple[str, ...]] = ("messages", "tools")
    messages_field: ClassVar[str | None] = "messages"
    """The list that grows with a conversation."""
    limit_fields: ClassVar[tuple[str, ...]] = ("max_tokens",)
    default_limit: ClassVar[int | None] = None
    takes_salt: ClassVar[bool] = True
    takes_owner: ClassVar[bool] = True
    """Whether `kv_transfer_params` reaches the connector."""
    asks_for_usage: ClassVar[bool] = False
    """Whether a stream has its usage only with `stream_options`."""

    def __init__(self, body: Json) -> None:
        self.body = body
        self.fields = checked(_FIELDS, body)
        self._check()
        for name in self.limit_fields:
            if name in self._sampling:
                self._sampling[name] = checked(_LIMIT, self._sampling[name], name)

    def _check(self) -> None:
        if self.messages_field is not None:
            checked(MESSAGES, self.body.get(self.messages_field), self.messages_field)

    @property
    def _sampling(self) -> Json:
        """Where the limits are."""
        return self.body

    @property
    def extra_arguments(self) -> Json:
        """What vLLM hands to its plugins as it is."""
        return self.body.get("vllm_xargs") or {}

    @property
    def messages(self) -> list[Json]:
        return [] if self.messages_field is None else self.body[self.messages_field]

    @property
    def prompt(self) -> list[object]:
        return [self.body.get(name) for name in self.prompt_fields]

    @property
    def prompts(self) -> int:
        return 1

    @property
    def replies(self) -> int:
        counts = [getattr(self.fields, name) for name in ("n", "best_of") if self.body.get(name)]
        return self.prompts * int(max(counts, default=1))

    @property
    def limit(self) -> int | None:
        """The most tokens of each reply."""
        limits = (self._sampling.get(name) for name in self.limit_fields)
        return next((one for one in limits if one is not None), self.default_limit)

    @property
    def user(self) -> str:
        return self.fields.user or self.fields.safety_identifier or ""

    def cap_replies(self, tokens: int) -> None:
        for name in self.limit_fields[:1] if self.limit is None or tokens < self.limit else ():
            self._sampling[name] = tokens

    def turn_off(self, feature: str) -> None:
        for name in _FEATURE_FIELDS.get(feature, (feature,)):
            self.body.pop(name, None)

    def media_names(self) -> Iterator[tuple[Any, str | int]]:
        """Where the caller names media for the engine's caches: each a container and a key."""
        left = self.prompt
        while left:
            if isinstance(one := left.pop(), list):
                left += one
            elif isinstance(one, dict):
                if one.get("uuid") is not None:
                    yield one, "uuid"
                left += one.get("content"), one.get("output")

    def counting(self) -> tuple[str, Json] | None:
        """A route and a body by which an engine counts the prompt, with its template."""
        return None

    def is_reply(self, message: Json) -> bool:
        return message.get("role") == "assistant"

    def opens_exchange(self, message: Json) -> bool:
        """Whether a shortened conversation may start with it."""
        return message.get("role") == "user"

    def admitted(self) -> None:
        """It is about to go to its first engine."""

    def is_preamble(self, event: bytes) -> bool:
        """Whether an engine sends this event before it has generated anything."""
        return False

    def text_in(self, event: Json) -> str | None:
        """What an event adds to the reply. None unless another engine could go on after it."""
        return None

    def go_on_from(self, text: str) -> bool:
        """Have the reply continue this text. Says whether the request allows for that."""
        return False

    async def edit(self, answer: Json) -> bool:
        """Gets a whole answer, or an event with a usage or a response. Says if it changed that."""
        return False

    def usage_in(self, answer: Json) -> Usage | None:
        if not (usage := answer.get("usage")):
            return None
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        return Usage(
            int(usage.get("prompt_tokens") or usage.get("input_tokens") or 0),
            int(usage.get("completion_tokens") or usage.get("output_tokens") or 0),
            int(details.get("cached_tokens") or 0),
        )
