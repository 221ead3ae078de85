"""vLLM's other routes that generate."""

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import BaseModel, Field, TypeAdapter

from kvtier.gateway.apis.base import ApiRequest, FailFast, Json, Usage, checked


class _Sampling(BaseModel):
    n: int = Field(1, gt=0, le=128)
    extra_args: Json | None = None


class _Features(BaseModel):
    mm_hashes: FailFast[dict[str, FailFast[list[str]]]]


class _GenerateFields(BaseModel):
    sampling_params: _Sampling
    features: _Features | None = None


_GENERATE_FIELDS = TypeAdapter(_GenerateFields)


class Generate(ApiRequest):
    """Tokens in, and tokens out."""

    path = "/inference/v1/generate"
    prompt_fields = ("token_ids", "content_parts")
    messages_field = None
    asks_for_usage = True

    def _check(self) -> None:
        self._own = checked(_GENERATE_FIELDS, self.body)

    @property
    def _sampling(self) -> Json:
        sampling: Json = self.body["sampling_params"]
        return sampling

    @property
    def extra_arguments(self) -> Json:
        return self._sampling.get("extra_args") or {}

    @property
    def replies(self) -> int:
        return self._own.sampling_params.n

    def media_names(self) -> Iterator[tuple[Any, str | int]]:
        yield from super().media_names()
        for hashes in self.body["features"]["mm_hashes"].values() if self._own.features else ():
            yield from ((hashes, at) for at in range(len(hashes)))


class CohereChat(ApiRequest):
    path = "/cohere/v2/chat"
    prompt_fields = ("messages", "tools", "documents")
    takes_salt = False

    def usage_in(self, answer: Json) -> Usage | None:
        usage = (answer.get("delta") or answer).get("usage") or {}
        found = super().usage_in({"usage": usage.get("tokens")})
        return found and Usage(*map(int, (*found[:2], usage.get("cached_tokens") or 0)))


class Scoring(ApiRequest):
    path = "/generative_scoring"
    prompt_fields: ClassVar[tuple[str, ...]] = ("query", "items")
    messages_field = None
    limit_fields = ()
    default_limit = 1
    takes_owner = False


class Decision(Scoring):
    path = "/v1/systemone"
    prompt_fields = ("state", "questions", "instructions")
